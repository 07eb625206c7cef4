"""HTTP/2: each stream is judged, cleaned, recorded and revoked by itself, within bounds."""

import contextlib
import gzip
import struct
import threading

import pytest
from h2.errors import ErrorCodes

from dsh_egress.model import limits
from tests.e2e.lab.client import eventually
from tests.inprocess.http2 import GRPC, TRAILERS, Client, head, message

SECRET = "pw-9d2c4b6a8e1f3057c8b7a6d5"


def test_streams_of_one_connection_are_each_judged_cleaned_and_recorded(world, origin):
    proxy = world.start("deny: [{host: good.test, paths: [/no]}]")
    client = Client(proxy)
    numbers = [
        client.send(head("/yes", more=[("x-deepseek-harness-user-id", "me"), ("cookie", "a=1"), ("cookie", "b=2")])),
        client.send(head("/no")),
        client.send(head("/post", "POST"), b"data"),
        client.send(head("/also")),
    ]
    assert [client.reply(number).reason for number in numbers] == [None, "denied_by_rule", "needs_consent", None]
    seen = {request.path: request.headers for request in origin.requests}
    assert sorted(seen) == ["/also", "/yes"]
    assert (seen["/yes"]["x-deepseek-harness-user-id"], seen["/yes"]["cookie"]) == (None, "a=1; b=2")
    assert {x["path"]: x["status"] for x in proxy.records(4)} == {"/yes": 200, "/no": 451, "/post": 451, "/also": 200}


def test_new_policy_ends_one_stream_and_leaves_its_neighbour(world, origin):
    go_on = threading.Event()

    def events(handler):
        handler.start_events()
        handler.chunk(b"one")
        go_on.wait(20)
        handler.chunk(b"two")
        handler.chunk(b"")

    origin.routes["/*"] = events
    proxy = world.start("")
    client = Client(proxy)
    first, second = client.send(head("/a")), client.send(head("/b"))
    client.until(lambda: client.streams[first].body and client.streams[second].body)
    world.policy("deny: [{host: good.test, paths: [/a]}]")
    proxy.reload()
    assert client.outcome(first).reset == ErrorCodes.INTERNAL_ERROR
    go_on.set()
    assert client.reply(second).body == b"onetwo"


@pytest.mark.parametrize(
    "headers", [head(host="other.test"), head(host="good.test:8443"), head(more=[("host", "other.test")])]
)
def test_authority_must_be_the_tunnels(world, origin, headers):
    client = Client(world.start("unlisted: allow"))
    assert client.ask(headers).reason
    assert origin.requests == []
    assert client.ask(head()).status == 200


def test_streams_share_a_connection_to_their_own_origin_and_keep_their_trailers(world, h2_origin):
    proxy = world.start("")
    for host in ("good.test", "other.test", "good.test"):
        client = Client(proxy, host)
        for number in [client.send(head(host=host, more=TRAILERS)) for _ in range(5)]:
            assert client.outcome(number).trailers == {"x-trailer": "last"}
    carried = {(request.connection, request.headers[":authority"]) for request in h2_origin.requests}
    assert carried == {(0, "good.test"), (1, "other.test")}


def test_stream_that_the_origin_never_took_is_sent_again_and_one_that_it_did_is_not(world, h2_origin):
    usual = h2_origin.answer

    def turn_away_once(peer, number):
        h2_origin.answer = usual
        peer.h2.close_connection(last_stream_id=number - 2)

    client = Client(world.start("allow: [good.test]"))
    post = head(method="POST", more=[*TRAILERS, ("content-length", "4")])
    assert client.ask(post, b"once").status == 200
    h2_origin.answer = turn_away_once
    assert client.ask(post, b"next").status == 200
    h2_origin.answer = lambda peer, number: peer.h2.reset_stream(number, ErrorCodes.INTERNAL_ERROR)
    assert client.ask(post, b"last").status == 502
    assert [request.body for request in h2_origin.requests] == [b"once", b"next", b"next", b"last"]


@pytest.mark.parametrize(
    ("body", "more"),
    [
        (message(b"\n\x1b" + SECRET.encode()), []),
        (message(b"fine") + message(gzip.compress(SECRET.encode(), mtime=0), True), [("grpc-encoding", "gzip")]),
    ],
)
def test_secret_in_a_grpc_message_is_refused_as_a_grpc_status(world, h2_origin, body, more):
    world.setenv("PASSWORD", SECRET)
    client = Client(world.start("allow: [good.test]\nsecrets: {variables: [PASSWORD]}"))
    seen = client.outcome(client.send(head("/Echo/One", "POST", more=[*GRPC, *more]), body))
    assert (seen.headers[":status"], seen.headers["grpc-status"]) == ("200", "7")
    assert "PASSWORD" in seen.headers["grpc-message"]
    assert h2_origin.requests == []


def test_grpc_message_in_an_unknown_coding_is_refused(world, h2_origin):
    world.setenv("PASSWORD", SECRET)
    client = Client(world.start("allow: [good.test]\nsecrets: {variables: [PASSWORD]}"))
    headers = head("/Echo/One", "POST", more=[*GRPC, ("grpc-encoding", "snappy")])
    assert client.outcome(client.send(headers, message(b"x", True))).headers["grpc-status"] != "0"
    assert h2_origin.requests == []


def test_otlp_over_grpc_is_telemetry(world, h2_origin):
    proxy = world.start("allow: [good.test]")
    path = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
    assert Client(proxy).ask(head(path, "POST", more=GRPC), message(b"")).headers["grpc-status"] == "7"
    assert (proxy.records(1)[0]["reason"], h2_origin.requests) == ("telemetry", [])


def test_streams_are_bounded(world, origin):
    client = Client(world.start("allow: [good.test]"))
    with contextlib.suppress(OSError):
        for _ in range(limits.HTTP2_STREAMS + 1):  # it has not read our settings yet
            client.h2.send_headers(client.h2.get_next_available_stream_id(), head(method="POST"))
        client.flush()
    client.until(lambda: client.goaway)
    assert client.goaway == ErrorCodes.PROTOCOL_ERROR


def test_rapid_resets_end_the_connection(world, origin):
    proxy = world.start("")
    client = Client(proxy)
    for _ in range(3 * limits.HTTP2_RESETS):
        client.h2.send_headers(number := client.h2.get_next_available_stream_id(), head(), end_stream=True)
        client.h2.reset_stream(number)
    with contextlib.suppress(OSError):
        client.flush()
    client.until(lambda: client.goaway)
    assert client.goaway == ErrorCodes.ENHANCE_YOUR_CALM or client.is_closed
    assert len(origin.requests) < limits.HTTP2_RESETS
    assert Client(proxy).ask(head()).status == 200


def frame(kind, flags, payload):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, 1) + payload


@pytest.mark.parametrize(
    "frames",
    [
        frame(1, 0, b"\x82") + frame(9, 0, b"") * 5000,
        frame(1, 0, b"\x82") + frame(9, 0, b"\x82" * 16000) * 20 + frame(9, 4, b""),
        frame(1, 5, b"\x40\x01a\x7f\xa1\x1e" + b"v" * 4000 + b"\xbe" * 10_000),
    ],
    ids=["endless continuations", "large block", "small block that decodes to 40 MB"],
)
def test_header_blocks_are_bounded(world, origin, frames):
    client = Client(world.start(""))
    with contextlib.suppress(OSError):
        client.sock.sendall(frames)
    client.until(lambda: client.goaway)
    assert client.goaway or client.is_closed
    assert origin.requests == []


def test_stream_that_its_client_resets_ends_at_the_origin(world, origin):
    origin.routes["/"] = lambda handler: (handler.start_events(), handler.chunk(b"one"), handler.rfile.read())
    proxy = world.start("")
    client = Client(proxy)
    number = client.send(head())
    client.until(lambda: client.streams[number].body)
    client.h2.reset_stream(number)
    client.flush()
    eventually(lambda: not origin.open)
    assert proxy.records(1)[0]["aborted"]
