"""Arranges for placeholders to be filled in. That happens after the gate, in a copy that no addon sees."""

from functools import partial

from mitmproxy import http

from dsh_egress.guard.check import Check
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.secrets.placeholders import Fields, fill_in, placeholders_in


class Credentials(Check):
    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, data = state_of(flow), flow.request.data
        state.fill_in = None
        if not (self.guard.config.snapshot.vault.by_placeholder or self.guard.secrets.inventory):
            return
        if held := placeholders_in(data.headers.fields, data.path):
            if self.guard.secrets.dsh_has_saved_a_key():
                await self.guard.config.reload_secrets()
            state.fill_in = partial(self._fill_in, state, held)

    def _fill_in(self, state: FlowState, held: set[bytes], fields: Fields, on_loopback: bool) -> Fields:
        snapshot, url = self.guard.config.snapshot, state.url
        known, at_home = snapshot.vault.behind(held, state.client), {}
        if state.request.method != "TRACE":  # which is answered with the request's own headers
            bound = snapshot.policy.for_client(state.client).secrets_bound_to(url.host, url.port)
            own = {name: one for name, one in known.items() if one.is_for(state.client)}
            at_home = {name: one for name, one in own.items() if one.may_fill(url, on_loopback, one.name in bound)}
        filled = fill_in(fields, at_home)
        changed = placeholders_in(
            tuple(before for before, after in zip(fields, filled, strict=True) if before != after)
        )
        left = placeholders_in(filled, url.target.encode())
        state.credentials = tuple(sorted({secret.name for name, secret in at_home.items() if name in changed}))
        state.unfilled = tuple(sorted({secret.name for name, secret in known.items() if name in left}))
        return filled
