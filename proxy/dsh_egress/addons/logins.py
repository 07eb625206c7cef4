"""Notes when a request carries a stranger's login to a host for which we hold the user's. The policy decides.

Data that is sent under a stranger's key goes to the stranger, although the host is one that the user trusts.
"""

from dataclasses import replace

from mitmproxy import http

from dsh_egress.guard.check import Check
from dsh_egress.guard.state import state_of
from dsh_egress.secrets.logins import has_foreign_login


class Logins(Check):
    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, config = state_of(flow), self.guard.config
        if state.request.act.is_read and not state.to_model:
            return
        if self.guard.secrets.dsh_has_saved_a_key():
            await config.reload_secrets()
        url, snapshot = state.url, config.snapshot
        bound = snapshot.policy.for_client(state.client).secrets_bound_to(url.host, url.port)
        held = [login for login in snapshot.vault.logins if login.belongs_to(url) or login.name in bound]
        own = [login for login in held if login.is_for(state.client)]
        if held and has_foreign_login(own, url, flow.request.data.headers.fields, state.to_model):
            state.request = replace(state.request, has_foreign_login=True)
