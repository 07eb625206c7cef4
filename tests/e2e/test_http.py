"""Ordinary HTTP is untouched, and what is ambiguous or endless is refused."""

import contextlib
import hashlib
import random
import socket
import threading
import time

import pytest

from tests.e2e.lab.client import ask, eventually, read_reply, read_to_end, read_until, send_request, start_reply
from tests.e2e.lab.origin import raw, reads_body


def test_path_and_headers_arrive_byte_for_byte(proxy, origin):
    target = "/@scope%2fname//a/../b;v=1?q=%41+b&&"
    headers = [("hOsT", "good.test"), ("X-Twice", "1"), ("x-twice", "2"), ("x-dsh-auth-token", "login")]
    with proxy.tls() as sock:
        send_request(sock, "get", target, headers)
        assert read_reply(sock).status == 200
    [seen] = origin.requests
    assert (seen.method, seen.path, seen.headers.items()) == ("get", target, headers)


def test_plain_http_inside_connect_works_and_unused_connects_cost_nothing(proxy, origin, dns):
    for _ in range(5):
        proxy.tunnel("good.test:443").close()
    proxy.tls().close()
    assert (dns.queries, origin.connections) == ([], [])
    with proxy.tunnel("good.test:80") as sock:
        assert ask(sock).body == b"hello"
    assert len(proxy.records(1)) == 1


def test_bytes_sent_with_the_connect_and_pipelined_requests_are_each_judged(proxy, origin):
    with proxy.connect() as sock:
        requests = [b"GET /acme/%d HTTP/1.1\r\nHost: limited.test\r\n\r\n" % n for n in (1, 2)]
        sock.sendall(b"CONNECT limited.test:80 HTTP/1.1\r\n\r\n" + b"\r\n".join(requests) + b"GET /no HTTP/1.1\r\n\r\n")
        answers = read_to_end(sock)
    assert (answers.count(b"hello"), answers.count(b" 451 ")) == (2, 1)
    assert [seen.path for seen in origin.requests] == ["/acme/1", "/acme/2"]


def test_request_sent_a_byte_at_a_time_works(proxy):
    with proxy.tunnel("good.test:80") as sock:
        for byte in b"POST / HTTP/1.1\r\nHost: good.test\r\nContent-Length: 2\r\n\r\nab":
            sock.send(bytes([byte]))
        assert read_reply(sock).body == b"hello"


def test_event_arrives_before_the_next_is_sent(proxy, origin):
    received = threading.Semaphore(0)

    def events(handler):
        handler.start_events()
        for number in range(3):
            handler.chunk(b"data: %d\n" % number)
            assert received.acquire(timeout=20)
        handler.chunk(b"")

    origin.routes["/"] = events
    with proxy.open("https://good.test/") as sock, start_reply(sock) as response:
        for number in range(3):
            assert response.readline() == b"data: %d\n" % number
            received.release()
        assert response.read() == b""


@pytest.mark.own_host
def test_upload_arrives_before_it_ends(proxy, origin):
    def chunks():
        yield b"first"
        eventually(lambda: origin.requests and origin.requests[0].body == b"first")
        yield b"second"

    assert proxy.post("https://good.test/", chunks()).status == 200
    assert origin.requests[0].body == b"firstsecond"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_large_bodies_arrive_intact_both_ways(proxy, origin, scheme):
    body = random.Random(1).randbytes(20_000_001)
    origin.routes["/"] = lambda handler: handler.reply(handler.seen.body)
    assert hashlib.sha256(proxy.post(f"{scheme}://good.test/", body).body).digest() == hashlib.sha256(body).digest()


def test_interim_responses_are_skipped(proxy, origin):
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    origin.routes["/hints"] = raw(hints * 2 + b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nfinal")
    with proxy.tls() as sock:
        assert [ask(sock, path).body for path in ("/hints", "/")] == [b"final", b"hello"]


@pytest.mark.parametrize("filler", [b"HTTP/1.1 102 Processing\r\n\r\n", b"\n"])
def test_endless_interim_responses_end_in_a_clear_failure(proxy, origin, filler):
    origin.routes["/"] = raw(filler * 1001 + b"HTTP/1.1 204 No Content\r\n\r\n")
    assert proxy.get("https://good.test/").reason == "connect_failed"


def test_origin_may_repeat_its_length_but_not_contradict_it(proxy, origin):
    for second in (2, 1):
        origin.routes[f"/{second}"] = raw(
            b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\ncontent-length: %d\r\n\r\nok" % second
        )
    reply = proxy.get("https://good.test/2")
    assert (reply.headers.items(), reply.body) == ([("Content-Length", "2")], b"ok")
    assert proxy.get("https://good.test/1").reason == "connect_failed"


def test_expect_continue_is_answered(proxy, origin):
    for host in ("good.test", "api.deepseek.com"):
        with proxy.open(f"https://{host}/", "POST", {"Expect": "100-continue", "Content-Length": 2}) as sock:
            assert read_until(sock, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
            sock.sendall(b"{}")
            assert read_reply(sock).status == 200
    assert [seen.body for seen in origin.requests] == [b"{}", b"{}"]


def test_trailers_are_dropped_and_the_message_ends(proxy, origin):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nx-deepseek-harness-user-id: 1\r\n\r\n"
    origin.routes["/"] = raw(b"HTTP/1.1 200 OK\r\n" + chunked)
    with proxy.tls() as sock:
        for _ in range(2):
            sock.sendall(b"POST / HTTP/1.1\r\nHost: good.test\r\n" + chunked)
            assert read_reply(sock).body == b"ok"
    assert [seen.complete for seen in origin.requests] == [True, True]


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_response_without_a_body_leaves_the_connection_usable(proxy, origin, method, status):
    origin.routes["/none"] = raw(b"HTTP/1.1 %d X\r\nTransfer-Encoding: chunked\r\n\r\n" % status)
    with proxy.tls() as sock:
        send_request(sock, method, "/none", {"Host": "good.test"})
        assert str(status).encode() in read_until(sock, b"\r\n\r\n")
        assert ask(sock).body == b"hello"


def test_response_that_ends_by_closing_arrives_whole(proxy, origin):
    def route(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(1_000_000))
        handler.close_connection = True

    origin.routes["/"] = route
    assert proxy.get("https://good.test/").body == bytes(1_000_000)


def test_cut_response_does_not_look_whole(proxy, origin):
    def route(handler):
        handler.start_events()
        handler.chunk(b"half")
        handler.close_connection = True

    origin.routes["/"] = route
    with proxy.open("https://good.test/") as sock:
        assert read_to_end(sock).endswith(b"half\r\n")
    [record] = proxy.records(1)
    assert (record["aborted"], record["bytes_in"]) == (True, 4)


def test_client_that_leaves_ends_the_origins_stream_and_is_recorded(proxy, origin):
    left = threading.Event()

    def route(handler):
        handler.start_events()
        try:
            handler.rfile.read(1)
        finally:
            left.set()

    origin.routes["/"] = route
    with proxy.open("https://good.test/") as sock:
        read_until(sock, b"\r\n\r\n")
    assert left.wait(20)
    assert [(r["verdict"], r["aborted"]) for r in proxy.records(1)] == [("allow", True)]


@pytest.mark.own_host
def test_early_answer_to_an_upload_reaches_the_client(proxy, origin):
    origin.routes["/"] = reads_body(lambda handler: (handler.reply(b"too big", 413), handler.rfile.read()))
    with proxy.open("https://good.test/", "POST", {"Content-Length": 10**9}) as sock:
        sock.sendall(b"start")
        assert read_reply(sock).status == 413


@pytest.mark.own_host
def test_connection_stays_usable_when_the_upload_ends_after_the_answer(proxy, origin):
    origin.routes["/early"] = reads_body(lambda handler: (handler.reply(status=401), list(handler.pieces())))
    with proxy.open("https://good.test/early", "POST", {"Content-Length": 4}) as sock:
        assert read_reply(sock).status == 401
        sock.sendall(b"lateGET / HTTP/1.1\r\nHost: good.test\r\n\r\n")
        assert [read_reply(sock).body, ask(sock).body] == [b"hello"] * 2


def test_refusal_does_not_wait_for_the_upload_and_survives_it(proxy, origin):
    with proxy.open("https://bad.test/", "POST", {"Content-Length": 10**12}) as sock:
        assert read_reply(sock).status == 451
    assert proxy.post("https://bad.test/", bytes(50_000_000)).status == 451
    assert origin.connections == []


def test_origin_that_closed_an_idle_connection_is_dialled_again(proxy, origin):
    with proxy.tls() as sock:
        assert ask(sock).status == 200
        origin.hang_up()
        eventually(lambda: not origin.open)
        assert ask(sock, method="POST", body=b"once").status == 200
    assert [seen.method for seen in origin.requests] == ["GET", "POST"]


def test_alt_svc_is_removed(proxy, origin):
    origin.routes["/"] = lambda handler: handler.reply(headers={"Alt-Svc": 'h3=":443"', "X-Kept": "1"})
    assert proxy.get("https://good.test/").headers.keys() == ["Content-Length", "X-Kept"]


@pytest.mark.parametrize(
    "head",
    [
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: -1",
        b"Transfer-Encoding: gzip, chunked",
        b"X: a\r\n Host: other.test",
        b"X: a\rHost: other.test",
        b"Host : other.test",
        b"no colon",
    ],
)
def test_ambiguous_request_is_refused(proxy, origin, head):
    with proxy.tls() as sock:
        sock.sendall(b"POST / HTTP/1.1\r\nHost: good.test\r\n%s\r\n\r\n" % head)
        assert read_reply(sock).reason == "malformed"
    assert (origin.connections, len(proxy.records(1))) == ([], 1)


def test_endless_headers_are_cut_off_in_both_directions(proxy, origin):
    with proxy.tls() as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n" + b"X: y\r\n" * 100_000)
        assert read_reply(sock).reason == "limit_exceeded"
    origin.routes["/"] = raw(b"HTTP/1.1 200 OK\r\n" + b"X: y\r\n" * 100_000)
    assert proxy.get("https://good.test/").status == 502


def test_bytes_sent_while_a_response_is_pending_are_not_buffered(proxy, origin):
    origin.routes["/"] = lambda handler: handler.rfile.read(1)
    with proxy.open("http://good.test/") as sock:
        sock.settimeout(0.5)
        with pytest.raises(TimeoutError):
            sock.sendall(bytes(64 << 20))


def test_method_that_is_no_token_is_refused_on_the_record(proxy, origin):
    with proxy.connect() as sock:
        sock.sendall(b"P\xffST http://good.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n")
        assert read_reply(sock).reason == "malformed"
    assert (origin.connections, len(proxy.records(1))) == ([], 1)


def test_pipelined_requests_are_held_back_not_buffered(proxy, origin):
    origin.routes["/"] = lambda handler: (time.sleep(0.02), handler.reply())
    request, sent = b"GET http://good.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n", 0
    with proxy.connect() as sock:
        sock.setblocking(False)
        while len(origin.requests) < 100:
            with contextlib.suppress(BlockingIOError):
                sent += sock.send((request * 1000)[sent % len(request) :])
    eventually(lambda: not origin.open)
    assert sent < 16 << 20


def test_client_that_closes_its_sending_side_still_gets_its_answer(proxy, origin):
    with proxy.open("http://good.test/", "POST", body=bytes(3_000_000)) as sock:
        sock.shutdown(socket.SHUT_WR)
        assert read_reply(sock).body == b"hello"
    assert len(origin.requests[0].body) == 3_000_000


def test_origins_slips_are_its_own(proxy, origin):
    origin.routes["/blank"] = raw(b"\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    origin.routes["/broken"] = raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n")
    assert (proxy.get("https://good.test/blank").body, proxy.get("https://good.test/broken").status) == (b"ok", 502)
