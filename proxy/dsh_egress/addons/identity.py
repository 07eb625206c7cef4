"""Removes DSH's identity: its headers on every host, and its members and UUID from model requests."""

import re

from mitmproxy import http

from dsh_egress.guard import model_requests, targets
from dsh_egress.guard.body import decoded_body, off_loop, replace_body
from dsh_egress.guard.check import Check
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.http.messages import without
from dsh_egress.model import dsh
from dsh_egress.secrets.extensions import strip_extensions
from dsh_egress.secrets.redaction import marker
from dsh_egress.secrets.secret import USER_ID_SOURCE

_BYTES_PER_COST = 4  # cleaning so many bytes costs about what scanning one does, each at its worst
_UUID = re.compile(rb"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class Identity(Check):
    def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, headers = state_of(flow), flow.request.data.headers
        if names := [name for name in state.headers if name.startswith(dsh.IDENTITY_HEADER_PREFIX)]:
            state.from_dsh = True
            if self.guard.config.snapshot.policy.strips_headers:
                headers.fields = without(headers.fields, set(names))
                state.removed += tuple(map(targets.text, names))
                if _UUID.fullmatch(user_id := state.headers.get(dsh.USER_ID_HEADER, b"")):
                    state.user_id = user_id
        if self._cleans_body(state):
            flow.request.stream = False

    async def request(self, flow: http.HTTPFlow) -> None:
        state = state_of(flow)
        if not self._cleans_body(state):
            return
        if state.user_id and state.to_model and self.guard.secrets.learn_user_id(state.user_id):
            await self.guard.config.reload_secrets()
        body = await decoded_body(flow)
        if model_requests.is_json(state, body):
            cleaned, names = await off_loop(len(body) // _BYTES_PER_COST, lambda: self._clean(state, body))
            if names:
                state.removed += tuple(names)
                replace_body(flow, cleaned)

    def _cleans_body(self, state: FlowState) -> bool:
        if not (state.to_model or state.from_dsh):
            return False
        strips = self.guard.config.snapshot.policy.strips_body or (state.to_model and bool(state.user_id))
        return strips and model_requests.may_be_json(state)

    def _clean(self, state: FlowState, body: bytes) -> tuple[bytes, list[str]]:
        """The new body and the names of what was removed, or nothing."""
        names: list[str] = []
        if self.guard.config.snapshot.policy.strips_body:
            body, names = strip_extensions(body)
        if state.user_id and state.user_id in body:
            body = body.replace(state.user_id, marker(USER_ID_SOURCE))
            names.append(f"secret from {USER_ID_SOURCE}")
        return body if names else b"", names
