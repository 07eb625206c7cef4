"""Looks into a body where that changes what the request is: a POST may be a read, and a model request a fetch."""

from dataclasses import replace

from mitmproxy import http

from dsh_egress.guard import model_requests
from dsh_egress.guard.body import decoded_body, off_loop, quick_pass, replace_body
from dsh_egress.guard.check import Check
from dsh_egress.guard.judge import judge
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.http.messages import without
from dsh_egress.model import limits
from dsh_egress.model.act import Act, Deed
from dsh_egress.policy import acts, read_shapes
from dsh_egress.policy.provider_fetch import asks_for_fetch, may_ask_for_fetch

# npm tells the registry each package's name again, and its hash. None needs them, and they would use up the budget.
_DIAGNOSTIC = frozenset({b"pacote-integrity", b"pacote-pkg-id"})


class Reads(Check):
    def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, snapshot = state_of(flow), self.guard.config.snapshot
        state.verdict_as_send = None
        if state.request.act.is_read:
            if not _DIAGNOSTIC.isdisjoint(state.headers):
                flow.request.data.headers.fields = without(flow.request.data.headers.fields, _DIAGNOSTIC)
            return
        act, as_send = state.request.act, judge(snapshot, state.request)
        has_shape = read_shapes.shape_for(flow.request.method, state.url, act) is not None
        # The user is not asked to allow what its body would show to be telemetry, or to hold a secret.
        is_small = 0 < (act.size or 0) <= limits.READ_BODY_BYTES
        if not as_send.allowed and (has_shape or state.may_be_export or (is_small and as_send.wish)):
            flow.request.stream, state.verdict_as_send = False, as_send
            return
        is_worth_recording_as_read = has_shape and (as_send.reason or is_small)
        if is_worth_recording_as_read or self._may_ask_for_fetch(state):
            flow.request.stream = False

    async def request(self, flow: http.HTTPFlow) -> None:
        state = state_of(flow)
        request, awaited, state.verdict_as_send = state.request, state.verdict_as_send, None
        if request.act.is_read:
            return
        if await self._asks_for_fetch(flow):
            state.request = replace(request, act=Act(Deed.PROVIDER_FETCH, size=len(await decoded_body(flow))))
        elif shape := read_shapes.shape_for(flow.request.method, state.url, request.act):
            body, kind = await decoded_body(flow), state.headers.get(b"content-type", b"")
            checked = await off_loop(len(body) * shape.cost, lambda: read_shapes.as_read(shape, body, kind))
            if checked is not None:
                state.request = replace(request, act=acts.read_of(state.url.host))
                if awaited:  # what is charged must be what is sent
                    replace_body(flow, checked)
        if awaited or state.request is not request:
            await self.guard.judge(state)

    async def _asks_for_fetch(self, flow: http.HTTPFlow) -> bool:
        if not (self._may_ask_for_fetch(state_of(flow)) and flow.request.data.content):
            return False
        body = await decoded_body(flow)
        if not model_requests.is_json(state_of(flow), body):
            return False
        has_hint = await quick_pass(len(body), lambda: may_ask_for_fetch(body))
        return has_hint and await off_loop(len(body), lambda: asks_for_fetch(body))

    def _may_ask_for_fetch(self, state: FlowState) -> bool:
        """Whatever its declared type, since some servers ignore that. No provider parses a body past our cap."""
        is_open = not self.guard.config.snapshot.policy.limits_sends
        if is_open or not state.to_model or model_requests.is_grpc_call(state):
            return False
        return (state.request.act.size or 0) <= limits.HELD_BODY_BYTES
