"""Beside HTTP only WebSocket passes, and the opaque tunnels that a rule allows."""

import hashlib
import os
import socket
import ssl
import struct
import threading

import pytest

from tests.e2e.lab import network as net
from tests.e2e.lab.client import ask, read_to_end, read_until
from tests.e2e.lab.origin import raw
from tests.e2e.lab.websocket import echo_websocket, open_websocket


@pytest.mark.parametrize("opening", [b"SSH-2.0-OpenSSH_9.2\r\n", b"\x00\x1d\x12\x34"])
@pytest.mark.parametrize("secure", [False, True])
def test_other_protocols_are_closed_and_the_log_gives_the_rule(proxy, origin, opening, secure):
    with proxy.tls() if secure else proxy.tunnel("good.test:443") as sock:
        sock.sendall(opening)
        read_to_end(sock)
    [record] = proxy.records(1)
    assert (record["reason"], record["remedy"]) == (
        "protocol_not_allowed",
        "dsh-egress allow good.test:443 --no-inspect",
    )
    assert origin.connections == []


@pytest.mark.parametrize("port", [53, 5353])
def test_dns_ports_get_no_special_treatment(proxy, dns, port):
    with proxy.tunnel(f"{net.DNS}:{port}") as sock:
        sock.sendall(bytes.fromhex("0013 0001 0100 0001 0000 0000 0000 0161 00 0001 0001"))
        assert read_to_end(sock) == b""
    assert (dns.queries, proxy.records(1)[0]["reason"]) == ([], "port_not_allowed")


def test_client_that_pins_its_ca_is_told_the_rule_in_the_log(proxy, roots):
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.tls("kube.test", ca_file=roots)
    assert proxy.records(1)[0]["remedy"] == "dsh-egress allow kube.test:443 --no-inspect"


def test_only_websocket_may_upgrade(proxy, origin):
    assert (
        proxy.get("https://good.test/", {"Connection": "Upgrade", "Upgrade": "SPDY/3.1"}).reason
        == "protocol_not_allowed"
    )
    assert origin.connections == []
    assert proxy.get("http://good.test/", {"Connection": "Upgrade", "Upgrade": "h2c"}).status == 200
    assert origin.requests[0].headers["Upgrade"] is None
    origin.routes["/"] = raw(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n")
    assert proxy.get("https://good.test/").reason == "protocol_not_allowed"


def test_tunnel_cannot_hold_another(proxy, origin):
    with proxy.tls() as sock:
        assert ask(sock, "good.test:22", method="CONNECT").reason == "protocol_not_allowed"
    assert origin.connections == []


def test_websocket_is_checked_stripped_and_relayed(proxy, origin):
    origin.routes["/echo"] = echo_websocket
    with open_websocket(proxy, {"x-deepseek-harness-user-id": "1"}) as websocket:
        for message in ("héllo", os.urandom(3_000_000), ""):
            websocket.send(message)
            assert websocket.recv(20) == message
        assert websocket.ping().wait(20)
    assert origin.requests[0].headers["x-deepseek-harness-user-id"] is None
    assert [(r["status"], r["aborted"]) for r in proxy.records(1)] == [(101, False)]


def test_opaque_tunnel_shows_the_origins_own_certificate(proxy, origin, roots):
    with proxy.tls("opaque.test", ca_file=roots) as sock:
        assert ask(sock, host="opaque.test").body == b"hello"
    [record] = proxy.records(1)
    assert (record["method"], record["address"], record["bytes_in"] > 0) == ("CONNECT", net.PUBLIC, True)


def test_opaque_tunnel_is_still_address_checked(proxy, origin, dns):
    dns.zone["opaque.test"] = [net.PRIVATE]
    assert (proxy.get("https://opaque.test/").reason, origin.connections) == ("non_public_address", [])


@pytest.mark.parametrize("form", ["other name", "no name", "fragmented", "behind another record"])
def test_opaque_tunnels_server_name_must_match(proxy, network, form):
    context = ssl.create_default_context()
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(
            ssl.MemoryBIO(), outgoing, server_hostname=None if form == "no name" else "bad.test"
        ).do_handshake()
    hello = outgoing.read()
    if form == "fragmented":
        hello = b"".join(hello[:3] + b"\x00\x01" + bytes([byte]) for byte in hello[5:])
    elif form == "behind another record":
        hello = b"\x15\x03\x03\x00\x02\x01\x5a" + hello
    with network.listen(2222) as listener:
        with proxy.tunnel("opaque.test:2222") as sock:
            sock.sendall(hello[:1])
            sock.sendall(hello[1:])
            assert read_to_end(listener.accept()[0]) == b""
        assert proxy.records(1)[0]["reason"] == "host_mismatch"


def test_opaque_tunnel_carries_a_greeting_bulk_data_and_a_half_close(proxy, network):
    payload = os.urandom(30_000_000)

    def serve(listener):
        with listener.accept()[0] as peer:
            peer.sendall(b"220 ready\n")
            peer.sendall(read_to_end(peer))

    with network.listen(2222) as listener, proxy.tunnel("opaque.test:2222") as sock:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        assert read_until(sock, b"\n") == b"220 ready\n"
        sock.sendall(b"x" + payload)
        sock.shutdown(socket.SHUT_WR)
        assert hashlib.sha256(read_to_end(sock)).digest() == hashlib.sha256(b"x" + payload).digest()
    [record] = proxy.records(1)
    assert (record["bytes_out"], record["bytes_in"], record["aborted"]) == (len(payload) + 1, len(payload) + 11, False)


@pytest.mark.parametrize("client_speaks", [False, True])
def test_reset_of_an_opaque_tunnel_reaches_the_client(proxy, network, client_speaks):
    with network.listen(2222) as listener, proxy.tunnel("opaque.test:2222") as sock:
        with listener.accept()[0] as peer:
            peer.sendall(b"hi\n")
            assert read_until(sock, b"\n") == b"hi\n"
            if client_speaks:
                sock.sendall(b"x\n")
                assert read_until(peer, b"\n") == b"x\n"
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
