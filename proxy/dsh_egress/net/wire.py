"""One connection's bytes, with back-pressure and a deadline on every wait.

TLS is driven here rather than by asyncio, which cannot start it from bytes that were already read, and we
must read them to learn whether a tunnel carries TLS at all.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import struct
import sys
from collections.abc import Awaitable, Callable
from typing import cast

from dsh_egress.model import limits

_HIGH_WATER = 256 * limits.KIB
_TLS_RECORD = 16 * limits.KIB
_TCP_INFO = struct.Struct("68xI48xQ")  # tcpi_rtt and tcpi_bytes_acked


class Wire(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_connect: "Callable[[Wire], object] | None" = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_connect = on_connect
        self._chunks: list[bytes] = []
        self.buffered = 0
        self._reading = True
        self._reader: asyncio.Future[None] | None = None
        self._writer: asyncio.Future[None] | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._secure = False
        self.tls: ssl.SSLObject | None = None
        self.ended = False
        """Nothing more will arrive."""
        self.error: OSError | None = None
        self.on_end: Callable[[], object] | None = None
        self.written = 0
        self.duplex = False
        """Writing counts as progress, so a read does not time out during a long upload."""
        self._acknowledged: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._on_connect:
            self._on_connect(self)

    def data_received(self, data: bytes) -> None:
        if self.tls:
            self._incoming.write(data)
            self._decrypt(self.tls)
        else:
            self._chunks.append(data)
            self.buffered += len(data)
        self._hold_back()
        _wake(self._reader)

    def eof_received(self) -> bool:
        self._end()
        return self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not self.ended:
            self.error = exc if isinstance(exc, OSError) else ConnectionError()
        self._end()
        self.resume_writing()
        if self._timer:
            self._timer.cancel()

    def pause_writing(self) -> None:
        self._writer = self._loop.create_future()

    def resume_writing(self) -> None:
        _wake(self._writer)
        self._writer = None

    async def read(self, seconds: float) -> bytes:
        """All that has arrived, or b"" at the end."""
        while not self._chunks:
            if self.error:
                raise self.error
            if self.ended:
                return b""
            written = self.written
            try:
                await self._wait(seconds)
            except TimeoutError:
                if not (self.duplex and self.written > written):
                    raise
        return self.take()

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self.buffered = 0
        if not self._reading and not self.transport.is_closing():
            self._reading = True
            self.transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        if data:
            self._chunks.insert(0, data)
            self.buffered += len(data)
            self._hold_back()

    def write(self, data: bytes) -> None:
        if self.tls and data and not self.transport.is_closing():
            try:
                self.tls.write(data)
            except ssl.SSLError:  # the peer has broken the session
                self.abort()
            data = self._outgoing.read()
        self._send(data)

    async def drain(self, seconds: float = limits.STALL_SECONDS) -> None:
        if self._writer:
            await asyncio.wait_for(asyncio.shield(self._writer), seconds)
        if self.transport.is_closing():
            raise ConnectionResetError

    def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> Awaitable[ssl.SSLObject]:
        """As a client when given the name to verify, else as a server. The handshake begins before this returns."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self.data_received(self.take())
        return self._finish_handshake(tls)

    async def _finish_handshake(self, tls: ssl.SSLObject) -> ssl.SSLObject:
        deadline = self._loop.time() + limits.HEAD_SECONDS
        while not self._secure:
            if self.ended:
                raise self.error or ssl.SSLEOFError("the connection closed during the TLS handshake")
            await self._wait(deadline - self._loop.time())
        return tls

    def close(self) -> None:
        """Send what is queued, then close."""
        self.on_end = None
        if self.transport.is_closing():
            return
        self._notify_close()
        if self.transport.get_write_buffer_size():
            self._loop.call_later(limits.STALL_SECONDS, self.transport.abort)
        self.transport.close()

    def close_writing(self) -> None:
        if not self.transport.can_write_eof():  # TLS to a parent proxy, which ends both ways or not at all
            self.close()
        self._notify_close()
        if not self.transport.is_closing():
            self.transport.write_eof()

    def abort(self) -> None:
        if not self.transport.is_closing():
            reset_on_close(self.transport.get_extra_info("socket"))
            self.error = self.error or ConnectionAbortedError()
            self.transport.abort()

    async def detach(self) -> socket.socket:
        """Hand over the bare socket, once all is sent. What was already read stays for `take`."""
        self.transport.pause_reading()
        self._reading = False
        self.transport.set_write_buffer_limits(0)
        await self.drain()
        raw = socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno()))
        self.transport.abort()
        return raw

    def nothing_acknowledged_since(self, written: int) -> bool:
        """Whether the peer has acknowledged no byte since `written` had that value. False if we cannot tell."""
        if not self.ended:
            self._note_acknowledged()
        return self._acknowledged is not None and self._acknowledged <= written

    def round_trip_seconds(self) -> float:
        info = self._tcp_info()
        return info[0] / 1e6 if info else 0

    def _note_acknowledged(self) -> None:
        info = self._tcp_info()
        self._acknowledged = info[1] - 1 if info else None  # the SYN counts as a byte

    def _tcp_info(self) -> tuple[int, int] | None:
        raw = self.transport.get_extra_info("socket")
        if sys.platform != "linux" or raw is None:
            return None
        try:
            return _TCP_INFO.unpack(raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        except (OSError, struct.error):
            return None

    def _hold_back(self) -> None:
        if self.buffered >= _HIGH_WATER and self._reading and not self.transport.is_closing():
            self._reading = False
            self.transport.pause_reading()

    def _send(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.written += len(data)
            self.transport.write(data)

    def _decrypt(self, tls: ssl.SSLObject) -> None:
        try:
            if not self._secure:
                tls.do_handshake()
                self._secure = True
            while self._incoming.pending:
                if not (chunk := tls.read(_TLS_RECORD)):
                    raise ssl.SSLZeroReturnError
                self._chunks.append(chunk)
                self.buffered += len(chunk)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.error = None if isinstance(error, ssl.SSLZeroReturnError) else error
            self._incoming.read()
            self._end()
        if self._outgoing.pending:
            self._send(self._outgoing.read())

    def _notify_close(self) -> None:
        if self.tls and self._secure:
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            self._send(self._outgoing.read())
            self.tls = None

    def _end(self) -> None:
        if not self.ended and self.duplex:
            self._note_acknowledged()  # while the socket is still open
        self.ended = True
        _wake(self._reader)
        if self.on_end:
            self.on_end()

    async def _wait(self, seconds: float) -> None:
        # One timer, moved only when it would fire too late: a timer for each read costs more than the read.
        self._deadline = self._loop.time() + seconds
        if not self._timer or self._timer_due > self._deadline:
            self._set_timer()
        # Never cleared afterwards: a reader that was cancelled may wake after the next one has begun.
        self._reader = self._loop.create_future()
        await self._reader

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_later(max(0, self._deadline - self._loop.time()), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._reader and not self._reader.done():
            if self._deadline > self._timer_due:
                self._set_timer()
            else:
                self._reader.set_exception(TimeoutError())


def keep_alive(raw: socket.socket) -> None:
    """Notice a dead peer within two minutes, and keep a NAT from forgetting a stream that idles."""
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def reset_on_close(raw: socket.socket) -> None:
    """So that the peer cannot take what it has for complete."""
    with contextlib.suppress(OSError):
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
