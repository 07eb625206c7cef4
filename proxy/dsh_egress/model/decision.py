"""What `decide` returns. It holds facts only: guard/wording.py turns them into sentences and commands."""

from dataclasses import dataclass
from enum import Enum, auto

from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Address
from dsh_egress.model.verdict import BUILT_IN, Reason


class Cause(Enum):
    """Finer than a reason code."""

    EXPIRED = auto()
    COLLECTOR = auto()
    EXPORT = auto()
    METADATA = auto()
    THIS_PROXY = auto()
    THIS_MACHINE = auto()
    FAKE_IP = auto()
    NOT_PUBLIC = auto()
    DENIED_HOST = auto()
    DENIED_REQUEST = auto()
    OTHER_REQUESTS_ONLY = auto()
    UNLISTED = auto()
    PORT = auto()
    NOT_HTTP = auto()
    SENDS = auto()
    FOREIGN_LOGIN = auto()


REASONS = {
    Cause.EXPIRED: Reason.DENIED_BY_RULE,
    Cause.COLLECTOR: Reason.TELEMETRY,
    Cause.EXPORT: Reason.TELEMETRY,
    Cause.METADATA: Reason.NON_PUBLIC_ADDRESS,
    Cause.THIS_PROXY: Reason.NON_PUBLIC_ADDRESS,
    Cause.THIS_MACHINE: Reason.NON_PUBLIC_ADDRESS,
    Cause.FAKE_IP: Reason.NON_PUBLIC_ADDRESS,
    Cause.NOT_PUBLIC: Reason.NON_PUBLIC_ADDRESS,
    Cause.DENIED_HOST: Reason.DENIED_BY_RULE,
    Cause.DENIED_REQUEST: Reason.DENIED_BY_RULE,
    Cause.OTHER_REQUESTS_ONLY: Reason.NOT_LISTED,
    Cause.UNLISTED: Reason.NOT_LISTED,
    Cause.PORT: Reason.PORT_NOT_ALLOWED,
    Cause.NOT_HTTP: Reason.PROTOCOL_NOT_ALLOWED,
    Cause.SENDS: Reason.NEEDS_CONSENT,
    Cause.FOREIGN_LOGIN: Reason.FOREIGN_CREDENTIAL,
}


@dataclass(frozen=True, slots=True)
class Deny:
    cause: Cause
    rule: str = BUILT_IN
    layer: str = BUILT_IN
    detail: str = ""
    """A deny rule's own reason, or the kind of a refused address."""
    address: Address | None = None
    owners_grant: Grant | None = None
    """What the owner of the base policy, who is not this user, could allow."""
    always_holds: bool = False
    """Under `mode: report` too."""

    @property
    def reason(self) -> Reason:
        return REASONS[self.cause]


@dataclass(frozen=True, slots=True)
class Ask:
    """A refusal that this user can lift."""

    refusal: Deny
    grant: Grant
    needs_flag: bool = False
    """A `--policy` refuses it, which `--allow` extends and the user's own policy does not."""


@dataclass(frozen=True, slots=True)
class Allow:
    rule: str = BUILT_IN
    layer: str = BUILT_IN
    opaque: bool = False
    """A CONNECT that is relayed without inspection."""
    reported: Deny | None = None
    """What would have refused it, but for `mode: report`."""
    is_charged: bool = False
    """It counts against the read budget."""


type Decision = Allow | Deny | Ask
