"""A refusal as the client sees it, and how any exception becomes one."""

import errno
import json
import struct

from mitmproxy import http

from dsh_egress import diagnostics
from dsh_egress.config.clients import LOGIN_RULE
from dsh_egress.guard.state import FlowState, state_of
from dsh_egress.guard.wording import unreadable
from dsh_egress.http import grpc
from dsh_egress.http.messages import Fields
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.messages import plain_ascii
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import BUILT_IN, FAILURES, RULE_REASONS, Reason, Refused, Verdict, refusal

_LONGEST_PHRASE = 900
_NOT_A_WAY_ROUND = "This is policy, not a network fault: do not work around it."


def refuse(flow: http.HTTPFlow, verdict: Verdict) -> None:
    """End a flow as any mitmproxy addon would: by answering it, or by dropping its WebSocket message."""
    state = state_of(flow)
    state.verdict, state.is_refused = verdict, True
    if flow.websocket and flow.websocket.messages:
        flow.websocket.messages[-1].drop()
    elif state.status is None:
        flow.response = _as_its_client_shows(verdict, state)


def _as_its_client_shows(verdict: Verdict, state: FlowState) -> http.Response:
    if state.is_grpc:
        return http.Response.make(200, b"", [(b"content-type", b"application/grpc"), *grpc_status(verdict)])
    response, agent = http_refusal(verdict), state.headers.get(b"user-agent", b"")
    is_go = state.is_http2 and agent.startswith(b"Go-http-client/")
    if is_go or agent.startswith(b"git/"):  # these show no other kind of body
        response.headers["Content-Type"] = "text/plain; charset=utf-8"
        response.text = f"{_with_reason(verdict)}\n"
    elif agent.startswith((b"npm/", b"yarn/")):  # these print `error` as it is
        response.text = json.dumps({"error": _with_reason(verdict)})
    return response


def _with_reason(verdict: Verdict) -> str:
    return f"{message_of(verdict)} ({verdict.reason})"


def grpc_status(verdict: Verdict) -> Fields:
    code = grpc.RESOURCE_EXHAUSTED if verdict.reason is Reason.LIMIT_EXCEEDED else grpc.PERMISSION_DENIED
    code = grpc.UNAVAILABLE if verdict.reason in FAILURES else code
    return grpc.status_fields(code, _with_reason(verdict))


def verdict_for(error: Exception) -> Verdict:
    if isinstance(error, Refused):
        return error.verdict
    if isinstance(error, Malformed):
        return unreadable(error)
    if isinstance(error, HeadTooLarge):
        return refusal(
            Reason.LIMIT_EXCEEDED,
            f"The headers are over {limits.HEAD_BYTES >> 10} KiB, or {limits.HEAD_FIELDS:,} in number.",
        )
    if isinstance(error, TimeoutError):
        return refusal(Reason.LIMIT_EXCEEDED, "The client took too long to send its request.")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return refusal(Reason.LIMIT_EXCEEDED, "The proxy has no file descriptors left; try again soon.")
    diagnostics.fault(error, "the request was refused")
    return refusal(Reason.INTERNAL_ERROR, "The proxy failed while checking this request.")


def message_of(verdict: Verdict) -> str:
    if verdict.reason in FAILURES:
        return f"[egress: failed] {verdict.why}"
    if verdict.reason in (Reason.MALFORMED, Reason.LIMIT_EXCEEDED):
        return f"[egress: denied] {verdict.why}"
    if verdict.answer:
        advice = verdict.answer
    elif verdict.remedy:
        advice = f"Ask the user, who can run: {verdict.remedy}"
    elif verdict.rule != BUILT_IN and verdict.reason in (*RULE_REASONS, Reason.TELEMETRY, Reason.REDIRECT_DENIED):
        advice = f"Tell the user that it was decided by {verdict.rule}."
    else:
        advice = "Tell the user."
    return f"[egress: denied] {verdict.why} {_NOT_A_WAY_ROUND} {advice}"


def http_refusal(verdict: Verdict) -> http.Response:
    """451, since DSH shows 401 and 403 as a bad API key, and retries any 5xx."""
    failed = verdict.reason in FAILURES
    error = {
        "type": "egress_failed" if failed else "egress_denied",
        "reason": verdict.reason,
        "rule": verdict.rule,
        "message": message_of(verdict),
    }
    status, headers = 451, {"Content-Type": "application/json", "Connection": "close"}
    if failed:
        status = 504 if verdict.timed_out else 502
    elif verdict.rule == LOGIN_RULE:
        status, headers["Proxy-Authenticate"] = 407, 'Basic realm="dsh-egress"'
    response = http.Response.make(status, json.dumps({"error": error}).encode() + b"\n", headers)
    if len(phrase := plain_ascii(message_of(verdict))) <= _LONGEST_PHRASE:  # many tools print only the status line
        response.reason = phrase
    return response


def ssh_refusal(verdict: Verdict) -> bytes:
    """A version line and SSH_MSG_DISCONNECT (RFC 4253, sections 6 and 11.1), whose text ssh prints."""
    text = message_of(verdict).replace(_NOT_A_WAY_ROUND, "For git, an https:// remote needs no rule.").encode()
    payload = struct.pack(">BII", 1, 1, len(text)) + text + bytes(4)
    padding = 4 + -(len(payload) + 9) % 8
    packet = struct.pack(">IB", len(payload) + padding + 1, padding) + payload + bytes(padding)
    return b"SSH-2.0-dsh-egress\r\n" + packet
