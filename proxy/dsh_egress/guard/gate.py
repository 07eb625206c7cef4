"""The gate: the one place that connects to an origin.

It takes a request, never a permission. It decides, resolves, decides again, and then reuses a connection or dials
the addresses that it has just judged. A reused connection's address is judged again each time.
"""

import contextlib

from dsh_egress.config.live import LiveConfig
from dsh_egress.config.snapshot import with_rules
from dsh_egress.guard import _dial, judge
from dsh_egress.guard.link import Link
from dsh_egress.guard.pool import Pool
from dsh_egress.guard.spares import Spares
from dsh_egress.guard.state import FlowState
from dsh_egress.model.client import Client
from dsh_egress.model.host import Address
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused, Verdict
from dsh_egress.net.lookup import NameResolver
from dsh_egress.net.parent import Parent


class Gate:
    def __init__(self, config: LiveConfig, resolver: NameResolver, has_one_client: bool) -> None:
        self._config, self._resolver = config, resolver
        self.spares, self.pool = Spares(self._dial_spare, self._is_live), Pool(self._is_live, has_one_client)

    def close_unused(self) -> None:
        self.spares.clear()
        self.pool.clear()

    async def check(self, request: Request, allowed_once: tuple[str, ...] = ()) -> judge.Checked:
        """The first three steps, with no connection."""
        return await judge.check(
            lambda: with_rules(self._config.current(), allowed_once), self._resolver, self._parent(), request
        )

    def judge(self, state: FlowState) -> None:
        """By what is known so far. Raises unless the flow may go on."""
        self._settle(state, judge.judge(with_rules(self._config.snapshot, state.allowed_once), state.request))

    async def connect(self, state: FlowState, last: Link | None = None, may_use_idle: bool = False) -> Link:
        """`last` is what this client used before. Unless it is returned, it goes to the pool.

        A request that could not be sent again must not be given an idle connection, which may have gone stale.
        """
        if last and (state.is_refused or state.prefers_http2 or not (last.leads_to(state.url) and self._is_live(last))):
            self.pool.keep(state.client, last)
            last = None
        if state.is_refused:
            raise Refused(state.verdict)
        link = last or self._at_hand(state, may_use_idle) or await self._after_lookup(state, may_use_idle)
        if not link.is_fresh:
            state.request = state.request.at((link.address,) if link.address else ())
            try:
                self.judge(state)
            except Refused:
                link.release()
                raise
        state.address = link.address
        return link

    def _at_hand(self, state: FlowState, may_use_idle: bool) -> Link | None:
        if state.prefers_http2 and (link := self.pool.stream_on_shared(state.client, state.url.origin, None)):
            return link
        return self.spares.take(state.url.origin) if may_use_idle and state.to_model and not state.needs_http2 else None

    async def _after_lookup(self, state: FlowState, may_use_idle: bool) -> Link:
        pool, client, origin = self.pool, state.client, state.url.origin
        if state.prefers_http2 and (under_way := pool.dial_under_way(client, origin)):
            await under_way.wait()
            if link := self._at_hand(state, may_use_idle):
                return link
        offers_http2 = state.needs_http2 or (state.prefers_http2 and not pool.lacks_http2(client, origin))
        with pool.dialling(client, origin) if offers_http2 else contextlib.nullcontext():
            addresses = await self._judged_addresses(state)
            link = pool.stream_on_shared(client, origin, addresses) if state.is_http2 else None
            if not link and may_use_idle and not offers_http2:
                link = pool.take(client, origin, addresses)
            if link:
                return link
            link = await self._dial(state, addresses, offers_http2)
            if offers_http2:
                pool.share(client, link)
        return link.with_stream(link.session) if link.session else link

    async def _judged_addresses(self, state: FlowState) -> tuple[Address, ...]:
        checked = await self.check(state.request, state.allowed_once)
        state.request = state.request.at(checked.addresses)
        self._settle(state, checked.verdict)
        return checked.addresses

    async def _dial(self, state: FlowState, addresses: tuple[Address, ...], offers_http2: bool = False) -> Link:
        url, parent, roots = state.url.origin, self._parent(), self._config.network.roots
        if parent and not parent.carries(url.host, url.port, addresses):
            parent = None
        own = [service.roots for service in self._config.snapshot.vault.services_with_roots if service.is_at(url)]
        route = _dial.Route(url, addresses, b"".join(own) or roots, parent, roots, offers_http2)
        wire, address = await _dial.dial(route, self._resolver)
        is_http2 = wire.tls.selected_alpn_protocol() == "h2" if wire.tls else offers_http2
        return Link(url, wire, address, self._resolver.own_addresses(), is_http2)

    async def _dial_spare(self, origin: Url, client: Client) -> Link:
        state = FlowState(client, url=origin, request=Request(origin.host, origin.port, client=client))
        return await self._dial(state, await self._judged_addresses(state))

    def _parent(self) -> Parent | None:
        """HTTPS_PROXY may have been set for our clients, machine-wide."""
        parent = self._config.network.parent
        is_us = parent and parent.url.host.is_localhost and parent.url.port in self._config.snapshot.machine.own_ports
        if is_us and self._config.network.is_parent_required:
            raise Refused.because(Reason.CONNECT_FAILED, "The policy's parent proxy has one of this proxy's own ports.")
        return None if is_us else parent

    def _settle(self, state: FlowState, verdict: Verdict) -> None:
        state.verdict, state.policy = verdict, self._config.snapshot.policy.digest
        if not verdict.allowed:
            raise Refused(verdict)

    def _is_live(self, link: Link) -> bool:
        return link.is_reusable and link.network is self._resolver.own_addresses()
