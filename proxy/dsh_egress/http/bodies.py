"""HTTP/1 bodies. llhttp reads chunks. Trailers are dropped, which also keeps identity from riding in them."""

from collections.abc import Callable, Iterable

import httptools

from dsh_egress.http.heads import BodySize, Framing
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
_EMPTY_LINE = b"\r\n\r\n"
_BYTES_PER_TURN = 16 * limits.KIB  # of a body whose chunks are tiny


class _PastTheEnd(Exception):
    pass


class BodyReader:
    def __init__(self, size: BodySize, must_find_end: bool) -> None:
        """`must_find_end` is for a request, since the next one may follow at once."""
        self.ends_at_close = size is Framing.UNTIL_CLOSE
        self.done = size == 0
        self.is_slow = False
        """The last call had many small pieces to handle, so the caller should let others run."""
        self._left = size if isinstance(size, int) else 0
        self._chunks = _Chunks(must_find_end) if size is Framing.CHUNKED else None

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The body in this data, and what is left over: for after the body, or for the next call."""
        if self._chunks:
            body, rest = self._chunks.feed(data)
            self.done, self.is_slow = self._chunks.done, self._chunks.is_slow
            return body, rest
        if self.ends_at_close:
            return data, b""
        body, rest = data[: self._left], data[self._left :]
        self._left -= len(body)
        self.done = not self._left
        return body, rest


class _Chunks:
    def __init__(self, must_find_end: bool) -> None:
        self._must_find_end = must_find_end
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self.done = self.is_slow = False
        self._overhead = 0  # bytes since the last part of the body: extensions and trailers
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(_CHUNKED_HEAD)

    def on_message_begin(self) -> None:
        if self.done:
            raise _PastTheEnd

    def on_message_complete(self) -> None:
        self.done = True

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        size = _BYTES_PER_TURN if self.is_slow else len(data)
        rest = b""
        try:
            fed = self._feed_up_to_end(data[:size]) if self._must_find_end else self._feed(data[:size])
            rest = data[fed:]
        except httptools.HttpParserError:
            if not self.done:
                raise Malformed("the body's framing is not valid") from None
            fed, rest = size, b"?"  # the connection is out of step, and must not be used again
        body = b"".join(self._parts)
        self.is_slow = len(self._parts) > limits.PIECES_PER_TURN or (bool(rest) and not self.done)
        self._overhead = 0 if self._parts else self._overhead + fed
        self._parts.clear()
        if self._overhead > limits.HEAD_BYTES:
            raise Malformed("a chunk's extensions or the trailers are too long")
        return body, rest

    def _feed(self, data: bytes) -> int:
        self._parser.feed_data(data)
        return len(data)

    def _feed_up_to_end(self, data: bytes) -> int:
        """llhttp does not say where a message ends. That is after an empty line, so it is fed up to each one."""
        at = 0
        for _ in range(limits.PIECES_PER_TURN):
            if at >= len(data) or self.done:
                break
            if at < len(_EMPTY_LINE) and (newline := data.find(b"\n", at, len(_EMPTY_LINE))) >= 0:
                end = newline + 1  # the empty line may have begun in the last data
            else:
                found = data.find(_EMPTY_LINE, max(0, at - 2))
                end = found + len(_EMPTY_LINE) if found >= 0 else len(data)
            at += self._feed(data[at:end])
        return at


def through(edit: Callable[[bytes], Iterable[bytes] | bytes] | bool, data: bytes, end: bool) -> bytes:
    """Apply a message's `stream` attribute as mitmproxy does: a function gets each part, and b"" after the last."""
    if not callable(edit):
        return data
    edited = [edit(data) if data else b"", edit(b"") if end else b""]
    return b"".join(part if isinstance(part, bytes) else b"".join(part) for part in edited)


def frame(data: bytes, is_chunked: bool, end: bool) -> bytes:
    if not is_chunked:
        return data
    chunk = b"%x\r\n%s\r\n" % (len(data), data) if data else b""
    return chunk + b"0\r\n\r\n" if end else chunk
