"""Serves the command's listeners, in the proxy's process."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from functools import partial
from ipaddress import IPv4Address

from dsh_egress.config.permits import require_permits
from dsh_egress.guard import tunnels
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.host import Host, Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import parse_url
from dsh_egress.model.verdict import Reason, refusal
from dsh_egress.net.relay import relay
from dsh_egress.net.wire import Wire
from dsh_egress.sandbox import web_guard
from dsh_egress.sandbox.linux.dialled_ports import MOST_LISTENERS
from dsh_egress.sandbox.linux.fake_dns import FakeDns
from dsh_egress.sandbox.linux.listeners import LOOPBACKS, Listeners, publish
from dsh_egress.sandbox.linux.network import INSIDE
from dsh_egress.server.host import Server


class ListenerService:
    def __init__(self, listeners: Listeners, server: Server) -> None:
        self._listeners, self._server, self._proxy = listeners, server, server.proxy
        self._fake_dns = FakeDns()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._listeners.dns.setblocking(False)
        loop.add_reader(self._listeners.dns.fileno(), self._answer_query)
        loop.add_reader(self._listeners.namespaces.ports.proxys_end.fileno(), self._on_dialled)
        await self._let_visitors_in(self._listeners.published)
        await self._listen()
        self._proxy.on_policy.append(self._follow_policy)

    async def publish(self, port: int, inside: int) -> None:
        config, settings = self._proxy.config, self._proxy.startup.settings
        require_permits(settings.model_copy(update={"publish": [(port, inside)]}), config.snapshot.policy)
        listeners = publish([port])
        self._listeners.inside_ports[port] = inside
        config.set_own_ports(config.snapshot.machine.own_ports | {port})
        await self._let_visitors_in(listeners)

    async def _let_visitors_in(self, listeners: list[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        for listener in listeners:
            await loop.create_server(lambda: Wire(lambda wire: self._spawn(self._let_in(wire))), sock=listener)

    def _follow_policy(self) -> None:
        self._listeners.open_for(self._proxy.config.snapshot.policy)
        self._spawn(self._listen())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _listen(self) -> None:
        while self._listeners.at_gateway:
            await self._server.listen(self._listeners.at_gateway.pop(), self._by_fake_address)
        while self._listeners.at_loopback:
            await self._server.listen(self._listeners.at_loopback.pop(), _to_localhost)

    def _on_dialled(self) -> None:
        with contextlib.suppress(OSError):
            address, port, listener = self._listeners.namespaces.ports.receive()
            if listener:
                self._spawn(self._server.listen(listener, self._by_fake_address))
            elif address != "localhost":
                why = f"The command has dialled over {MOST_LISTENERS} ports without the proxy variables."
                state = self._proxy.guard.begin_tunnel(Client(str(INSIDE)), self._by_fake_address(address, port))
                state.verdict, state.is_finished = refusal(Reason.LIMIT_EXCEEDED, why), True
                self._proxy.guard.finish(state)
            elif port not in self._proxy.config.snapshot.machine.own_ports:
                tunnel = _to_localhost(address, port)
                self._spawn(tunnels.record_closed_port(self._proxy.guard, Client("127.0.0.1"), tunnel))

    def _by_fake_address(self, address: str, port: int) -> Tunnel:
        return Tunnel(self._fake_dns.host_at(IPv4Address(address)), port)

    def _answer_query(self) -> None:
        with contextlib.suppress(OSError):
            query, sender = self._listeners.dns.recvfrom(4096)
            if reply := self._fake_dns.answer(query):
                self._listeners.dns.sendto(reply, sender)

    async def _let_in(self, visitor: Wire) -> None:
        """Host and Origin stay as they are, since `dsh web` checks them."""
        port, server = self._listeners.inside_ports[visitor.transport.get_extra_info("sockname")[1]], None
        try:
            if port == self._listeners.web_port:
                await web_guard.guard(visitor, partial(self._connect_inside, port), self._record_blocked)
            elif server := await self._connect_inside(port):
                await relay(visitor, server, lambda _: None, lambda _: None)
        except OSError:
            pass
        finally:
            for wire in filter(None, (visitor, server)):
                wire.close()

    def _record_blocked(self, address: str) -> None:
        why = "The page of `dsh web` tried to load this in your browser."
        state = FlowState(Client("browser"), verdict=refusal(Reason.BLOCKED_IN_BROWSER, why), is_finished=True)
        with contextlib.suppress(Malformed):
            url = parse_url(address)
            state.request = Request(url.host, url.port, "GET", url.path)
        self._proxy.guard.finish(state)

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
