"""HTTP/1 connections. Each carries one stream at a time, and is itself that stream."""

import asyncio
import time
from collections.abc import Callable

from mitmproxy import http

from dsh_egress.http import heads
from dsh_egress.http.bodies import BodyReader, frame
from dsh_egress.http.messages import Fields, by_name
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.net.wire import Wire


class _Connection:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.done = True
        self.closing = False
        """The connection cannot carry another message."""
        self._head = heads.HeadReader()
        self._body = BodyReader(0, False)
        self._sends_chunks = False
        self._sent_all = True

    def take(self) -> bytes:
        if self.done or not self.wire.buffered:
            return b""
        return self._decode(self.wire.take())

    async def read(self, seconds: float) -> bytes:
        if self._body.is_slow:
            await asyncio.sleep(0)
        if data := await self.wire.read(seconds):
            return self._decode(data)
        if not self._body.ends_at_close:
            raise ConnectionResetError
        self.done = True
        return b""

    async def drain(self) -> None:
        await self.wire.drain()

    def abort(self) -> None:
        self.wire.abort()

    def switch_protocols(self) -> Wire:
        self.closing = True
        self.wire.on_end = None
        return self.wire

    def _decode(self, data: bytes) -> bytes:
        body, rest = self._body.feed(data)
        self.wire.unread(rest)  # a pipelined request waits its turn there, under back-pressure
        self.done = self._body.done
        return body

    def _expect_body(self, size: heads.BodySize, is_request: bool) -> None:
        self._body = BodyReader(size, must_find_end=is_request)
        self.done = self._body.done
        self.closing = self.closing or self._body.ends_at_close

    async def _read_head(self, seconds: float) -> bytes:
        """`seconds` are for the first byte."""
        deadline = None
        while data := await self.wire.read(seconds if deadline is None else deadline - time.monotonic()):
            self._on_first_byte(data)
            head, rest = self._head.feed(data)
            if head:
                self.wire.unread(rest)
                return head
            deadline = deadline or time.monotonic() + limits.HEAD_SECONDS
        raise ConnectionResetError

    def _on_first_byte(self, data: bytes) -> None:
        pass

    def _note_head(self, message: http.Message) -> dict[bytes, bytes]:
        """One that we are about to send."""
        headers = by_name(message.data.headers.fields)
        self._sends_chunks = headers.get(b"transfer-encoding", b"").lower().endswith(b"chunked")
        self._note_closing(message, headers)
        return headers

    def _note_closing(self, message: http.Message, headers: dict[bytes, bytes]) -> None:
        self.closing = self.closing or heads.closes_connection(message, headers)


class ClientConnection(_Connection):
    request: http.Request
    _method = b""
    _has_body = True
    _ends_by_closing = False

    async def next_request(self) -> http.Request:
        """Its first bytes have arrived."""
        self._method = b""
        self.request, size = heads.parse_request(await self._read_head(limits.HEAD_SECONDS))
        self._method = self.request.data.method
        self._note_closing(self.request, by_name(self.request.data.headers.fields))
        self._expect_body(size, is_request=True)
        return self.request

    @property
    def is_gone(self) -> bool:
        return self.wire.transport.is_closing()

    def on_end(self, callback: Callable[[], object] | None) -> None:
        self.wire.on_end = callback
        if callback and self.wire.ended:
            callback()

    def cut(self) -> None:
        self.closing = True
        if self._ends_by_closing:  # it would look whole unless the connection is reset
            self.wire.abort()
        self.wire.close()

    def send_continue(self) -> None:
        self.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def send(self, head: http.Response | None, data: bytes, end: bool, trailers: Fields = ()) -> None:
        """One write, however many parts."""
        start = b""
        if head is not None:
            headers = self._note_head(head)
            start = heads.response_head(head)
            self._has_body = self._method != b"HEAD" and head.data.status_code not in (204, 304)
            if self._has_body and not self._sends_chunks and b"content-length" not in headers:
                self.closing = self._ends_by_closing = True
        self.wire.write(start + (frame(data, self._sends_chunks, end) if self._has_body else b""))


class OriginConnection(_Connection):
    was_turned_away = False
    trailers: Fields = ()

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        wire.duplex = True
        self.answered = False
        self._method = b""
        self._written_before = 0

    @property
    def is_reusable(self) -> bool:
        wire = self.wire
        is_open = not (self.closing or wire.ended or wire.transport.is_closing())
        return is_open and self.done and self._sent_all and not wire.buffered

    @property
    def has_ended(self) -> bool:
        return self.wire.ended

    @property
    def was_never_received(self) -> bool:
        return not self.answered and self.wire.nothing_acknowledged_since(self._written_before)

    def send(self, head: http.Request | None, data: bytes, end: bool) -> None:
        start = b""
        if head is not None:
            self._note_head(head)
            self._method, self._written_before = head.data.method, self.wire.written
            self.answered = self.done = False
            start = heads.request_head(head)
        self._sent_all = end
        self.wire.write(start + frame(data, self._sends_chunks, end))

    async def response(self, seconds: float) -> http.Response:
        for _ in range(limits.INTERIM_RESPONSES + 1):
            response, size = heads.parse_response(await self._read_head(seconds), self._method)
            if not heads.is_interim(response):
                self._note_closing(response, by_name(response.data.headers.fields))
                self._expect_body(size, is_request=False)
                return response
        raise HeadTooLarge

    def _on_first_byte(self, data: bytes) -> None:
        self.answered = self.answered or bool(data)
