"""One HTTP/2 connection and its streams, for either side. The h2 library keeps the protocol's state.

A stream's window opens only as its data is taken, which is the back-pressure. The connection's own window opens at
once, so that a stalled stream holds up no other.
"""

import asyncio
import contextlib
import struct
import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import hpack
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hpack.hpack import encode_integer
from hyperframe.frame import Frame

from dsh_egress.http.messages import Fields
from dsh_egress.model import limits
from dsh_egress.net.wire import Wire

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEAD, _LARGEST_FRAME = 9, 64 * limits.KIB
_GOAWAY = 7
_CONNECTION_WINDOW = 64 * limits.MIB
_BACKED_UP = 64 * limits.KIB
_UNREAD_REPLY_BYTES = limits.MIB
_FOREVER = 10**8  # each stream has its own deadlines, and the owner closes a connection that is idle

# h2 describes each frame for its log, which is off, and that turns all of the frame's data into hex.
setattr(Frame, "__repr__", object.__repr__)  # noqa: B010


class _Decoder(hpack.Decoder):
    def decode(self, data: bytes, raw: bool = False) -> Any:
        if len(data) > limits.HTTP2_HEADER_BLOCK_BYTES:
            raise hpack.OversizedHeaderListError
        return super().decode(data, raw)


class _Encoder(hpack.Encoder):
    """Plain literals. They cost the least CPU, and their size says nothing of a key that we have filled in."""

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        parts = [super().encode([])]  # any change to the table's size
        for name, value in headers:
            parts += b"\0", _length(len(name)), name, _length(len(value)), value
        return b"".join(parts)


@lru_cache(maxsize=1024)
def _length(size: int) -> bytes:
    return bytes(encode_integer(size, 7))


class Session:
    def __init__(self, wire: Wire, is_client: bool) -> None:
        checks = ("validate_inbound_headers", "validate_outbound_headers", "normalize_outbound_headers")
        options: dict[str, Any] = dict.fromkeys((*checks, "normalize_inbound_headers"), False)  # http2_heads.py does it
        self.wire, self.h2 = wire, H2Connection(H2Configuration(client_side=is_client, **options))
        self.streams: dict[int, Stream] = {}
        self.is_over = False
        self.last_accepted: int | None = None
        """Set once either side has said GOAWAY."""
        self.heard_at = time.monotonic()
        self.growth = 0
        self._unread = b""
        self._preface = 0 if is_client else len(PREFACE)
        self._received = self._unread_replies = 0
        self._flush_is_due = False
        self.h2.encoder, self.h2.decoder = _Encoder(), _Decoder(limits.HEAD_BYTES)
        self.h2.max_inbound_frame_size = _LARGEST_FRAME
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_FRAME_SIZE: _LARGEST_FRAME,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.HTTP2_STREAMS,
            SettingCodes.INITIAL_WINDOW_SIZE: limits.HTTP2_WINDOW_BYTES,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.HEAD_BYTES,
        }
        self.h2.local_settings = Settings(is_client, settings)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    async def run(self) -> None:
        """Until the connection ends. Its streams then fail."""
        try:
            with contextlib.suppress(OSError, H2Error):
                while data := await self.wire.read(_FOREVER):
                    self.heard_at = time.monotonic()
                    await self._receive(self._unread + data)
        finally:
            self.is_over = True
            self.flush()
            for stream in list(self.streams.values()):
                stream.fail(ConnectionResetError())

    def go_away(self, error: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        """Streams that have begun go on. h2's own GOAWAY would end them."""
        self.flush()
        self.last_accepted = self.h2.highest_inbound_stream_id
        self.wire.write(struct.pack(">IBIII", 8 << 8 | _GOAWAY, 0, 0, self.last_accepted, error))

    def flush(self) -> None:
        self._flush_is_due = False
        self.wire.write(self.h2.data_to_send())

    def flush_soon(self) -> None:
        """What several streams send in one turn of the loop goes in one write."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    async def _receive(self, data: bytes) -> None:
        """A frame at a time, so that no flood of small ones keeps the loop."""
        at, turn_ends = 0, time.monotonic() + limits.TURN_SECONDS
        while len(data) - at >= (self._preface or _FRAME_HEAD):
            size = self._preface or _FRAME_HEAD + int.from_bytes(data[at : at + 3])
            if size > _FRAME_HEAD + _LARGEST_FRAME:
                self.go_away(ErrorCodes.FRAME_SIZE_ERROR)
                raise ConnectionResetError
            if len(data) - at < size:
                break
            frame, at = data[at : at + size], at + size
            if frame[3] == _GOAWAY and not self._preface:
                self._on_goaway(int.from_bytes(frame[_FRAME_HEAD : _FRAME_HEAD + 4]) & 0x7FFFFFFF)
            else:
                self._preface = 0
                self._take(frame)
            if (overrun := time.monotonic() - turn_ends) > 0:
                await asyncio.sleep(overrun if overrun > 2 * limits.TURN_SECONDS else 0)  # as after a large head
                turn_ends = time.monotonic() + limits.TURN_SECONDS
        self._unread = data[at:]
        self.flush_soon()

    def _take(self, frame: bytes) -> None:
        is_backed_up = self.wire.transport.get_write_buffer_size() > _BACKED_UP
        if is_backed_up:
            self.flush()
        found = self.h2.receive_data(frame)
        if is_backed_up:  # h2 answers pings and the like by itself, whether or not the peer reads
            self.wire.write(replies := self.h2.data_to_send())
            self._unread_replies += len(replies)
            if self._unread_replies > _UNREAD_REPLY_BYTES:
                raise ConnectionResetError
        else:
            self._unread_replies = 0
        for event in found:
            self._on_event(event)

    def _on_event(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived):
            self._received += event.flow_controlled_length
            if self._received > _CONNECTION_WINDOW // 8:
                self.h2.increment_flow_control_window(self._received)
                self._received = 0
            if stream:
                stream.on_data(event.data, event.flow_controlled_length)
        elif isinstance(event, events.StreamEnded) and stream:
            stream.on_last_frame()
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for waiting in [stream] if stream else [one for one in self.streams.values() if one.is_blocked]:
                if waiting.send_what_fits():  # it goes to the back, so that downloads starve no later stream
                    self.streams[waiting.id] = self.streams.pop(waiting.id)
        else:
            self._on_other_event(event)

    def _on_other_event(self, event: events.Event) -> None:
        raise NotImplementedError

    def _on_goaway(self, last_stream: int) -> None:
        pass


class Stream:
    def __init__(self, session: Session, stream_id: int = 0) -> None:
        self.session, self.id = session, stream_id
        self.error: Exception | None = None
        self.trailers: Fields = ()
        self.declared: int | None = None
        """The length of the peer's body, if it gave one."""
        self.has_last_frame = False
        self._incoming, self._size = bytearray(), 0
        self._owed, self._window = 0, limits.HTTP2_WINDOW_BYTES
        self._outgoing = memoryview(b"")
        self._ending: Fields | None = None
        """What ends our message once the data has gone: trailers, or nothing."""
        self._has_sent_all = False
        self._changed, self._sent = asyncio.Event(), asyncio.Event()

    @property
    def done(self) -> bool:
        return self.has_last_frame and not self._incoming

    @property
    def is_blocked(self) -> bool:
        return bool(self._outgoing)

    def take(self) -> bytes:
        data = bytes(self._incoming)
        self._incoming.clear()
        if self._owed >= self._window // 4 and not (self.has_last_frame or self.error):
            self._open_window()
        return data

    async def read(self, seconds: float) -> bytes:
        while not (self._incoming or self.has_last_frame):
            await self._wait(seconds)
        return self.take()

    async def drain(self) -> None:
        while self._outgoing and not self.error:
            self._sent.clear()
            async with asyncio.timeout(limits.STALL_SECONDS):
                await self._sent.wait()
        if self.error and not self._has_sent_all:
            raise ConnectionResetError
        await self.session.wire.drain()

    def abort(self, error: ErrorCodes = ErrorCodes.CANCEL) -> None:
        """It does nothing to a stream that both sides have ended."""
        if self.session.streams.pop(self.id, None):
            self.session.growth -= self._window - limits.HTTP2_WINDOW_BYTES
            with contextlib.suppress(H2Error):
                self.session.h2.reset_stream(self.id, error)
                self.session.flush_soon()
        self.fail(ConnectionAbortedError())

    def switch_protocols(self) -> Wire:
        raise ConnectionResetError  # HTTP/2 has no 101

    def fail(self, error: Exception) -> None:
        self.error, self._outgoing, self._ending = self.error or error, memoryview(b""), None
        self._changed.set()
        self._sent.set()

    def on_data(self, data: bytes, charged: int) -> None:
        if not self.error:
            self._incoming += data
            self._size, self._owed = self._size + len(data), self._owed + charged
            self._changed.set()

    def on_last_frame(self) -> None:
        """h2 misses a short body if trailers or the head end the stream."""
        if self.declared not in (None, self._size):
            self.fail(ConnectionResetError())
        self.has_last_frame = self.error is None
        self._changed.set()

    def send_what_fits(self) -> bool:
        """Returns whether any data went."""
        h2, waiting = self.session.h2, len(self._outgoing)
        try:
            while (
                self._outgoing and (room := min(h2.local_flow_control_window(self.id), h2.max_outbound_frame_size)) > 0
            ):
                part, self._outgoing = self._outgoing[:room], self._outgoing[room:]
                self._has_sent_all = not self._outgoing and self._ending == ()
                h2.send_data(self.id, bytes(part), self._has_sent_all)
                self._sent.set()
            if not (self._outgoing or self._has_sent_all) and self._ending is not None:
                h2.send_headers(self.id, self._ending, end_stream=True) if self._ending else h2.end_stream(self.id)
                self._has_sent_all = True
        except (H2Error, KeyError):  # the peer has just reset it
            self.fail(ConnectionResetError())
        return len(self._outgoing) < waiting and not self.error

    def _send(self, head: Iterable[tuple[bytes, bytes]] | None, data: bytes, end: bool, trailers: Fields = ()) -> None:
        if self.error or self._has_sent_all:
            return
        if head is not None:
            try:
                self.session.h2.send_headers(self.id, head, end_stream=end and not (data or trailers))
            except H2Error:
                self.fail(ConnectionResetError())
                return
            self._has_sent_all = end and not (data or trailers)
        self._outgoing = memoryview(bytes(self._outgoing) + data if self._outgoing else data)
        self._ending = trailers if end else None
        self.send_what_fits()
        self.session.flush() if len(data) >= _BACKED_UP else self.session.flush_soon()

    async def _wait(self, seconds: float) -> None:
        """For the peer's next frame."""
        if self.error:
            raise self.error
        self._changed.clear()
        async with asyncio.timeout(seconds):
            await self._changed.wait()

    def _open_window(self) -> None:
        """A window that is being used up grows, since a distant peer would otherwise wait for us."""
        room = min(limits.HTTP2_GROWN_WINDOW_BYTES - self._window, limits.HTTP2_GROWTH_BYTES - self.session.growth)
        more = min(self._owed, room)
        with contextlib.suppress(H2Error, KeyError):
            self.session.h2.increment_flow_control_window(self._owed + more, self.id)
        self._window, self.session.growth, self._owed = self._window + more, self.session.growth + more, 0
        self.session.flush_soon()
