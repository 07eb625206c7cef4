"""HTTP/2 to an origin."""

import asyncio
import contextlib
import time

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from mitmproxy import http

from dsh_egress.http import http2_heads
from dsh_egress.http.http2 import Session, Stream
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.net.wire import Wire

_STREAMS_AT_FIRST = 100  # until the origin has said; RFC 9113 advises it to allow no fewer
_LAST_STREAM = 2**31 - 3
_QUIET_SECONDS = 1


class OriginSession(Session):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire, is_client=True)
        wire.duplex = True
        self.claimed = 0
        """Streams that have been handed out, and not yet released."""
        self._most = _STREAMS_AT_FIRST
        self._pong = asyncio.Event()
        self._pong.set()
        self._task = asyncio.create_task(self.run())
        self._task.add_done_callback(self._on_end)

    def _on_end(self, _: object) -> None:
        self._pong.set()
        self.wire.close()

    @property
    def takes_streams(self) -> bool:
        is_open = not (self.is_over or self.wire.ended or self.wire.transport.is_closing())
        return is_open and self.last_accepted is None and self.h2.highest_outbound_stream_id < _LAST_STREAM

    @property
    def has_room(self) -> bool:
        return self.takes_streams and self.claimed < self._most

    async def is_alive(self) -> bool:
        """Asked before a request that could not be sent twice. It costs a round trip only after a silence."""
        if time.monotonic() - self.heard_at > _QUIET_SECONDS and self.takes_streams:
            if self._pong.is_set():  # a gRPC server hangs up on many pings
                self._pong.clear()
                self.h2.ping(bytes(8))
                self.flush()
            try:
                async with asyncio.timeout(_QUIET_SECONDS + 4 * self.wire.round_trip_seconds()):
                    await self._pong.wait()
            except TimeoutError:
                self.last_accepted = self.h2.highest_outbound_stream_id  # it may only be slow, so its streams go on
        return self.takes_streams

    def _on_event(self, event: events.Event) -> None:
        if isinstance(event, events.RemoteSettingsChanged):
            self._most = min(self.h2.remote_settings.max_concurrent_streams, limits.HTTP2_STREAMS)
        super()._on_event(event)

    def _on_other_event(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.PingAckReceived):
            self._pong.set()
        elif not isinstance(stream, OriginStream):
            return
        elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
            stream.on_block(event.headers)
        elif isinstance(event, events.StreamReset):
            stream.was_turned_away = event.error_code == ErrorCodes.REFUSED_STREAM
            stream.fail(ConnectionResetError())

    def _on_goaway(self, last_stream: int) -> None:
        self.last_accepted = last_stream
        for stream in self.streams.values():
            if stream.id > last_stream and isinstance(stream, OriginStream):
                stream.was_turned_away = True
                stream.fail(ConnectionResetError())


class OriginStream(Stream):
    session: OriginSession

    def __init__(self, session: OriginSession) -> None:
        super().__init__(session)
        self.answered = self.was_turned_away = False
        self._response: http.Response | None = None
        self._is_claimed, self._written_before = True, 0
        self._is_head, self._sends = False, 0
        session.claimed += 1

    @property
    def was_never_received(self) -> bool:
        return not self.answered and self.session.wire.nothing_acknowledged_since(self._written_before)

    @property
    def has_ended(self) -> bool:
        return self.error is not None or self.has_last_frame

    def send(self, head: http.Request | None, data: bytes, end: bool) -> None:
        if head is not None and not self.error:
            if not self.session.takes_streams or self.session.h2.open_outbound_streams >= (
                self.session.h2.remote_settings.max_concurrent_streams
            ):
                self.was_turned_away = True
                self.fail(ConnectionResetError())
                return
            with contextlib.suppress(H2Error):
                self.id = self.session.h2.get_next_available_stream_id()
            self.session.streams[self.id], self._written_before = self, self.session.wire.written
            self._is_head = head.data.method == b"HEAD"
        self._sends += 1
        self._send(None if head is None else http2_heads.request_block(head), data, end)

    async def response(self, seconds: float) -> http.Response:
        while self._response is None:
            await self._wait(seconds)
        return self._response

    async def _wait(self, seconds: float) -> None:
        """A long upload is progress too."""
        sent = self._sends
        try:
            await super()._wait(seconds)
        except TimeoutError:
            if self._sends == sent:
                raise

    def on_block(self, block: http2_heads.Block) -> None:
        self.answered = True
        try:
            if self._response:
                self.trailers = http2_heads.trailers_of(block)
            else:
                self._response, length = http2_heads.response_of(block)
                self.declared = None if self._is_head or self._response.status_code in (204, 304) else length
                self._changed.set()
        except (Malformed, HeadTooLarge):
            self.fail(Malformed("the response is not valid HTTP/2"))

    def abort(self, error: ErrorCodes = ErrorCodes.CANCEL) -> None:
        self.session.claimed -= self._is_claimed
        self._is_claimed = False
        super().abort(error)
