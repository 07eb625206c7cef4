"""Refuses a request by its host, port, method, path and act, before anything is looked up."""

from mitmproxy import http

from dsh_egress.guard import targets
from dsh_egress.guard.check import Check
from dsh_egress.guard.state import state_of
from dsh_egress.model.verdict import Reason, Refused


class Destinations(Check):
    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, data = state_of(flow), flow.request.data
        if state.tunnel and state.tunnel.refusal:
            raise Refused(state.tunnel.refusal)
        if not state.verdict_as_send:  # or else its body decides
            await self.guard.judge(state)
        if data.method.upper() == b"CONNECT":
            raise Refused.because(Reason.PROTOCOL_NOT_ALLOWED, "A tunnel cannot hold another tunnel.")
        host_header, url = state.headers.get(b"host"), state.url
        targets.check_agreement(flow.request, host_header, url, state.tunnel)
        data.authority = b""
        if host_header is None:
            data.headers.fields += ((b"Host", url.origin_text.partition("://")[2].encode()),)
