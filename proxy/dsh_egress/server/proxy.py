"""Puts the parts of a proxy together, for any host, and keeps its policy, secrets and logins current."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from dsh_egress import diagnostics
from dsh_egress.addons import CHECKS
from dsh_egress.audit.metrics import Metrics
from dsh_egress.config.live import LiveConfig
from dsh_egress.config.sinks import senders
from dsh_egress.config.startup import Startup
from dsh_egress.guard.budget import Budget
from dsh_egress.guard.check import Check
from dsh_egress.guard.gate import Gate
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.ledger import Ledger
from dsh_egress.messages import UserError, explain
from dsh_egress.model import dsh, limits
from dsh_egress.net.authority import HTTP2_FIRST, Authority
from dsh_egress.net.kept_authority import KeptAuthority
from dsh_egress.net.lookup import NameResolver
from dsh_egress.net.resolver import Resolver
from dsh_egress.net.tls import client_context

_TICK_SECONDS = 0.4


class Proxy:
    def __init__(
        self,
        startup: Startup,
        authority: Authority | KeptAuthority,
        metrics: Metrics | None = None,
        checks: tuple[type[Check], ...] = CHECKS,
        resolver: NameResolver | None = None,
        clock: Callable[[], float] = time.time,
        ledger: Ledger | None = None,
    ) -> None:
        self.startup = startup
        self._current_authority = authority.current if isinstance(authority, KeptAuthority) else lambda: authority
        self.authority = self._current_authority()
        self._resolver = resolver = resolver or Resolver(
            startup.sources.network.dns, lambda: client_context(startup.roots)
        )
        self.config = LiveConfig(startup, resolver, clock)
        gate = Gate(self.config, resolver, has_one_client=startup.run_id is not None)
        budget = Budget(self.config, ledger or Ledger(), has_one_client=startup.run_id is not None)
        self.guard = Guard(self.config, gate, budget, startup, metrics or Metrics())
        self.guard.use([check(self.guard) for check in checks])
        self.on_policy: list[Callable[[], object]] = []
        self.on_tick: list[Callable[[], object]] = []
        self._reload = asyncio.Event()
        self._follow_policy()

    def warm_up(self) -> None:
        """Do now what the first request would otherwise wait for."""
        # Freeing one large block stops glibc from mapping, and faulting in, each chunk of a download afresh.
        bytes(16 * limits.MIB)
        client_context(self.startup.roots)
        self.authority.context_for(dsh.MODEL_API.host, HTTP2_FIRST)

    @property
    def is_ready(self) -> bool:
        return not self._has_expired() and self.guard.audit.writable()

    def reload_soon(self) -> None:
        """For SIGHUP."""
        self._reload.set()

    async def keep_current(self) -> None:
        """Runs until cancelled, or until the CA expires."""
        while True:
            self._publish_gauges()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reload.wait(), _TICK_SECONDS)
            force = self._reload.is_set()
            self._reload.clear()
            self.authority = self._current_authority()
            self.authority.require_valid()
            await self.refresh(force)

    async def refresh(self, force: bool = False) -> None:
        """With `force`, files are read without waiting to see that they have stopped changing."""
        before, had_expired = self.config.snapshot, self._has_expired()
        if force:
            with contextlib.suppress(OSError):  # the file that is open goes on being written
                self.guard.audit.reopen()
        await self.config.reload(force)
        self.guard.audit.writable()  # which writes the records that wait
        observers = list(self.on_tick)
        after = self.config.snapshot
        has_changed = after.policy is not before.policy or after.clients != before.clients
        if force or has_changed or self._has_expired() != had_expired:
            self.guard.revoke_what_is_refused()
            observers += [self._follow_policy, *self.on_policy]
        for observer in observers:
            try:
                observer()
            except (UserError, OSError) as error:
                diagnostics.warning(explain(error))

    def _has_expired(self) -> bool:
        snapshot = self.config.snapshot
        return snapshot.policy.has_expired(snapshot.machine.now)

    def _follow_policy(self) -> None:
        network = self.config.network
        if isinstance(self._resolver, Resolver):
            self._resolver.use(network.dns)
        self.guard.audit.deliver_to(senders(self.config.snapshot.policy, network))

    def _publish_gauges(self) -> None:
        policy, sources = self.config.snapshot.policy, self.startup.sources
        self.guard.metrics.set_gauges(
            revision=policy.base.file.document.revision or 0,
            confirmed=sources.confirmed_at,
            expires=policy.expiry[0].timestamp() if policy.expiry else 0,
            rejected=sources.has_rejected,
            ca_expires=self.authority.expires.timestamp(),
            backlog=self.guard.audit.backlog_bytes,
        )
