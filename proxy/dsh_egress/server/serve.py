"""`serve`: a long-running proxy."""

import os
import signal

from dsh_egress import diagnostics
from dsh_egress.audit.metrics import Metrics
from dsh_egress.config.settings import Settings, listen_address
from dsh_egress.config.startup import load_startup
from dsh_egress.guard.ledger import Ledger
from dsh_egress.messages import UserError
from dsh_egress.model.addresses import is_loopback, known_addresses
from dsh_egress.net.kept_authority import KeptAuthority
from dsh_egress.net.roots import CERTIFICATE_FILE
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.admin import serve_admin
from dsh_egress.server.host import Server
from dsh_egress.server.listening import bind, last_call, turn_away
from dsh_egress.server.proxy import Proxy
from dsh_egress.server.workers import SIGNALS, supervise


def serve(settings: Settings) -> int:
    diagnostics.configure(settings.log_level, as_json=not os.isatty(2))
    startup = load_startup(settings, tell=diagnostics.warning)
    host, _ = listen_address(settings.listen, "--listen")
    addresses = known_addresses(host)
    if not (addresses and all(map(is_loopback, addresses))) and not (settings.allow_client or settings.clients_file):
        raise UserError(
            "listening beyond loopback would make this an open proxy. "
            "Say who may use it, with --allow-client CIDR or --clients-file F."
        )
    addons = OtherAddons(startup.addon_files)
    authority = KeptAuthority(settings.state_dir, settings.ca_cert, settings.ca_key)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # from the moment the port accepts until they are handled
    admin = bind(settings.admin_listen, "--admin-listen") if settings.admin_listen else None
    listener = bind(settings.listen, "--listen")
    ports = frozenset(sock.getsockname()[1] for sock in (listener, admin) if sock)
    metrics, ledger = Metrics(settings.workers), Ledger(settings.state_dir if settings.workers > 1 else None)

    def work(number: int) -> None:
        metrics.become_worker(number)
        startup.audit_log.reopen()
        server = Server(Proxy(startup, authority, metrics, ledger=ledger), addons)
        server.proxy.config.set_own_ports(ports)

        async def start() -> None:
            if settings.workers > 1:  # the supervisor that it was forked from keeps only the policy current
                await server.proxy.refresh(force=True)
            await server.listen(listener)
            if admin:
                await serve_admin(server, admin)

        async def finish() -> None:
            server.occupancy.is_draining = True
            if settings.workers == 1:  # else the port is shared, and is the supervisor's to give up
                turn_away(listener)
            await last_call([listener])
            await server.drain(settings.drain_seconds)

        server.run_until_stopped(start, finish)

    diagnostics.info(
        f"listening on {host.authority(listener.getsockname()[1])} with policy {startup.sources.policy.digest}; "
        f"clients must trust {settings.state_dir / CERTIFICATE_FILE}"
    )
    if settings.workers == 1:
        work(0)
        return 0
    return supervise(settings.workers, work, startup.sources, authority, listener)
