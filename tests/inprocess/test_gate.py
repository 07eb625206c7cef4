"""Nothing reaches an origin unless the gate has judged that very request, and its address."""

import asyncio
import socket
import struct
from ipaddress import ip_address

import pytest
import trustme
from mitmproxy.test import tflow

from dsh_egress.addons import CHECKS
from dsh_egress.config import clients
from dsh_egress.guard.check import Check
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.verdict import Refused
from tests.e2e.lab.client import ask, eventually, read_reply, read_to_end
from tests.e2e.lab.network import PRIVATE, PUBLIC, SECOND
from tests.e2e.lab.origin import raw, server_context

MODEL = "https://api.deepseek.com/chat/completions"


def test_allowed_request_is_resolved_once_dialled_at_that_address_and_recorded(world):
    proxy = world.start("")
    assert proxy.get("https://good.test/a?b").body == b"hello"
    assert (world.names.queries, world.dialled) == (["good.test"], [PUBLIC])
    [record] = proxy.records(1)
    assert (record["verdict"], record["path"], record["address"], record["status"]) == ("allow", "/a", PUBLIC, 200)


@pytest.mark.parametrize("answer", [[PRIVATE], [PUBLIC, "127.0.0.1"], ["::ffff:10.0.0.1"], [SECOND]])
def test_name_with_any_closed_address_is_not_dialled(world, answer):
    world.names.zone["good.test"], world.names.own = answer, frozenset([ip_address(SECOND)])
    assert (world.start("").get("https://good.test/").reason, world.dialled) == ("non_public_address", [])


@pytest.mark.parametrize("checks", [CHECKS, ()], ids=["with the addons", "by itself"])
def test_gate_refuses_a_denied_name_and_never_looks_it_up(world, checks):
    proxy = world.start("deny: [bad.test]", checks=checks)
    assert proxy.get("https://bad.test/").reason == "denied_by_rule"
    assert (world.names.queries, world.dialled) == ([], [])


def test_reused_connection_is_judged_again_by_its_address(world, origin):
    proxy = world.start("", checks=())
    with proxy.tls() as sock:
        assert ask(sock).status == ask(sock).status == 200
        world.policy(f"deny: [{PUBLIC}/32]")
        proxy.reload()
        assert ask(sock).reason == "denied_by_rule"
    assert (len(origin.requests), len(world.dialled)) == (2, 1)


def test_connection_is_never_reused_for_another_host(world):
    with world.start("").connect() as sock:
        assert [ask(sock, f"http://{name}/", name).status for name in ("a.test", "b.test")] == [200, 200]
    assert len(world.dialled) == 2


def test_proxy_cannot_be_reached_through_itself(world):
    proxy = world.start("")
    world.policy(f"allow: [{{host: localhost, ports: [{proxy.port}], private: true}}]")
    proxy.reload()
    assert (proxy.get(f"http://localhost:{proxy.port}/").reason, world.dialled) == ("non_public_address", [])


@pytest.mark.parametrize(
    ("host", "issuer", "name", "status"),
    [
        ("good.test", "stranger", "good.test", 502),
        ("good.test", "trusted", "other.test", 502),
        ("my_bucket.good.test", "trusted", "*.good.test", 200),
        ("my_bucket.good.test", "trusted", "*.other.test", 502),
        ("my_bucket.a.good.test", "trusted", "*.good.test", 502),
        ("my_bucket.good.test", "stranger", "*.good.test", 502),
    ],
)
def test_origins_certificate_is_verified(world, origin, host, issuer, name, status):
    origin.certificates[host] = server_context(origin.ca if issuer == "trusted" else trustme.CA(), name)
    assert (world.start("").get(f"https://{host}/").status, len(origin.requests)) == (status, int(status == 200))


@pytest.mark.parametrize("hook", ["requestheaders", "request", "responseheaders"])
def test_check_that_raises_refuses(world, origin, hook):
    broken = type("Broken", (Check,), {hook: lambda self, flow: 1 / 0})
    assert world.start("", checks=(*CHECKS, broken)).get("https://good.test/").reason == "internal_error"
    assert len(origin.requests) == (hook == "responseheaders")


def test_nothing_passes_while_the_audit_log_cannot_be_written(world, monkeypatch):
    proxy = world.start("")
    monkeypatch.setattr(proxy.proxy.guard.audit, "writable", lambda: False)
    assert (proxy.get("https://good.test/").reason, world.dialled) == ("internal_error", [])


def test_opaque_tunnel_must_name_its_own_host(world, origin):
    proxy = world.start("allow: [{host: good.test, inspect: false}]")
    roots = world.home / "roots.pem"
    with proxy.tls(ca_file=roots) as sock:
        assert ask(sock).status == 200
    with pytest.raises(OSError):
        proxy.tls(server_name="other.test", ca_file=roots)
    assert {record["reason"] for record in proxy.records(2)} == {None, "host_mismatch"}


def test_other_protocols_need_a_rule(world):
    proxy = world.start("")
    with proxy.tunnel("good.test:443") as sock:
        sock.sendall(b"\x00\x01binary")
        assert read_to_end(sock) == b""
    assert (proxy.records(1)[0]["reason"], world.dialled) == ("protocol_not_allowed", [])


def test_probe_that_resets_at_once_leaves_no_record(world):
    proxy = world.start("")
    for _ in range(200):
        with proxy.connect() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    proxy.get("http://good.test/")
    assert [record["host"] for record in proxy.records(1)] == ["good.test"]


def test_post_that_a_spare_delivered_is_never_sent_again(world, origin, monkeypatch):
    def crash(handler):
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        handler.close_connection = True

    monkeypatch.setattr(limits, "SPARE_HOSTS", 1)
    proxy, origin.routes["/crash"] = world.start(""), crash
    for number in range(10):
        proxy.post(MODEL, b"{}")
        eventually(lambda: len(origin.open) >= 2)
        assert proxy.post("https://api.deepseek.com/crash", b"{}").reason == "connect_failed"
        assert [seen.path for seen in origin.requests].count("/crash") == number + 1


def test_headers_for_one_hop_stay_on_it(world, origin):
    proxy = world.start("")
    origin.routes["/"] = lambda handler: handler.reply(headers={"Connection": "x-b", "X-B": "1", "Alt-Svc": "h3"})
    origin.routes["/login"] = raw(b"HTTP/1.1 407 No\r\nProxy-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
    hop = {"Connection": "x-a, host", "X-A": "1", "Keep-Alive": "1", "TE": "trailers", "Proxy-Authorization": "x"}
    with proxy.open("http://good.test?x=1", headers=hop) as sock:
        assert list(read_reply(sock).headers) == ["Content-Length"]
    assert (origin.requests[0].path, list(origin.requests[0].headers)) == ("/?x=1", ["Host"])
    assert proxy.get("https://good.test/login").status == 502


def test_request_that_changed_after_its_checks_is_not_connected(world):
    async def main():
        guard, flow = world.assemble().guard, tflow.tflow()
        flow.request.url, flow.request.headers["Host"], flow.request.content = "http://good.test/", "good.test", b""
        guard.begin(flow, Client("test"))
        await guard.check_head(flow)
        flow.request.method = "DELETE"
        await guard.connect(flow)

    with pytest.raises(Refused) as refused:
        asyncio.run(main())
    assert ("changed after" in refused.value.verdict.why, world.dialled) == (True, [])


def test_client_from_elsewhere_is_not_admitted(world, monkeypatch):
    monkeypatch.setattr(clients, "is_loopback", lambda _: False)
    assert world.start("").get("http://good.test/").error["rule"] == "--allow-client"
