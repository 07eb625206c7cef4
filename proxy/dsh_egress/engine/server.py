"""`serve`: a long-running proxy."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from ipaddress import ip_address

import uvloop

from dsh_egress.audit.metrics import Metrics
from dsh_egress.config.settings import CERTIFICATE_FILE, Settings, listen_address
from dsh_egress.engine.admin import serve_admin
from dsh_egress.engine.authority import Authority
from dsh_egress.engine.clients import Clients
from dsh_egress.engine.listening import bind, last_call, turn_away
from dsh_egress.engine.proxy import Proxy
from dsh_egress.engine.startup import load_startup
from dsh_egress.engine.workers import SIGNALS, supervise
from dsh_egress.messages import say
from dsh_egress.model.addresses import known_addresses


def serve(settings: Settings) -> int:
    startup = load_startup(settings)
    host, _ = listen_address(settings.listen, "--listen")
    clients = Clients.for_listeners(settings, list(known_addresses(host) or [ip_address("::")]))
    authority = Authority.kept_in(settings.state_dir, settings.ca_cert, settings.ca_key)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # from the moment the port accepts until they are handled
    admin = bind(settings.admin_listen, "--admin-listen") if settings.admin_listen else None
    listener = bind(settings.listen, "--listen")
    ports = frozenset(sock.getsockname()[1] for sock in (listener, admin) if sock)
    if startup.parent and startup.parent.url.host.is_localhost and startup.parent.url.port in ports:
        startup = replace(startup, parent=None)  # HTTPS_PROXY was set for our clients, machine-wide
    metrics = Metrics(settings.workers)

    def work(number: int) -> None:
        metrics.become_worker(number)
        proxy = Proxy(startup, authority, clients, metrics)
        proxy.addon.own_ports(ports)
        if settings.workers > 1:
            proxy.reread()  # the supervisor that it was forked from keeps only the policy current

        async def start() -> None:
            await proxy.listen(listener)
            if admin:
                await serve_admin(proxy, admin)

        async def finish() -> None:
            proxy.draining = True
            if settings.workers == 1:  # else the port is shared, and is the supervisor's to give up
                turn_away(listener)
            await last_call([listener])
            await proxy.drain(settings.drain_seconds)

        run_until_stopped(proxy, start, finish)

    say(
        f"listening on {host.authority(listener.getsockname()[1])} with policy {startup.sources.policy.digest}; "
        f"clients must trust {settings.state_dir / CERTIFICATE_FILE}"
    )
    if settings.workers == 1:
        work(0)
        return 0
    return supervise(settings.workers, work, startup.sources, authority, listener)


def run_until_stopped(
    proxy: Proxy, start: Callable[[], Awaitable[None]], finish: Callable[[], Awaitable[None]]
) -> None:
    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, proxy.reload_now)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        await start()
        keeper = asyncio.create_task(proxy.keep_current())
        keeper.add_done_callback(lambda _: stop.set())
        await stop.wait()
        await finish()
        if keeper.done():
            keeper.result()

    proxy.warm_up()
    gc.freeze()  # so that collections do not walk every imported module
    gc.enable()
    uvloop.run(main())
