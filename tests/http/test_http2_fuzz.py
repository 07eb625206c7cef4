"""Whatever a client sends, the HTTP/2 adapter raises nothing of its own, and a head means the same in HTTP/1.1."""

import asyncio
import contextlib
import struct

import h11
import hpack
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.http import http2_heads
from dsh_egress.http.grpc import MessageReader
from dsh_egress.http.http1 import OriginConnection
from dsh_egress.http.http2 import PREFACE
from dsh_egress.http.http2_client import ClientSession
from dsh_egress.http.http2_origin import OriginSession, OriginStream
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Refused
from tests.http.test_against_h11 import Scripted, read_by_h11

GET = [(b":method", b"POST"), (b":scheme", b"https"), (b":authority", b"a.test"), (b":path", b"/")]
TEXT = st.lists(st.sampled_from([*map(str.encode, "a1 :,/\t\r\n\0A"), b"chunked", b"\x7f"]), max_size=4).map(b"".join)
NAMES = st.sampled_from([b"content-length", b"transfer-encoding", b"cookie", b"te", b":path", b":status", b"x"]) | TEXT


@st.composite
def blocks(draw, usual=GET):
    start = [(name, value + draw(st.just(b"") | st.just(b"") | TEXT)) for name, value in usual]
    return start + draw(st.lists(st.tuples(NAMES, TEXT), max_size=2))


def frames(usual):
    heads = (st.just(usual) | blocks(usual)).map(lambda block: (1, hpack.Encoder().encode(block)))
    sizes = st.sampled_from([0, 1, 4, 5, 6, 8]).flatmap(lambda size: st.binary(min_size=size, max_size=size))
    one = st.tuples(heads | st.tuples(st.integers(0, 11), sizes), st.sampled_from([0, 1, 4, 5, 8]), st.integers(0, 5))
    return st.lists(one, max_size=6).map(
        lambda chosen: [struct.pack(">IBI", len(data) << 8 | kind, *rest) + data for (kind, data), *rest in chosen]
    )


def wire_with(arriving):
    wire = Scripted(arriving)
    wire.transport.get_write_buffer_size.return_value = 0
    return wire


@given(blocks(), st.booleans())
def test_head_that_passes_is_one_request_in_http1(block, has_body):
    async def forwarded():
        origin = OriginConnection(Scripted())
        origin.send(request, b"x" * (1 if length is None else length) * has_body, True)
        return bytes(origin.wire.sent)

    try:
        request, length = http2_heads.request_of(block, has_body)
    except (Malformed, Refused):
        return
    with contextlib.suppress(h11.RemoteProtocolError):  # an origin that refuses it is not misled
        [(method, target, _, _)] = read_by_h11(asyncio.run(forwarded()))
        assert (method, target) == (block[0][1], block[3][1])


@given(frames(GET))
def test_any_frames_from_a_client_end_every_stream(arriving):
    async def serve():
        await ClientSession(wire_with([PREFACE, *arriving]), streams.append).run()

    streams = []
    asyncio.run(serve())
    assert all(stream.error for stream in streams)


@given(frames([(b":status", b"200")]))
def test_any_frames_from_an_origin_end_in_an_answer_or_an_error(arriving):
    async def ask():
        stream = OriginStream(session := OriginSession(wire_with(arriving)))
        stream.send(http2_heads.request_of(GET, False)[0], b"", True)
        await session._task
        return stream

    assert asyncio.run(ask()).has_ended


@given(st.lists(st.binary(max_size=9), max_size=5), st.data())
def test_grpc_messages_are_the_same_however_they_are_cut(messages, data):
    body, reader = b"".join(struct.pack(">BI", 0, len(one)) + one for one in messages), MessageReader()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=6)))
    pieces = [x for start, end in zip([0, *cuts], [*cuts, None], strict=True) for x in reader.feed(body[start:end])]
    assert b"".join(piece.prefix + piece.data for piece in pieces) == body
    assert b"".join(piece.data for piece in pieces) == b"".join(messages)
    assert sum(piece.ends_message for piece in pieces) == len(messages)
