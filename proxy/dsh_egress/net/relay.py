"""Moves bytes both ways without looking at them. On Linux they never leave the kernel."""

import asyncio
import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Awaitable, Callable

from dsh_egress.model import limits
from dsh_egress.net.wire import Wire, reset_on_close

type Count = Callable[[int], object]

_PIPE_BYTES = limits.MIB
_BULK_BYTES, _BULK_PIECE = 8 * limits.MIB, 16 * limits.KIB
_IDLE_PIPES = 4
_pipes: list[tuple[int, int]] = []  # a tunnel holds one only while its receiver is slow


async def copy(source: Wire, sink: Wire, count: Count) -> None:
    source.duplex = True
    while data := await source.read(limits.TUNNEL_IDLE_SECONDS):
        count(len(data))
        sink.write(data)
        await sink.drain()
    sink.close_writing()


async def together(*directions: Awaitable[None], until_first: bool = False) -> None:
    """Run both directions to their end, or until one fails."""
    tasks = [asyncio.ensure_future(direction) for direction in directions]
    try:
        when = asyncio.FIRST_COMPLETED if until_first else asyncio.FIRST_EXCEPTION
        done, _ = await asyncio.wait(tasks, return_when=when)
        for error in [task.exception() for task in done]:
            if error:
                raise error
    finally:
        for task in tasks:
            task.cancel()


async def relay(near: Wire, far: Wire, count_out: Count, count_in: Count) -> None:
    if sys.platform != "linux" or far.transport.get_extra_info("sslcontext") or near.ended or far.ended:
        await together(copy(near, far, count_out), copy(far, near, count_in))
        return
    with await near.detach() as near_socket, await far.detach() as far_socket:
        out = _Splice(near_socket, far_socket, count_out)
        back = _Splice(far_socket, near_socket, count_in)
        out.other, back.other = back, out
        try:
            await together(out.run(near.take()), back.run(far.take()))
        except BaseException:
            reset_on_close(near_socket)
            reset_on_close(far_socket)
            raise
        finally:
            out.stop()  # before the sockets close and their numbers are reused
            back.stop()


class _Splice:
    other: "_Splice"

    def __init__(self, source: socket.socket, sink: socket.socket, count: Count) -> None:
        self._source, self._sink, self._count = source, sink, count
        self._loop = asyncio.get_running_loop()
        self._done = self._loop.create_future()
        self._pipe: tuple[int, int] | None = None
        self._in_pipe = 0
        self._blocked = False
        self._stopped = False
        self._pause: asyncio.Handle | None = None
        self.moved = 0
        source.setblocking(False)

    async def run(self, first: bytes) -> None:
        self._count(len(first))
        if first:
            await asyncio.wait_for(self._loop.sock_sendall(self._sink, first), limits.STALL_SECONDS)
        self._listen()
        while not self._done.done():
            before = self.moved + self.other.moved
            await asyncio.wait([self._done], timeout=limits.TUNNEL_IDLE_SECONDS)
            if not self._done.done() and self.moved + self.other.moved == before:
                raise TimeoutError
        self._done.result()

    def stop(self) -> None:
        self._stopped = True
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._source.fileno())
        self._loop.remove_writer(self._sink.fileno())
        self._release()

    def _step(self) -> None:
        sent = 0
        try:
            reader, writer = self._pipe = self._pipe or (_pipes.pop() if _pipes else _new_pipe())
            if not self._in_pipe:
                self._in_pipe = os.splice(self._source.fileno(), writer, _PIPE_BYTES, flags=os.SPLICE_F_NONBLOCK)
                if not self._in_pipe:
                    self.stop()
                    with contextlib.suppress(OSError):
                        self._sink.shutdown(socket.SHUT_WR)
                    self._done.set_result(None)
                    return
            sent = os.splice(reader, self._sink.fileno(), self._in_pipe, flags=os.SPLICE_F_NONBLOCK)
            self._in_pipe -= sent
            self.moved += sent
            self._count(sent)
        except BlockingIOError:
            pass
        except OSError as error:
            self.stop()
            self._done.set_exception(error)
            return
        if not self._in_pipe:
            self._release()
        if self._blocked != bool(self._in_pipe):
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.remove_reader(self._source.fileno())
                self._loop.add_writer(self._sink.fileno(), self._step)
            else:
                self._loop.remove_writer(self._sink.fileno())
                self._listen()
        elif not self._blocked and self.moved > _BULK_BYTES and _BULK_PIECE <= sent < _PIPE_BYTES // 2:
            # Waking for each piece of a bulk transfer costs more than moving it, so let a few gather.
            self._loop.remove_reader(self._source.fileno())
            self._pause = self._loop.call_later(0.001, self._listen)
        elif not self._blocked and sent:
            # uvloop reports a socket that has been reset only once, so its last bytes may hide the reset.
            self._pause = self._loop.call_soon(self._step_unless_blocked)

    def _step_unless_blocked(self) -> None:
        if not (self._blocked or self._stopped):
            self._step()

    def _listen(self) -> None:
        if not self._stopped:
            self._loop.add_reader(self._source.fileno(), self._step)

    def _release(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe and not self._in_pipe and len(_pipes) < _IDLE_PIPES:  # only an empty pipe may serve another
            _pipes.append(pipe)
        elif pipe:
            os.close(pipe[0])
            os.close(pipe[1])


def _new_pipe() -> tuple[int, int]:
    pipe = os.pipe()
    with contextlib.suppress(OSError):  # past the user's allowance a pipe keeps its default size
        fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe
