"""Refuses an OTLP export wherever it is sent. DSH's own collectors are refused by name, in the decision."""

from dataclasses import replace

from mitmproxy import http

from dsh_egress.guard.body import decoded_body, off_loop
from dsh_egress.guard.check import Check
from dsh_egress.guard.judge import judge
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.policy import otlp


class Telemetry(Check):
    def requestheaders(self, flow: http.HTTPFlow) -> None:
        state = state_of(flow)
        if state.request.method != "POST":
            return
        if otlp.shows_in_head(state.headers.get(b"user-agent", b""), state.url.path):
            self._judge_as_export(state)
        elif self._may_be_export(state):
            flow.request.stream, state.may_be_export = False, True

    async def request(self, flow: http.HTTPFlow) -> None:
        state = state_of(flow)
        if state.request.method == "POST" and self._may_be_export(state):
            body, kind = await decoded_body(flow), state.headers.get(b"content-type", b"")
            if await off_loop(len(body), lambda: otlp.is_otlp_body(kind, body)):
                self._judge_as_export(state)

    def _may_be_export(self, state: FlowState) -> bool:
        policy = self.guard.config.snapshot.policy
        is_blocked_there = policy.blocks_telemetry and state.url.host not in policy.collectors
        return is_blocked_there and otlp.has_otlp_path(state.url.path)

    def _judge_as_export(self, state: FlowState) -> None:
        state.request = replace(state.request, otlp=True)
        verdict = judge(self.guard.config.snapshot, state.request)
        if verdict.reason is Reason.TELEMETRY:
            raise Refused(verdict)
