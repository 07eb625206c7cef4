"""Serves the command's listeners, in the proxy's process."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from functools import partial
from ipaddress import IPv4Address

from dsh_egress.engine.flow import Tunnel
from dsh_egress.engine.proxy import Proxy
from dsh_egress.engine.relay import relay
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits
from dsh_egress.model.host import Host
from dsh_egress.sandbox import web_guard
from dsh_egress.sandbox.linux.fake_dns import FakeDns
from dsh_egress.sandbox.linux.listeners import LOOPBACKS, Listeners


class ListenerService:
    def __init__(self, listeners: Listeners, proxy: Proxy) -> None:
        self._listeners, self._proxy = listeners, proxy
        self._fake_dns = FakeDns()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._listeners.dns.setblocking(False)
        loop.add_reader(self._listeners.dns.fileno(), self._answer_query)
        for listener in self._listeners.published:
            await loop.create_server(lambda: Wire(lambda wire: self._spawn(self._let_in(wire))), sock=listener)
        await self._listen()
        self._proxy.on_policy.append(self._follow_policy)

    def _follow_policy(self) -> None:
        self._listeners.open_for(self._proxy.addon.policy)
        self._spawn(self._listen())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _listen(self) -> None:
        while self._listeners.at_gateway:
            await self._proxy.listen(self._listeners.at_gateway.pop(), self._by_fake_address)
        while self._listeners.at_loopback:
            await self._proxy.listen(self._listeners.at_loopback.pop(), _to_localhost)

    def _by_fake_address(self, address: str, port: int) -> Tunnel:
        return Tunnel(self._fake_dns.host_at(IPv4Address(address)), port)

    def _answer_query(self) -> None:
        with contextlib.suppress(OSError):
            query, sender = self._listeners.dns.recvfrom(4096)
            if reply := self._fake_dns.answer(query):
                self._listeners.dns.sendto(reply, sender)

    async def _let_in(self, visitor: Wire) -> None:
        """Host and Origin stay as they are, since `dsh web` checks them."""
        port, server = visitor.transport.get_extra_info("sockname")[1], None
        try:
            if port == self._listeners.web_port:
                await web_guard.guard(visitor, partial(self._connect_inside, port), self._proxy.record_blocked)
            elif server := await self._connect_inside(port):
                await relay(visitor, server, lambda _: None, lambda _: None)
        except OSError:
            pass
        finally:
            for wire in filter(None, (visitor, server)):
                wire.close()

    async def _connect_inside(self, port: int) -> Wire | None:
        for family, address in LOOPBACKS:
            with contextlib.suppress(OSError):
                return await _connect(self._listeners.namespaces.make_socket(False, family), address, port)
        return None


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
