"""Refuses a request that holds a secret, unless that goes to its own service. In a model request it is replaced."""

import contextlib
from functools import partial
from itertools import islice

from mitmproxy import http

from dsh_egress.guard import model_requests, targets, wording
from dsh_egress.guard.body import decoded_body, off_loop, replace_body
from dsh_egress.guard.check import Check
from dsh_egress.guard.grpc_upload import GrpcScanner
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.http.messages import by_name, is_event_stream, without
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import follow
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.secrets.head_search import secret_in_head
from dsh_egress.secrets.redaction import redact
from dsh_egress.secrets.restoration import Restorer
from dsh_egress.secrets.secret import USER_ID_SOURCE, Secret
from dsh_egress.secrets.upload import Scanner, UploadScanner
from dsh_egress.turns import SLICE, Turn

_REDACTION_COST = 16  # of a byte, beside scanning one, where the body is all secrets
_SLICE = 256 * limits.KIB
_MESSAGE_CONTEXT = 2048  # of earlier WebSocket messages, so that a secret cannot be split between two


class Tripwire(Check):
    def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, data = state_of(flow), flow.request.data
        if not (tripwire := self.guard.config.snapshot.vault.tripwire):
            return
        exempt = partial(self._may_go_anywhere, state)
        if found := secret_in_head(tripwire, state.url, data.method, data.headers.fields, exempt):
            raise self._refusal(state, *found)
        state.scan_upload = partial(self._scanner, state)
        if state.to_model and model_requests.may_be_json(state):
            flow.request.stream = False

    async def request(self, flow: http.HTTPFlow) -> None:
        state = state_of(flow)
        if not (self.guard.config.snapshot.vault.tripwire and flow.request.data.content):
            return
        if state.to_model and model_requests.may_be_json(state):
            body = await decoded_body(flow)
            if model_requests.is_json(state, body):
                await self._redact(flow, body)
                return
        scanner, sent = self._scanner(state), flow.request.data.content
        for at in range(0, len(sent), _SLICE):
            await scanner.scan(sent[at : at + _SLICE])

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        if not flow.response:
            return
        state, headers = state_of(flow), flow.response.data.headers
        for name, value in headers.fields:
            if name.lower() in (b"location", b"set-cookie"):
                self._note_issued(state, name.lower(), value)
        if state.markers and b"content-encoding" not in (named := by_name(headers.fields)):
            flow.response.stream = Restorer(state.markers, is_event_stream(flow.response)).feed
            if b"content-length" in named:
                headers.fields = without(headers.fields, {b"content-length"})
                is_old = b"HTTP/1.0" in (flow.request.data.http_version, flow.response.data.http_version)
                headers.fields += () if is_old else ((b"Transfer-Encoding", b"chunked"),)

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        if not (flow.websocket and flow.websocket.messages[-1].from_client):
            return
        state, tripwire = state_of(flow), self.guard.config.snapshot.vault.tripwire
        text = state.last_message + flow.websocket.messages[-1].content
        if secret := await off_loop(len(text), lambda: tripwire.secret_in(text, partial(self._may_go_anywhere, state))):
            raise self._refusal(state, secret, "WebSocket message")
        state.last_message = text[-_MESSAGE_CONTEXT:]

    async def _redact(self, flow: http.HTTPFlow, body: bytes) -> None:
        """Known values only: a token known by its shape alone is likely to be a test's fixture."""
        state, tripwire = state_of(flow), self.guard.config.snapshot.vault.tripwire
        exempt, sent = partial(self._may_go_anywhere, state), flow.request.data.content or b""

        def redacted() -> tuple[bytes, dict[bytes, bytes], list[str]] | None:
            hits = list(islice(tripwire.find(body, exempt), limits.REDACTIONS + 1))
            if len(hits) > limits.REDACTIONS:
                raise Refused.because(
                    Reason.LIMIT_EXCEEDED, f"The request holds secrets in over {limits.REDACTIONS:,} places."
                )
            cleaned, markers = redact(body, [(x.start, x.end, x.secret.source) for x in hits]) if hits else (sent, {})
            if cleaned is not body:  # what is left outside strings, or stands in a coding's own framing
                for hit in tripwire.find(cleaned, exempt):
                    raise self._refusal(state, hit.secret, "body")
            return (cleaned, markers, sorted({f"secret from {hit.secret.source}" for hit in hits})) if hits else None

        has_any = await self._holds_any(state, body) or (sent is not body and await self._holds_any(state, sent))
        if has_any and (found := await off_loop(max(len(body), len(sent)) * _REDACTION_COST, redacted)):
            cleaned, state.markers, names = found
            state.removed += tuple(names)
            replace_body(flow, cleaned)
            flow.request.headers["Accept-Encoding"] = "identity"  # so that markers in the answer can be restored

    async def _holds_any(self, state: FlowState, data: bytes) -> bool:
        tripwire, turn = self.guard.config.snapshot.vault.tripwire, Turn()
        for at in range(0, len(data), SLICE):
            await turn.before(len(data))
            if any(tripwire.find(data[at : at + SLICE + tripwire.reach], partial(self._may_go_anywhere, state))):
                return True
        return False

    def _scanner(self, state: FlowState) -> Scanner:
        tripwire, exempt = self.guard.config.snapshot.vault.tripwire, partial(self._may_go_anywhere, state)

        def scanner_for(coding: str) -> UploadScanner:
            return UploadScanner(tripwire, coding, exempt, lambda secret: self._refusal(state, secret, "body"))

        if state.is_grpc and b"content-encoding" not in state.headers:
            return GrpcScanner(scanner_for, targets.text(state.headers.get(b"grpc-encoding", b"")))
        return scanner_for(targets.text(state.headers.get(b"content-encoding", b"")))

    def _note_issued(self, state: FlowState, name: bytes, value: bytes) -> None:
        for secret in self.guard.config.snapshot.vault.tripwire.tokens_in(value):
            with contextlib.suppress(Malformed):
                target = follow(state.url, targets.text(value)) if name == b"location" else state.url
                self.guard.issued.add(secret.value, target.host)

    def _may_go_anywhere(self, state: FlowState, secret: Secret) -> bool:
        """Whether it may stand in any part of this request."""
        policy, url = self.guard.config.snapshot.policy.for_client(state.client), state.url
        if secret.source == USER_ID_SOURCE:  # where the policy lets identity or telemetry through
            return not (policy.strips_headers and policy.blocks_telemetry) or url.host in policy.collectors
        if secret.by_shape and self.guard.issued.was_for(secret.value, url.host):
            return True
        return secret.may_be_in_body(url) or secret.name in policy.secrets_bound_to(url.host, url.port)

    def _refusal(self, state: FlowState, secret: Secret, place: str) -> Refused:
        url = None if place == "host name" else state.url
        return Refused(wording.secret_found(secret, place, self.guard.config.snapshot, url))
