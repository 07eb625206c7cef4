"""Whatever we forward, h11 reads as the same requests: an origin cannot find a request that we did not judge."""

import asyncio
from unittest.mock import Mock

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsh_egress.http.heads import Framing, parse_response, response_head
from dsh_egress.http.http1 import ClientConnection, OriginConnection
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model.host import Malformed
from dsh_egress.net.wire import Wire

SMUGGLED = b"GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
HEADERS = [
    *(b"Content-Length: " + size for size in (b"0", b"5", b"+5", b"05", b"5, 5", b"0x5", b"-1", b"5 ", b"")),
    *(b"Transfer-Encoding:" + name for name in (b" chunked", b"\tCHUNKED", b" gzip, chunked", b" chunked, x", b" \x0bchunked")),
    *(b"Transfer-Encoding : chunked", b"Transfer-Encoding:\r\n chunked", b" Content-Length: 5", b"Content_Length: 5"),
    *(b"X: a\nContent-Length: 5", b"X: a\rContent-Length: 5", b"X: \x00", b"X: \xff", b"X:", b": x", b"X\x00: 1"),
    *(b"Upgrade: h2c", b"Connection: upgrade", b"Expect: 100-continue", b"Trailer: X"),
]  # fmt: skip
DAMAGE = st.sampled_from([b"\r", b"\n", b"\r\n", b" ", b"\t", b"\x00", b";", b"0", b":", b""])
BODIES = st.sampled_from([b"hello", SMUGGLED, b"\r\n\r\n", b"0\r\n\r\n", b"x" * 300]) | st.binary(
    min_size=1, max_size=20
)


@st.composite
def request(draw):
    method = draw(st.sampled_from([b"GET", b"POST", b"PUT", b"PROPFIND", b"X-ODD", b"HEAD"]))
    headers = [b"Host: a", *draw(st.lists(st.sampled_from(HEADERS), max_size=draw(st.sampled_from([0, 0, 1, 3]))))]
    parts, body = draw(st.lists(BODIES, max_size=3)), b""
    if draw(st.booleans()):
        headers.append(b"Transfer-Encoding: chunked")
        extension, trailer = (
            draw(st.sampled_from([b"", b";a=b", b';a="\\""'])),
            draw(st.sampled_from([b"", b"X: 1\r\n"])),
        )
        body = (
            b"".join(b"%x%s\r\n%s\r\n" % (len(part), extension, part) for part in parts) + b"0\r\n" + trailer + b"\r\n"
        )
    elif parts:
        body = b"".join(parts)
        headers.append(b"Content-Length: %d" % len(body))
    return b"\r\n".join([method + b" /p?q HTTP/1.1", *draw(st.permutations(headers)), b"", body])


@st.composite
def pieces(draw):
    data = b"".join(draw(st.lists(request(), min_size=1, max_size=3)))
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(DAMAGE) + data[at + draw(st.integers(0, 1)) :]
    cuts = sorted(draw(st.sets(st.integers(1, len(data) - 1), max_size=8)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


class Scripted(Wire):
    def __init__(self, arriving=()):
        super().__init__()
        self.arriving, self.sent = list(arriving), bytearray()
        self.connection_made(Mock(**{"is_closing.return_value": False, "write": self.sent.extend}))

    async def read(self, seconds):
        return self.take() or (self.arriving.pop(0) if self.arriving else b"")


async def forward(arriving):
    """The whole requests that we read, and the bytes that we sent for them."""
    client, origin, read, sent = ClientConnection(Scripted(arriving)), OriginConnection(Scripted()), [], b""
    try:
        while True:
            head, body = await client.next_request(), b""
            if len(head.headers.get_all("host")) != 1 or not head.data.path.isascii():  # the checks see to these
                break
            origin.send(head, b"", client.done)
            while not client.done:
                body += (part := await client.read(1))
                origin.send(None, part, client.done)
            read.append((head.data.method, head.data.path, [name.lower() for name, _ in head.headers.fields], body))
            sent = bytes(origin.wire.sent)
    except (Malformed, HeadTooLarge, OSError):
        pass
    return read, sent


def read_by_h11(data):
    found = []
    while data:
        reader, body = h11.Connection(h11.SERVER), b""
        reader.receive_data(data)
        head = reader.next_event()
        while isinstance(event := reader.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage) and not event.headers
        found.append((head.method, head.target, [name for name, _ in head.headers], body))
        data, _ = reader.trailing_data
    return found


@settings(max_examples=1500)
@given(pieces())
def test_h11_reads_what_we_forward_as_the_same_requests(arriving):
    read, sent = asyncio.run(forward(arriving))
    assert read_by_h11(sent) == read
    assert asyncio.run(forward([b"".join(arriving)]))[0] == read


def test_pipelined_requests_are_all_read():
    chunked = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n4\r\n\r\n\r\n\r\n0\r\nX: 1\r\n\r\n"
    read, _ = asyncio.run(forward([chunked + SMUGGLED + chunked]))
    assert [body for *_, body in read] == [b"\r\n\r\n", b"", b"\r\n\r\n"]


@pytest.mark.parametrize(
    ("sloppy", "clean", "size"),
    [
        (b"X-A : 1\r\nContent-Length: 2", b"X-A: 1\r\nContent-Length: 2", 2),
        (b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", b"Transfer-Encoding: chunked", Framing.CHUNKED),
        (b"Content-Length: 2\r\nTransfer-Encoding: chunked", b"Transfer-Encoding: chunked", Framing.CHUNKED),
        (b"Content-Length: 2\r\nContent-Length: 2", b"Content-Length: 2", 2),
        (b"X-A: 1\r\n 2\nX-B: 3", b"X-A: 1 2\r\nX-B: 3", Framing.UNTIL_CLOSE),
    ],
)
def test_sloppy_response_with_one_reading_is_passed_on_clean(sloppy, clean, size):
    response, framing = parse_response(b"HTTP/1.1 200 OK\r\n" + sloppy + b"\r\n\r\n", b"GET")
    assert (response_head(response), framing) == (b"HTTP/1.1 200 OK\r\n" + clean + b"\r\n\r\n", size)


@pytest.mark.parametrize("header", [b"Content-Length: 2\r\nContent-Length: 3", b"X: a\rb", b"Content-Length: -1"])
def test_response_with_two_readings_is_refused(header):
    with pytest.raises(Malformed):
        parse_response(b"HTTP/1.1 200 OK\r\n" + header + b"\r\n\r\n", b"GET")
