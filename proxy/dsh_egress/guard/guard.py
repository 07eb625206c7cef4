"""The steps that every flow goes through, whichever host carries it.

A host calls them in this order, with other addons' hooks before each of ours:

    begin, check_head, check_body, connect, outgoing, the `responseheaders` hooks, finish

Nothing reaches an origin except through `connect`, which refuses a flow that the checks have not seen as it is now.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import msgspec
from mitmproxy import http

from dsh_egress.audit.metrics import Metrics
from dsh_egress.config.clients import NEEDS_LOGIN
from dsh_egress.config.live import LiveConfig
from dsh_egress.config.startup import Startup
from dsh_egress.guard import targets
from dsh_egress.guard.approvals import Approvals
from dsh_egress.guard.budget import Budget
from dsh_egress.guard.gate import Gate
from dsh_egress.guard.link import Link
from dsh_egress.guard.questions import Question
from dsh_egress.guard.records import record_of
from dsh_egress.guard.refusal import http_refusal, refuse, verdict_for
from dsh_egress.guard.state import FlowState, Tunnel, attach, state_of
from dsh_egress.http.messages import by_name, make_request, with_length, without
from dsh_egress.model import limits
from dsh_egress.model.act import READ, Act, Deed
from dsh_egress.model.addresses import is_loopback
from dsh_egress.model.client import NOBODY, Client
from dsh_egress.model.record import Record
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused, Verdict, refusal
from dsh_egress.policy import acts
from dsh_egress.secrets.issued import Issued

HOOKS = ("requestheaders", "request", "responseheaders", "websocket_message")
"""Those of mitmproxy's hooks that a check may have."""
BY_ANOTHER_ADDON = Verdict(False, Reason.DENIED_BY_RULE, "Another addon answered or ended this request.", "addon")

type BoundHook = Callable[[http.HTTPFlow], Awaitable[None] | None]


class Guard:
    def __init__(self, config: LiveConfig, gate: Gate, budget: Budget, startup: Startup, metrics: Metrics) -> None:
        self.config, self.gate, self.budget, self.metrics = config, gate, budget, metrics
        self.secrets, self.audit, self._origin = startup.secrets, startup.audit_log, startup.origin
        self.issued, self.approvals = Issued(), Approvals(config)
        self.on_record: list[Callable[[FlowState, Record], object]] = []
        self.checks: Sequence[object] = ()
        self._hooks: dict[str, list[BoundHook]] = {}
        self._under_way: set[FlowState] = set()
        self._held_bytes = 0

    def use(self, checks: Sequence[object]) -> None:
        self.checks = checks
        self._hooks = {name: [getattr(check, name) for check in checks if hasattr(check, name)] for name in HOOKS}

    @property
    def is_busy(self) -> bool:
        return any(state.request.method or state.status for state in self._under_way)

    def begin(self, flow: http.HTTPFlow, client: Client, tunnel: Tunnel | None = None) -> FlowState:
        state = attach(flow, FlowState(client, tunnel))
        self._under_way.add(state)
        return state

    def begin_tunnel(self, client: Client, tunnel: Tunnel) -> FlowState:
        """For the tunnel itself, as opposed to the requests inside it."""
        state = FlowState(client, tunnel, request=Request(tunnel.host, tunnel.port, client=client))
        state.url = Url(False, tunnel.host, tunnel.port)
        self._under_way.add(state)
        return state

    def describe(self, flow: http.HTTPFlow) -> None:
        """Read the request as it is now, for the checks."""
        state, request = state_of(flow), flow.request
        try:
            state.headers = by_name(request.data.headers.fields)
            url = state.url = targets.url_of(request, state.tunnel)
            snapshot, method = self.config.snapshot, targets.text(request.data.method)
            state.to_model = snapshot.policy.for_client(state.client).is_model_api(url.host, url.port, snapshot.machine)
            act = acts.from_head(method, url, state.headers, state.to_model)
            if act.deed is Deed.ENCODED_NAME and self.budget.was_redirected_to(state.client, url):
                act = READ
            state.request = Request(url.host, url.port, method, url.path, client=state.client, act=act)
            if snapshot.clients.has_revoked(state.client):
                raise Refused(NEEDS_LOGIN)
        except Exception as error:
            refuse(flow, verdict_for(error))

    async def judge(self, state: FlowState) -> None:
        """By what is known so far, asking the user if need be. Raises unless the flow may go on."""

        async def attempt() -> None:
            self.gate.judge(state)

        await self.approvals.until_answered(state, attempt)

    def seal(self, flow: http.HTTPFlow) -> None:
        """Note what the checks have seen."""
        state_of(flow).checked_head = _head_of(flow.request)

    def was_edited(self, flow: http.HTTPFlow) -> bool:
        return state_of(flow).checked_head != _head_of(flow.request)

    def yields_to_another_addon(self, flow: http.HTTPFlow) -> bool:
        """One that has answered or killed a flow has ended it. It cannot undo a refusal of ours."""
        state = state_of(flow)
        if state.is_refused and not (flow.response or flow.error):
            refuse(flow, state.verdict)
        elif not state.is_refused and (flow.response or flow.error):
            state.verdict, state.is_refused = BY_ANOTHER_ADDON, True
        return state.is_refused

    async def check_head(self, flow: http.HTTPFlow) -> None:
        self.yields_to_another_addon(flow)
        self.describe(flow)
        if self.approvals.about_changes and await self.approvals.wait_for_change(state_of(flow)):
            self.describe(flow)
        await self.run_hooks("requestheaders", flow)
        self.seal(flow)

    async def check_edits(self, flow: http.HTTPFlow) -> None:
        """Another addon, or the user, may have changed the head since it was checked."""
        if not self.yields_to_another_addon(flow) and self.was_edited(flow):
            await self.check_head(flow)

    async def check_body(self, flow: http.HTTPFlow) -> None:
        """For a request whose body is all here, in `flow.request.raw_content`."""
        await self.check_edits(flow)
        await self.run_hooks("request", flow)
        self.seal(flow)

    async def run_hooks(self, name: str, flow: http.HTTPFlow) -> None:
        for hook in self._hooks[name]:
            if (waiting := hook(flow)) is not None:
                await waiting

    async def connect(self, flow: http.HTTPFlow, last: Link | None = None, may_use_idle: bool = False) -> Link:
        state = state_of(flow)
        if state.is_refused:
            raise Refused(state.verdict)

        async def attempt() -> Link:
            nonlocal last
            if self.was_edited(flow):
                raise Refused.because(Reason.INTERNAL_ERROR, "The request changed after it was checked.")
            self.require_audit()
            if not state.verdict.allowed:
                self.gate.judge(state)
            if state.verdict.is_charged and not state.charged and not self.budget.charge(state, flow.request):
                state.request = replace(state.request, act=Act(Deed.OVER_BUDGET))
                self.gate.judge(state)
            given, last = last, None
            return await self.gate.connect(state, given, may_use_idle)  # its address may be what is refused

        try:
            return await self.approvals.until_answered(state, attempt)
        finally:
            if last:
                self.gate.pool.keep(state.client, last)

    def outgoing(self, flow: http.HTTPFlow) -> http.Request:
        """The head as the origin gets it. Real keys go into a copy, which no addon sees."""
        state, data = state_of(flow), flow.request.data
        fields = data.headers.fields
        if data.content is not None:
            fields = with_length(fields, len(data.content))
        if b"connection" in state.headers and not state.is_websocket:  # the client's may close, and ours be kept
            fields = without(fields, {b"connection"})
        if state.fill_in:
            fields = state.fill_in(fields, state.address is not None and is_loopback(state.address))
        return make_request(data.method, data.scheme, b"", data.path, data.http_version, fields, state.started)

    def require_audit(self) -> None:
        if not self.audit.writable():
            raise Refused.because(Reason.INTERNAL_ERROR, "The audit log cannot be written, so nothing may pass.")

    def hold(self, state: FlowState, size: int) -> None:
        """Count this many bytes as kept in memory for this flow. Raises if there is no room for them."""
        if state.verdict_as_send and size > limits.READ_BODY_BYTES:
            raise Refused(state.verdict_as_send)
        if size > limits.HELD_BODY_BYTES:
            why = f"The request must be read whole to be checked, and is over {limits.HELD_BODY_BYTES >> 20} MiB."
            raise Refused.because(Reason.LIMIT_EXCEEDED, why)
        room = limits.HELD_TOTAL_BYTES + (limits.HELD_RESERVE_BYTES if size <= limits.SMALL_BODY_BYTES else 0)
        if size > state.held_bytes and self._held_bytes - state.held_bytes + size > room:
            raise Refused.because(Reason.LIMIT_EXCEEDED, "Too many large requests are under way; try again soon.")
        self._held_bytes += size - state.held_bytes
        state.held_bytes = size

    def forget(self, state: FlowState) -> None:
        """End a flow with no record."""
        state.is_recorded, state.revoke = True, None
        self._under_way.discard(state)
        self._held_bytes -= state.held_bytes
        state.held_bytes = 0

    def finish(self, state: FlowState) -> None:
        """Write the flow's record, once."""
        if state.is_recorded:
            return
        self.forget(state)
        snapshot = self.config.snapshot
        state.policy = state.policy or snapshot.policy.digest
        record = record_of(state, snapshot.vault.tripwire, self._origin)
        self.audit.append(record)
        self.metrics.add(record)
        for observer in self.on_record:
            observer(state, record)

    def record_approval(self, word: str, question: Question, message: str) -> None:
        """`word` is ask or answer."""
        state = FlowState(NOBODY, verdict=Verdict(True, None, message, question.rule), approval=question.id)
        state.request, state.policy = question.request or state.request, self.config.snapshot.policy.digest
        record = record_of(state, self.config.snapshot.vault.tripwire, self._origin)
        self.audit.append(msgspec.structs.replace(record, verdict=word, aborted=False))

    def refuse_unread(self, client: Client, error: Exception) -> http.Response:
        """Record a request that could not be read or admitted, and give the answer to it."""
        response = http_refusal(verdict := verdict_for(error))
        self.finish(FlowState(client, verdict=verdict, status=response.status_code, is_finished=True))
        return response

    def revoke_what_is_refused(self) -> None:
        """After a reload: judge each flow under way again."""
        self.gate.close_unused()
        for state in [state for state in self._under_way if state.verdict.allowed and not state.is_refused]:
            was_opaque = state.verdict.opaque
            with contextlib.suppress(Refused):
                self.gate.judge(state)
            if self.config.snapshot.clients.has_revoked(state.client):
                state.verdict = NEEDS_LOGIN
            elif was_opaque and state.verdict.allowed and not state.verdict.opaque:
                state.verdict = refusal(Reason.PROTOCOL_NOT_ALLOWED, "The policy no longer allows this tunnel.")
            if not state.verdict.allowed:
                state.is_refused = True
                if state.revoke:
                    state.revoke()


def _head_of(request: http.Request) -> object:
    data = request.data
    return data.method, data.scheme, data.host, data.port, data.path, data.headers.fields
