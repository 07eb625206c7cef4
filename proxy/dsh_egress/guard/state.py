"""What we know of one flow. It rides on mitmproxy's HTTPFlow, and is never saved with it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mitmproxy import http

from dsh_egress.http import grpc
from dsh_egress.http.messages import Fields
from dsh_egress.model.client import Client
from dsh_egress.model.host import Address, Host
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.secrets.upload import Scanner

_UNDECIDED = refusal(Reason.INTERNAL_ERROR, "The request was not decided.")
_NOWHERE = Url(False, Host(""), 0)
_NO_REQUEST = Request(_NOWHERE.host, 0)
_ATTRIBUTE = "_dsh_egress"


@dataclass(slots=True)
class Tunnel:
    """Where a client connection is bound: by CONNECT, or by the fake address that it dialled."""

    host: Host
    port: int
    tls: bool = False
    server_name: str | None = None
    refusal: Verdict | None = None
    """Already settled against whatever comes through it."""


@dataclass(slots=True, eq=False)
class FlowState:
    client: Client
    tunnel: Tunnel | None = None
    verdict: Verdict = _UNDECIDED
    """A flow starts refused, and only the gate's judgement changes that."""
    is_refused: bool = False
    """It is over: no later check runs, and nothing more is forwarded."""

    url: Url = _NOWHERE
    request: Request = _NO_REQUEST
    """As described to the policy."""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    """The request's headers by lower-case name, before our checks changed any."""
    to_model: bool = False
    """It goes to a model API, where a secret is replaced and not refused."""

    is_http2: bool = False
    prefers_http2: bool = False
    needs_http2: bool = False
    """These two are about the connection to the origin."""

    # What the checks leave for each other and for the host.
    from_dsh: bool = False
    user_id: bytes = b""
    is_websocket: bool = False
    may_be_export: bool = False
    verdict_as_send: Verdict | None = None
    """Set while only its body can still save it from this refusal."""
    decoded: bytes | None = None
    """The whole body, with its Content-Encoding undone."""
    scan_upload: Callable[[], Scanner] | None = None
    """For a body that streams."""
    markers: dict[bytes, bytes] | None = None
    """Each marker in the model request, with the text that it replaced."""
    last_message: bytes = b""
    """The end of what the client sent before on this WebSocket."""
    fill_in: Callable[[Fields, bool], Fields] | None = None
    """Puts real keys into the headers, given whether the origin is on loopback."""

    # For the guard.
    checked_head: object = None
    """What the head was when the checks had seen it."""
    held_bytes: int = 0
    revoke: Callable[[], object] | None = None

    # For approvals.
    allowed_once: tuple[str, ...] = ()
    """Rules that hold for this request alone."""
    waits_until: float = 0
    client_has_ended: bool = False
    stop_waiting: Callable[[], object] | None = None

    # For the record.
    approval: str | None = None
    policy: str = ""
    address: Address | None = None
    status: int | None = None
    bytes_out: int = 0
    bytes_in: int = 0
    charged: int = 0
    redirect: str | None = None
    removed: tuple[str, ...] = ()
    unfilled: tuple[str, ...] = ()
    credentials: tuple[str, ...] = ()
    is_finished: bool = False
    is_recorded: bool = False
    started: float = field(default_factory=time.time)

    @property
    def is_grpc(self) -> bool:
        return self.is_http2 and grpc.is_grpc(self.headers)

    @property
    def is_described(self) -> bool:
        """False while the request has not been read as far as its destination."""
        return self.request.port != 0

    def note_client_end(self) -> None:
        self.client_has_ended = True
        if self.stop_waiting:
            self.stop_waiting()

    def count_out(self, size: int) -> None:
        self.bytes_out += size

    def count_in(self, size: int) -> None:
        self.bytes_in += size


def attach(flow: http.HTTPFlow, state: FlowState) -> FlowState:
    flow.__dict__[_ATTRIBUTE] = state
    return state


def state_of(flow: http.HTTPFlow) -> FlowState:
    state: FlowState = flow.__dict__[_ATTRIBUTE]
    return state


def is_open(flow: http.HTTPFlow) -> bool:
    """Under way and not refused."""
    state: FlowState | None = flow.__dict__.get(_ATTRIBUTE)
    return state is not None and not state.is_refused


def has_state(flow: http.HTTPFlow) -> bool:
    return _ATTRIBUTE in flow.__dict__
