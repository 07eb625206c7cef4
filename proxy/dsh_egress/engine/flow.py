"""One request or tunnel, from its first byte to its audit record."""

import time
from dataclasses import dataclass, field

from mitmproxy import http

from dsh_egress.model.host import Address, Host
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.policy.decide import Request

_UNDECIDED = refusal(Reason.INTERNAL_ERROR, "The request was not decided.")


@dataclass(slots=True)
class Tunnel:
    """Where a client connection is bound: by CONNECT, or by the stand-in address that it dialled."""

    host: Host
    port: int
    tls: bool = False
    server_name: str | None = None
    refusal: Verdict | None = None
    """Already settled against whatever comes through it."""


@dataclass(slots=True)
class Flow:
    client: str
    verdict: Verdict = _UNDECIDED
    policy: str = ""
    head: http.Request | None = None
    response: http.Response | None = None
    url: Url | None = None
    request: Request | None = None
    """As described to the policy."""
    headers: dict[bytes, str] = field(default_factory=dict)
    """The request's headers as they came, by lower-case name."""
    to_model: bool = False
    """It goes to a model API, where a secret is replaced and not refused."""
    from_dsh: bool = False
    websocket: bool = False
    address: Address | None = None
    status: int | None = None
    bytes_out: int = 0
    bytes_in: int = 0
    removed: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    markers: dict[bytes, bytes] = field(default_factory=dict)
    finished: bool = False
    started: float = field(default_factory=time.time)

    def described(self) -> tuple[Url, Request]:
        assert self.url and self.request
        return self.url, self.request

    def count_out(self, size: int) -> None:
        self.bytes_out += size

    def count_in(self, size: int) -> None:
        self.bytes_in += size
