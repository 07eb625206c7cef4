"""A decision or a failure, in the words that the client, the user and the audit log get."""

from dataclasses import dataclass
from enum import StrEnum

from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Address


class Reason(StrEnum):
    NON_PUBLIC_ADDRESS = "non_public_address"
    TELEMETRY = "telemetry"
    DENIED_BY_RULE = "denied_by_rule"
    NOT_LISTED = "not_listed"
    NEEDS_CONSENT = "needs_consent"
    FOREIGN_CREDENTIAL = "foreign_credential"
    PORT_NOT_ALLOWED = "port_not_allowed"
    HOST_MISMATCH = "host_mismatch"
    REDIRECT_DENIED = "redirect_denied"
    PROTOCOL_NOT_ALLOWED = "protocol_not_allowed"
    MALFORMED = "malformed"
    SECRET_DETECTED = "secret_detected"
    LIMIT_EXCEEDED = "limit_exceeded"
    BLOCKED_IN_BROWSER = "blocked_in_browser"

    DNS_FAILED = "dns_failed"
    CONNECT_FAILED = "connect_failed"
    UPSTREAM_TLS_FAILED = "upstream_tls_failed"
    INTERNAL_ERROR = "internal_error"


FAILURES = frozenset({Reason.DNS_FAILED, Reason.CONNECT_FAILED, Reason.UPSTREAM_TLS_FAILED, Reason.INTERNAL_ERROR})
"""Not policy: these are answered with 502 or 504."""
RULE_REASONS = frozenset(
    {Reason.DENIED_BY_RULE, Reason.NOT_LISTED, Reason.PORT_NOT_ALLOWED, Reason.NEEDS_CONSENT, Reason.FOREIGN_CREDENTIAL}
)
"""What `allow`, `deny` and `unlisted` can refuse for, and so all that `mode: report` passes."""
BUILT_IN = "built-in"


@dataclass(frozen=True, slots=True)
class Wish:
    action: str
    """In the user's terms, such as "push to git.example.com/acme/app"."""
    rule: str
    """The narrowest allow rule for it, in YAML."""
    grant: Grant


@dataclass(frozen=True, slots=True)
class Verdict:
    allowed: bool
    reason: Reason | None = None
    """On an allowed request: what `mode: report` would have refused it for."""
    why: str = ""
    rule: str = BUILT_IN
    layer: str = BUILT_IN
    remedy: str = ""
    """A command that would let the request through."""
    address: Address | None = None
    """The refused address. It goes to the audit log, never to the client."""
    opaque: bool = False
    """A CONNECT that is relayed without inspection."""
    timed_out: bool = False
    is_charged: bool = False
    """It counts against the read budget."""
    wish: Wish | None = None
    """Set if the user could allow it."""
    answer: str = ""
    """What came of asking them, for the model to read."""

    @property
    def word(self) -> str:
        return "allow" if self.allowed else "deny"


def refusal(reason: Reason, why: str) -> Verdict:
    return Verdict(False, reason, why)


class Refused(Exception):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict

    @classmethod
    def because(cls, reason: Reason, why: str, timed_out: bool = False) -> "Refused":
        return cls(Verdict(False, reason, why, timed_out=timed_out))
