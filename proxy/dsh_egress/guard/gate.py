"""The gate: the one place that connects to an origin.

It takes a request, never a permission. It decides, resolves, decides again, and then reuses a connection or dials
the addresses that it has just judged. A reused connection's address is judged again each time.
"""

import time

from dsh_egress.config.live import LiveConfig
from dsh_egress.config.snapshot import with_rules
from dsh_egress.guard import _dial, judge
from dsh_egress.guard.link import Link
from dsh_egress.guard.spares import Spares
from dsh_egress.guard.state import FlowState
from dsh_egress.model.client import NOBODY
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Refused, Verdict
from dsh_egress.net.lookup import NameResolver
from dsh_egress.net.parent import Parent


class Gate:
    def __init__(self, config: LiveConfig, resolver: NameResolver) -> None:
        self._config, self._resolver = config, resolver
        self.spares = Spares(self._dial_spare, self._is_live)

    async def check(self, request: Request, allowed_once: tuple[str, ...] = ()) -> judge.Checked:
        """The first three steps, with no connection."""
        return await judge.check(
            lambda: with_rules(self._config.current(), allowed_once), self._resolver, self._parent(), request
        )

    def judge(self, state: FlowState) -> None:
        """By what is known so far. Raises unless the flow may go on."""
        self._settle(state, judge.judge(with_rules(self._config.snapshot, state.allowed_once), state.request))

    async def connect(self, state: FlowState, last: Link | None = None, may_use_spare: bool = False) -> Link:
        """`last` is what this client used before. It is closed unless it is returned."""
        if state.is_refused:
            raise Refused(state.verdict)
        link = last
        if link and not (link.leads_to(state.url) and self._is_live(link)):
            link.wire.close()
            link = None
        if not link and may_use_spare:
            link = self.spares.take(state.url.origin)
        if link:
            state.request = state.request.at((link.address,) if link.address else ())
            try:
                self.judge(state)
            except Refused:
                link.wire.close()
                raise
        else:
            link = await self._dial(state)
        state.address = link.address
        return link

    async def _dial(self, state: FlowState) -> Link:
        checked = await self.check(state.request, state.allowed_once)
        state.request = state.request.at(checked.addresses)
        self._settle(state, checked.verdict)
        url, parent, roots = state.url.origin, self._parent(), self._config.network.roots
        if parent and not parent.carries(url.host, url.port, checked.addresses):
            parent = None
        own = [service.roots for service in self._config.snapshot.vault.services_with_roots if service.is_at(url)]
        route = _dial.Route(url, checked.addresses, b"".join(own) or roots, parent, roots)
        wire, address = await _dial.dial(route, self._resolver)
        return Link(url, wire, address, self._resolver.own_addresses(), time.monotonic())

    async def _dial_spare(self, origin: Url) -> Link:
        return await self._dial(FlowState(NOBODY, url=origin, request=Request(origin.host, origin.port)))

    def _parent(self) -> Parent | None:
        """HTTPS_PROXY may have been set for our clients, machine-wide."""
        parent = self._config.network.parent
        is_us = parent and parent.url.host.is_localhost and parent.url.port in self._config.snapshot.machine.own_ports
        return None if is_us else parent

    def _settle(self, state: FlowState, verdict: Verdict) -> None:
        state.verdict, state.policy = verdict, self._config.snapshot.policy.digest
        if not verdict.allowed:
            raise Refused(verdict)

    def _is_live(self, link: Link) -> bool:
        return link.http.is_reusable and link.network is self._resolver.own_addresses()
