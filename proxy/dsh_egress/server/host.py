"""Our host in one process: its listeners, its life, and its shutdown."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Awaitable, Callable

import uvloop

from dsh_egress.guard.state import Tunnel
from dsh_egress.net.wire import Wire, keep_alive
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.connection import Connection
from dsh_egress.server.listening import BACKLOG
from dsh_egress.server.occupancy import Occupancy
from dsh_egress.server.proxy import Proxy
from dsh_egress.server.workers import SIGNALS

type Step = Callable[[], Awaitable[None]]

_SWITCH_SECONDS = 0.001  # how long a thread that scans, or reads a list, keeps the streams waiting


class Server:
    def __init__(self, proxy: Proxy, addons: OtherAddons) -> None:
        self.proxy, self._addons = proxy, addons
        self.occupancy = Occupancy(proxy.guard.metrics)
        self._servers: list[asyncio.Server] = []

    async def listen(self, listener: socket.socket, bound_for: Callable[[str, int], Tunnel] | None = None) -> None:
        """With `bound_for`, clients dial this socket as if it were the origin, which it names from the address."""

        def accept(wire: Wire) -> None:
            peer, local = wire.transport.get_extra_info("peername"), wire.transport.get_extra_info("sockname")
            if not (peer and local):  # it was reset at once, as by a probe
                wire.close()
                return
            tunnel = bound_for(*local[:2]) if bound_for else None
            connection = Connection(self.proxy, self._addons, self.occupancy, wire, tunnel)
            connection.task.add_done_callback(lambda _: wire.close())  # it may be cancelled before it begins
            self.occupancy.add(connection.task)

        keep_alive(listener)  # accepted sockets inherit it
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(lambda: Wire(accept), sock=listener, backlog=BACKLOG))

    async def drain(self, seconds: float) -> None:
        """Stop accepting, and let what is under way finish until the deadline."""
        self.occupancy.is_draining = True
        self.proxy.guard.gate.close_unused()
        for server in self._servers:
            server.close()
        await asyncio.sleep(0)
        await self.occupancy.drain(seconds)
        self.proxy.guard.gate.close_unused()
        self.proxy.guard.audit.finish()

    def run_until_stopped(self, start: Step, finish: Step) -> None:
        self.proxy.warm_up()
        gc.freeze()  # so that collections do not walk every imported module
        gc.enable()
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(self._run(start, finish))

    async def _run(self, start: Step, finish: Step) -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self.proxy.reload_soon)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        await self._addons.announce("running")
        await start()
        reloading = asyncio.create_task(self.proxy.keep_current())
        reloading.add_done_callback(lambda _: stop.set())
        await stop.wait()
        await finish()
        await self._addons.announce("done")
        if reloading.done():
            reloading.result()
