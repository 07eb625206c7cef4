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
        known = {name: snapshot.vault.by_placeholder[name] for name in held if name in snapshot.vault.by_placeholder}
        if state.request.method != "TRACE":  # which is answered with the request's own headers
            bound = snapshot.policy.secrets_bound_to(url.host, url.port)
            at_home = {name: one for name, one in known.items() if one.may_fill(url, on_loopback, one.name in bound)}
            fields = fill_in(fields, at_home)
        left = placeholders_in(fields, url.target.encode())
        state.unfilled = tuple(sorted({secret.name for name, secret in known.items() if name in left}))
        return fields
