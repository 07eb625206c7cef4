"""A refusal as the client sees it."""

import json
import struct

from mitmproxy import http

from dsh_egress.engine.http1 import response
from dsh_egress.model.verdict import BUILT_IN, FAILURES, RULE_REASONS, Reason, Refused, Verdict

_NOT_A_WAY_ROUND = "This is policy, not a network fault: do not work around it."


def message_of(verdict: Verdict) -> str:
    if verdict.reason in FAILURES:
        return f"[egress: failed] {verdict.why}"
    if verdict.reason in (Reason.MALFORMED, Reason.LIMIT_EXCEEDED):
        return f"[egress: denied] {verdict.why}"
    if verdict.remedy:
        advice = f"Ask the user, who can run: {verdict.remedy}"
    elif verdict.rule != BUILT_IN and verdict.reason in (*RULE_REASONS, Reason.TELEMETRY, Reason.REDIRECT_DENIED):
        advice = f"Tell the user that it was decided by {verdict.rule}."
    else:
        advice = "Tell the user."
    return f"[egress: denied] {verdict.why} {_NOT_A_WAY_ROUND} {advice}"


def http_refusal(refused: Refused) -> http.Response:
    """451, since DSH shows 401 and 403 as a bad API key, and retries any 5xx."""
    verdict = refused.verdict
    failed = verdict.reason in FAILURES
    error = {
        "type": "egress_failed" if failed else "egress_denied",
        "reason": verdict.reason,
        "rule": verdict.rule,
        "message": message_of(verdict),
    }
    status = (504 if refused.timed_out else 502) if failed else 451
    headers = {"Content-Type": "application/json", "Connection": "close"}
    if verdict.rule == LOGIN_RULE:
        status, headers["Proxy-Authenticate"] = 407, 'Basic realm="dsh-egress"'
    return response(status, json.dumps({"error": error}).encode() + b"\n", headers)


LOGIN_RULE = "--clients-file"


def ssh_refusal(verdict: Verdict) -> bytes:
    """A version line and SSH_MSG_DISCONNECT (RFC 4253, sections 6 and 11.1), whose text ssh prints."""
    text = message_of(verdict).replace(_NOT_A_WAY_ROUND, "For git, an https:// remote needs no rule.").encode()
    payload = struct.pack(">BII", 1, 1, len(text)) + text + bytes(4)
    padding = 4 + -(len(payload) + 9) % 8
    return (
        b"SSH-2.0-dsh-egress\r\n" + struct.pack(">IB", len(payload) + padding + 1, padding) + payload + bytes(padding)
    )
