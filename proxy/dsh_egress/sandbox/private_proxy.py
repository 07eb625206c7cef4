"""The proxy of one `run`, in a process and session of its own, out of reach of the terminal's signals."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from dsh_egress.engine.startup import Startup
from dsh_egress.messages import say
from dsh_egress.processes import fork, stop_with_parent
from dsh_egress.sandbox.npm_roots import NpmRoots

if TYPE_CHECKING:
    from dsh_egress.sandbox.linux.listeners import Listeners

_DRAIN_SECONDS = 0.2  # the command is gone: this only lets its last requests reach the log


class PrivateProxy:
    def __init__(
        self,
        startup: Startup,
        ca: bytes,
        listener: socket.socket,
        listeners: "Listeners | None",
        first: Callable[[], None],
        npm_roots: NpmRoots,
    ) -> None:
        """The listener already queues connections, so the command boots while mitmproxy is imported."""
        lifeline, self._held = os.pipe()

        def work() -> None:
            os.close(self._held)
            first()
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, 0)
            os.dup2(nothing, 1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a quick command need not wait for us
            with contextlib.closing(npm_roots):  # `run` may have been killed
                _serve(startup, ca, listener, listeners, lifeline, npm_roots)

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
            os.waitpid(self._pid, 0)


def _serve(
    startup: Startup,
    ca: bytes,
    listener: socket.socket,
    listeners: "Listeners | None",
    lifeline: int,
    npm_roots: NpmRoots,
) -> None:
    from dsh_egress.audit.metrics import Metrics
    from dsh_egress.audit.summary import Summary
    from dsh_egress.engine.authority import Authority
    from dsh_egress.engine.clients import Clients
    from dsh_egress.engine.proxy import Proxy
    from dsh_egress.engine.server import run_until_stopped

    clients = Clients(["0.0.0.0/0"] if listeners else [], None)  # only the command can reach a door
    proxy, summary = Proxy(startup, Authority.restore(ca), clients, Metrics()), Summary()
    proxy.addon.own_ports(
        frozenset(sock.getsockname()[1] for sock in (listeners.published if listeners else [listener]))
    )
    proxy.on_record.append(lambda _, record: summary.add(record))
    proxy.on_policy.append(lambda: npm_roots.follow(proxy.addon.policy))

    async def start() -> None:
        stop_with_parent(lifeline)
        await proxy.listen(listener)
        if listeners:
            from dsh_egress.sandbox.linux.serving import ListenerService

            await ListenerService(listeners, proxy).start()

    run_until_stopped(proxy, start, lambda: proxy.drain(_DRAIN_SECONDS))
    if text := summary.text():
        say(text)
