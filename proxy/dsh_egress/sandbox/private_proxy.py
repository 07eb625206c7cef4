"""The proxy of one `run`, in a process and session of its own, out of reach of the terminal's signals."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_network

from dsh_egress.config.clients import Clients
from dsh_egress.config.startup import Startup
from dsh_egress.model.client import NOBODY
from dsh_egress.model.url import Url
from dsh_egress.processes import fork
from dsh_egress.sandbox.linux.listeners import Listeners
from dsh_egress.sandbox.npm_roots import NpmRoots
from dsh_egress.sandbox.ssh_socket import SshSocket
from dsh_egress.secrets.project import DotenvKeeper

REFUSED = 3


@dataclass(frozen=True)
class Services:
    """What the proxy's process does for the command."""

    listener: socket.socket
    listeners: Listeners | None
    ssh: SshSocket | None
    npm_roots: NpmRoots
    dotenv: DotenvKeeper
    control: socket.socket | None
    """For the user's consoles. An unconfined command could answer its own questions, so it has none."""
    command: str
    model_apis: list[Url]
    """To be dialled while the command boots."""
    refresh_copies: Callable[[], None] | None = None


class PrivateProxy:
    def __init__(self, startup: Startup, ca: bytes, services: Services, first: Callable[[], None]) -> None:
        """The listener already queues connections, so the command boots while mitmproxy is imported."""
        lifeline, self._held = os.pipe()

        def work() -> None:
            os.close(self._held)
            first()
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            with contextlib.closing(services.npm_roots):  # `run` may have been killed
                signal.signal(signal.SIGTERM, partial(_end_unless_dialled, services))
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                startup.sources.settle()
                has_refused = _serve(startup, ca, services, lifeline)
            os._exit(REFUSED if has_refused else 0)

        self.refused_nothing = False
        """Known once it has been stopped. A proxy that died cannot vouch for that."""
        self._pid: int | None = fork(work)
        os.close(lifeline)

    def died(self) -> bool:
        """True once."""
        if self._pid and os.waitpid(self._pid, os.WNOHANG)[0]:
            self._pid = None
            return True
        return False

    def stop(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGTERM)
            self.refused_nothing = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]) in (0, -signal.SIGTERM)


def _end_unless_dialled(services: Services, *_: object) -> None:
    """A quick command need not wait for us to load, unless it has left us something to record."""
    waiting = [services.listener, *([services.listeners.namespaces.ports.proxys_end] if services.listeners else [])]
    if select.select(waiting, [], [], 0)[0]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the server is there to take it
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _serve(startup: Startup, ca: bytes, services: Services, lifeline: int) -> bool:
    """Returns whether anything but telemetry was refused."""
    import asyncio

    from dsh_egress import diagnostics
    from dsh_egress.messages import say
    from dsh_egress.net.authority import Authority
    from dsh_egress.processes import stop_with_parent
    from dsh_egress.sandbox.asking import Asking
    from dsh_egress.sandbox.ssh_agent import SshAgent
    from dsh_egress.server.addon_files import OtherAddons
    from dsh_egress.server.host import Server
    from dsh_egress.server.listening import TURNS_TO_ARRIVE
    from dsh_egress.server.proxy import Proxy

    def keep_files() -> None:
        for restored in services.dotenv.check(startup.secrets.dotenv_files):
            say(f"the agent wrote a marker in place of {restored}; the real value is back")
        if services.refresh_copies:
            services.refresh_copies()

    startup.secrets.search_project()
    keep_files()
    listeners = services.listeners
    diagnostics.configure(startup.settings.log_level, as_json=False)
    if listeners:  # only the command can reach those
        startup = replace(startup, clients=Clients((ip_network("0.0.0.0/0"),)))
    proxy = Proxy(startup, Authority.restore(ca))
    asking = Asking(proxy, services.command)
    server = Server(proxy, OtherAddons(startup.addon_files))
    own = listeners.published if listeners else [services.listener]
    proxy.config.set_own_ports(frozenset(sock.getsockname()[1] for sock in own))
    proxy.on_policy.append(lambda: services.npm_roots.follow(proxy.config.snapshot.policy))
    proxy.on_tick.append(keep_files)
    agent = SshAgent(services.ssh) if services.ssh else None
    servers = []  # uvloop closes a Unix server that nothing refers to

    async def start() -> None:
        stop_with_parent(lifeline)
        if agent and services.ssh:
            servers.append(await asyncio.start_unix_server(agent.serve, sock=services.ssh.listener))
        publish = None
        if listeners:
            from dsh_egress.sandbox.linux.serving import ListenerService

            service = ListenerService(listeners, server)
            publish = service.publish
        await asking.start(services.control, publish)
        for origin in services.model_apis:
            proxy.guard.gate.spares.note_use(origin, NOBODY)
        await server.listen(services.listener)
        if listeners:
            await service.start()

    async def finish() -> None:
        for _ in range(TURNS_TO_ARRIVE):
            await asyncio.sleep(0)
        await server.drain(_DRAIN_SECONDS)
        await asking.stop()

    server.run_until_stopped(start, finish)
    keep_files()
    if agent:
        agent.stop()
    if text := asking.summary():
        say(text)
    return asking.has_refused_work


_DRAIN_SECONDS = 0.2  # the command is gone: this only lets its last requests reach the log
