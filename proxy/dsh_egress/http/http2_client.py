"""HTTP/2 from a client."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from h2 import events
from h2.errors import ErrorCodes
from mitmproxy import http

from dsh_egress.http import http2_heads
from dsh_egress.http.http2 import Session, Stream
from dsh_egress.http.messages import Fields
from dsh_egress.model import limits
from dsh_egress.net.wire import Wire

_DISCARD_SECONDS = 2


class ClientSession(Session):
    def __init__(self, wire: Wire, on_stream: Callable[["ClientStream"], None]) -> None:
        super().__init__(wire, is_client=False)
        self._on_stream = on_stream
        self._resets, self._last_reset = 0.0, time.monotonic()

    def _on_other_event(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            # A stream that the client has reset counts until our work on it has ended.
            if self.last_accepted is not None or len(self.streams) >= 2 * limits.HTTP2_STREAMS:
                self._count_reset()
                self.h2.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
                return
            opened = self.streams[event.stream_id] = ClientStream(self, event.stream_id, event.headers)
            self._on_stream(opened)
        elif isinstance(event, events.StreamReset):
            self._count_reset()
            if stream := self.streams.get(event.stream_id):
                stream.fail(ConnectionResetError())

    def _count_reset(self) -> None:
        now = time.monotonic()
        self._resets = max(0, self._resets - (now - self._last_reset) * limits.HTTP2_RESETS_PER_SECOND) + 1
        self._last_reset = now
        if self._resets > limits.HTTP2_RESETS:
            self.go_away(ErrorCodes.ENHANCE_YOUR_CALM)
            raise ConnectionResetError


class ClientStream(Stream):
    request: http.Request

    def __init__(self, session: Session, stream_id: int, block: http2_heads.Block) -> None:
        super().__init__(session, stream_id)
        self._block = block
        self._on_end: Callable[[], object] | None = None
        self._has_body = True

    def read_head(self) -> http.Request:
        self.request, self.declared = http2_heads.request_of(self._block, has_body=not self.done)
        if self.has_last_frame:
            self.on_last_frame()
        if self.error:
            raise self.error
        self._has_body = self.request.data.method != b"HEAD"
        return self.request

    @property
    def is_gone(self) -> bool:
        return self.error is not None

    def on_end(self, callback: Callable[[], object] | None) -> None:
        self._on_end = callback
        if callback and self.error:
            callback()

    def fail(self, error: Exception) -> None:
        is_news = self.error is None
        super().fail(error)
        if is_news and self._on_end:
            self._on_end()

    def cut(self) -> None:
        self.abort(ErrorCodes.INTERNAL_ERROR)

    async def discard_upload(self) -> None:
        """For a moment after an early answer. If the reset follows at once, curl shows that and not the answer."""
        if not self.has_last_frame:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DISCARD_SECONDS):
                    while not self.done:
                        await self.read(_DISCARD_SECONDS)

    def close(self) -> None:
        """After the response: the rest of an upload is not wanted."""
        self.abort(ErrorCodes.NO_ERROR if self._has_sent_all else ErrorCodes.INTERNAL_ERROR)

    def send_continue(self) -> None:
        self._send([(b":status", b"100")], b"", False)

    def send(self, head: http.Response | None, data: bytes, end: bool, trailers: Fields = ()) -> None:
        if head is not None and head.data.status_code in (204, 304):
            self._has_body = False
        block = None if head is None else http2_heads.response_block(head)
        self._send(block, data if self._has_body else b"", end, trailers)
