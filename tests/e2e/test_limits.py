"""Under load and faults: bounded memory, clear refusals, and other clients still served."""

import asyncio
import contextlib
import gzip
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import brotli
import pytest
import zstandard

from tests.e2e.lab import network as net
from tests.e2e.lab import streams
from tests.e2e.lab.client import ask, eventually, read_reply, read_to_end, read_until, start_reply
from tests.e2e.lab.origin import reads_body, server_context, two_gib, two_gib_until_held_back
from tests.e2e.lab.websocket import echo_websocket, open_websocket

MIB = 1 << 20
MODEL = "https://api.deepseek.com/chat/completions"
JSON = {"Content-Type": "application/json"}
SHORT_DEADLINES = """
from dsh_egress.model import limits
limits.HEAD_SECONDS = limits.IDLE_SECONDS = limits.STALL_SECONDS = limits.HELD_STALL_SECONDS = 1
limits.DNS_SECONDS = limits.CONNECT_SECONDS = limits.SILENT_SECONDS = 1
limits.SPARE_WARM_SECONDS, limits.KEPT_PER_ORIGIN = 0.5, 0
"""


@pytest.fixture
def armed(root):
    root.policy(
        "unlisted: allow\nsecrets: {variables: [TOKEN]}\nallow: [good.test:9443, {host: opaque.test, inspect: false}]"
    )
    return root.serve(env={"TOKEN": "a1b2c3d4e5f6g7h8i9j0"})


@pytest.fixture
def impatient(root):
    root.write("deadlines/sitecustomize.py", SHORT_DEADLINES)
    root.policy("unlisted: allow")
    return root.serve(env={"PYTHONPATH": str(root.home / "deadlines")})


def two_spares(origin):
    """The origin's ends of them, once they are all that is open."""

    def ready():
        socks, used = list(origin.open), {seen.connection for seen in origin.requests}
        with contextlib.suppress(OSError):
            return len(socks) == 2 and not used & {sock.getpeername()[1] for sock in socks} and socks

    return eventually(ready)


def test_huge_download_and_upload_keep_memory_flat(armed, origin):
    origin.routes["/down"] = two_gib
    origin.routes["/up"] = reads_body(lambda handler: handler.reply(b"%d" % sum(map(len, handler.pieces()))))
    with armed.open("https://good.test/down") as sock, start_reply(sock) as response:
        assert sum(map(len, iter(lambda: response.read(MIB), b""))) == 2048 * MIB
    assert int(armed.post("https://good.test/up", (bytes(MIB) for _ in range(1024))).body) == 1024 * MIB
    assert armed.memory() < 200


@pytest.mark.parametrize("host", ["good.test", "opaque.test"])
def test_stalled_reader_holds_the_origin_back(armed, origin, roots, host):
    origin.routes["/down"] = two_gib_until_held_back(held_back := threading.Event())
    with armed.tls(host, ca_file=roots if host == "opaque.test" else None) as sock:
        sock.sendall(f"GET /down HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        assert held_back.wait(60)
        assert (armed.get("https://good.test/").status, armed.memory() < 200) == (200, True)


def test_two_thousand_streams_at_once(armed, network, world_ca):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    load = streams.all_at_once(2000, armed, network.listen(9443), server_context(world_ca, "good.test"), "good.test")
    assert asyncio.run(load) == [10] * 2000
    assert armed.memory() < 400


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
@pytest.mark.parametrize("url", [MODEL, "https://good.test/"])
def test_decompression_bomb_is_refused(armed, origin, coding, url):
    bombs = {
        "gzip": lambda: gzip.compress(bytes(16 * MIB)) * 256,
        "zstd": lambda: zstandard.compress(bytes(64 * MIB)) * 64,
        "br": lambda: brotli.compress(bytes(600 * MIB), quality=1),
    }
    assert armed.post(url, bombs[coding](), JSON | {"Content-Encoding": coding}).reason == "limit_exceeded"
    assert (any(seen.complete for seen in origin.requests), armed.memory() < 500) == (False, True)


def test_many_huge_model_requests_are_refused_while_small_ones_pass(armed, origin):
    assert armed.get(MODEL, JSON | {"Content-Length": 257 * MIB}, "POST").reason == "limit_exceeded"
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(armed.open(MODEL, "POST", JSON | {"Content-Length": 160 * MIB})) for _ in range(8)]
        for sock in socks:
            sock.sendall(b'{"a":"')
        assert [r["reason"] for r in armed.records(6)] == ["limit_exceeded"] * 6
        assert armed.post(MODEL, b"{}", JSON).status == 200
    armed.records(10)
    assert armed.post(MODEL, b'{"a":"%s"}' % (b"x" * 100 * MIB), JSON).status == 200


@pytest.mark.parametrize(
    "start",
    [
        b"GET http://good.test/ HTTP/1.1\r\nX: ",
        b"POST http://api.deepseek.com:443/ HTTP/1.1\r\nHost: api.deepseek.com\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_slow_client_is_refused(impatient, origin, start):
    with impatient.connect() as sock:
        sock.sendall(start)
        assert read_reply(sock).reason == "limit_exceeded"
    assert origin.connections == []


def test_silent_clients_and_unused_connects_are_closed(impatient):
    socks = [impatient.connect(), impatient.tunnel("good.test:443"), impatient.tls(), impatient.tunnel("db.test:3306")]
    assert [read_to_end(sock) for sock in socks] == [b""] * 4
    assert [r["remedy"] for r in impatient.records(1)] == ["dsh-egress allow db.test:3306 --no-inspect"]


def test_hanging_name_server_or_origin_ends_in_a_clear_failure(impatient, origin, dns):
    dns.zone |= {"silent.test": "silence", "dead.test": [net.DEAD]}
    origin.routes["/hang"] = lambda handler: handler.rfile.read(1)
    with ThreadPoolExecutor() as pool:
        replies = pool.map(
            impatient.get,
            ["https://silent.test/", "https://dead.test/", "https://good.test/hang", "https://good.test/"],
        )
    assert [(r.status, r.reason) for r in replies] == [
        (502, "dns_failed"),
        (504, "connect_failed"),
        (504, "connect_failed"),
        (200, None),
    ]


def test_short_of_descriptors_idle_clients_make_room_and_the_excess_is_refused(root, origin):
    proxy = root.serve(prefix=["prlimit", "--nofile=128:128"])
    origin.routes["/hold"] = lambda handler: (handler.start_events(), handler.rfile.read(1))
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(proxy.connect())
        eventually(lambda: proxy.descriptors() < 100)
        assert proxy.get("https://good.test/").status == 200
        statuses = [start_reply(stack.enter_context(proxy.open("http://good.test/hold"))).status for _ in range(60)]
        assert (set(statuses), statuses[0], statuses[-1]) == ({200, 451}, 200, 451)
    eventually(lambda: proxy.get("http://good.test/").status == 200)
    assert "limit_exceeded" in {r["reason"] for r in proxy.records()}


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
@pytest.mark.own_host
def test_spare_is_made_only_for_a_model_api_in_use_and_serves_one_client(root, origin, through):
    proxy = root.serve_without_a_pool(through=through)
    proxy.get("https://good.test/")
    assert len(origin.connections) == 1
    proxy.get(MODEL)
    warm = {sock.getpeername()[1] for sock in two_spares(origin)}
    for _ in range(5):
        assert proxy.post(MODEL, b"{}").status == 200
    used = [seen.connection for seen in origin.requests[2:]]
    assert (used[0] in warm, len(set(used))) == (True, 5)


def test_stale_spare_neither_fails_a_request_nor_sends_it_twice(root, origin):
    proxy = root.serve()
    for number in range(30):
        assert proxy.post(MODEL, b"%d" % number).status == 200
        with proxy.tls("api.deepseek.com") as sock:
            origin.hang_up()
            assert ask(sock, "/", "api.deepseek.com", "POST", body=b"again").status == 200
    assert len(origin.requests) == 60


def test_post_that_the_origin_read_is_not_sent_again(root, origin):
    proxy = root.serve_without_a_pool()
    proxy.get(MODEL)
    two_spares(origin)
    origin.routes["/chat/completions"] = lambda handler: setattr(handler, "close_connection", True)
    assert proxy.post(MODEL, b"{}").status == 502
    assert [seen.method for seen in origin.requests] == ["GET", "POST"]


def test_spares_end_with_the_policy_that_allowed_them(root, origin):
    proxy = root.serve_without_a_pool()
    proxy.get(MODEL)
    two_spares(origin)
    root.policy(f"deny: [{net.PUBLIC}]")
    eventually(lambda: not origin.open)
    assert (proxy.get(MODEL).reason, len(origin.requests)) == ("denied_by_rule", 1)


def test_spares_end_when_the_host_is_no_longer_used(impatient, origin):
    impatient.get(MODEL)
    two_spares(origin)
    assert eventually(lambda: not origin.open)


def test_work_in_any_decoding_stage_counts_against_the_limit(armed, origin):
    bomb = gzip.compress(gzip.compress(gzip.compress(b"") * 2_000_000))
    for url in (MODEL, "https://good.test/"):
        assert armed.post(url, bomb, JSON | {"Content-Encoding": "gzip, gzip, gzip"}).reason == "limit_exceeded"
    assert origin.requests == []


def test_decoded_size_counts_as_held(armed, origin):
    origin.routes["/chat/completions"] = reads_body(lambda handler: time.sleep(60))
    body = gzip.compress(b'{"dsh_a":1,"b":"%s"}' % (b"x" * 200 * MIB), 1)
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(armed.open(MODEL, "POST", JSON | {"Content-Encoding": "gzip"}, body))
        assert [record["reason"] for record in armed.records(1)] == ["limit_exceeded"]


def test_unfinished_websocket_messages_count_as_held(armed, origin):
    origin.routes["/echo"] = echo_websocket
    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(open_websocket(armed))
        whole.send(bytes(31 * MIB))
        assert len(whole.recv()) == 31 * MIB
        for _ in range(17):  # 16 fit
            upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Key": "a2V5"}
            sock = stack.enter_context(armed.open("http://good.test/echo", headers=upgrade))
            assert read_until(sock, b"\r\n\r\n").startswith(b"HTTP/1.1 101")
            with contextlib.suppress(ConnectionError):
                sock.sendall(b"\x02\xff" + (31 * MIB).to_bytes(8) + bytes(4 + 31 * MIB))  # not final, masked with 0
        assert [record["reason"] for record in armed.records(1)] == ["limit_exceeded"]
        whole.send("small")
        assert whole.recv() == "small"


def test_upload_that_makes_progress_outlasts_the_deadline(impatient):
    assert impatient.post("https://good.test/", (time.sleep(0.1) or b"more" for _ in range(25))).status == 200


def test_post_that_crossed_the_origins_close_is_sent_on_a_new_connection(root, origin, network, needs):
    needs("nft")
    proxy = root.serve_without_a_pool()
    proxy.get(MODEL)
    spares = two_spares(origin)

    def nft(*words):
        return root.call(*network.enter_world, "nft", *words).stdout

    ports = ", ".join(str(sock.getpeername()[1]) for sock in spares)
    nft(
        f"table inet lose {{ chain in {{ type filter hook input priority 0; tcp sport {{ {ports} }} meta length > 120 counter drop; }}; }}"
    )
    try:
        with proxy.open(MODEL, "POST", body=b"{}") as sock:
            eventually(lambda: "packets 0 " not in nft("list ruleset"))
            for spare in spares:
                socket.socket.shutdown(spare, socket.SHUT_WR)
            assert read_reply(sock).status == 200
    finally:
        nft("flush ruleset")
    assert [seen.method for seen in origin.requests] == ["GET", "POST"]
