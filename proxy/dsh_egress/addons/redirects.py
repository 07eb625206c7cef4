"""Replaces a redirect to a place that would be refused.

Clients follow a loopback target without any proxy, so judging the next hop when it comes is not enough.
"""

from dataclasses import replace

from mitmproxy import http

from dsh_egress.guard import judge, targets, wording
from dsh_egress.guard.check import Check
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.model.act import READ, Act, Deed
from dsh_egress.model.addresses import known_addresses
from dsh_egress.model.host import Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import follow
from dsh_egress.model.verdict import Reason, Refused, Verdict
from dsh_egress.policy import acts

_REDIRECTS = frozenset({301, 302, 303, 307, 308})


class Redirects(Check):
    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        if not flow.response:
            return
        state, data = state_of(flow), flow.response.data
        if state.charged:
            self.guard.budget.note_cookies(state, data.headers.fields)
        if data.status_code not in _REDIRECTS:
            return
        for location in {value for name, value in data.headers.fields if name.lower() == b"location"}:
            verdict = await self._judge(state, data.status_code, targets.text(location))
            if not verdict.allowed and verdict.reason is not Reason.DNS_FAILED:  # that hop will fail by itself
                why = f"{state.url.host.text} redirects to a destination that is refused. {verdict.why}"
                raise Refused(replace(verdict, reason=Reason.REDIRECT_DENIED, why=why))
        state.redirect = None

    async def _judge(self, state: FlowState, status: int, location: str) -> Verdict:
        try:
            target = follow(state.url, location)
        except Malformed as error:
            return wording.unreadable(error)
        method = _method_after(status, state.request.method)
        stays_a_send = not state.request.act.is_read and method == state.request.method
        act = acts.from_head(method or "GET", target, state.headers) if stays_a_send else READ
        hop = Request(target.host, target.port, method, target.path, client=state.client, act=act)
        state.redirect = target.host.authority(target.port)
        snapshot, budget = self.guard.config.snapshot, self.guard.budget
        if target.host == state.url.host:
            verdict = judge.judge(snapshot, hop.at(state.request.addresses))
        else:
            if judge.judge(snapshot, hop).is_charged and not budget.charge_lookup(state, target.host):
                hop = replace(hop, act=Act(Deed.OVER_BUDGET))
            verdict = (await self.guard.gate.check(hop)).verdict
        if verdict.wish and not known_addresses(target.host) and await self.guard.approvals.can_ask():
            verdict = replace(verdict, allowed=True)  # the user is asked when that hop comes
        if verdict.allowed:
            budget.note_redirect(state, target)
        return verdict


def _method_after(status: int, method: str | None) -> str | None:
    """As browsers and curl follow it."""
    if status == 303 and method != "HEAD":
        return "GET"
    return "GET" if status in (301, 302) and method == "POST" else method
