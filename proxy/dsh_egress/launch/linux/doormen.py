"""Serves the doors, in the proxy's process."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from ipaddress import IPv4Address

from dsh_egress import limits
from dsh_egress.destination.host import Host
from dsh_egress.engine.flow import Tunnel
from dsh_egress.engine.proxy import Proxy
from dsh_egress.engine.relay import relay
from dsh_egress.engine.wire import Wire
from dsh_egress.launch.linux.doors import LOOPBACKS, Doors
from dsh_egress.launch.linux.stand_ins import StandIns


class Doormen:
    def __init__(self, doors: Doors, proxy: Proxy) -> None:
        self._doors, self._proxy = doors, proxy
        self._stand_ins = StandIns()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._doors.dns.setblocking(False)
        loop.add_reader(self._doors.dns.fileno(), self._answer_query)
        for listener in self._doors.published:
            await loop.create_server(lambda: Wire(lambda wire: self._spawn(self._let_in(wire))), sock=listener)
        await self._listen()
        self._proxy.on_policy.append(self._follow_policy)

    def _follow_policy(self) -> None:
        self._doors.open_for(self._proxy.addon.policy)
        self._spawn(self._listen())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _listen(self) -> None:
        while self._doors.at_gateway:
            await self._proxy.listen(self._doors.at_gateway.pop(), self._by_stand_in)
        while self._doors.at_loopback:
            await self._proxy.listen(self._doors.at_loopback.pop(), _to_localhost)

    def _by_stand_in(self, address: str, port: int) -> Tunnel:
        return Tunnel(self._stand_ins.host_at(IPv4Address(address)), port)

    def _answer_query(self) -> None:
        with contextlib.suppress(OSError):
            query, sender = self._doors.dns.recvfrom(4096)
            if reply := self._stand_ins.answer(query):
                self._doors.dns.sendto(reply, sender)

    async def _let_in(self, visitor: Wire) -> None:
        """Raw bytes, since `dsh web` checks Host and Origin."""
        port, server = visitor.transport.get_extra_info("sockname")[1], None
        try:
            for family, address in LOOPBACKS:
                with contextlib.suppress(OSError):
                    server = await _connect(self._doors.keeper.make_socket(False, family), address, port)
                    break
            if server:
                await relay(visitor, server, lambda _: None, lambda _: None)
        except OSError:
            pass
        finally:
            for wire in filter(None, (visitor, server)):
                wire.close()


def _to_localhost(_: str, port: int) -> Tunnel:
    return Tunnel(Host("localhost"), port)


async def _connect(raw: socket.socket, address: str, port: int) -> Wire:
    loop = asyncio.get_running_loop()
    try:
        raw.setblocking(False)
        await asyncio.wait_for(loop.sock_connect(raw, (address, port)), limits.CONNECT_SECONDS)
        return (await loop.create_connection(Wire, sock=raw))[1]
    except BaseException:
        raw.close()
        raise
