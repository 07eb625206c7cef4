"""One audit record. It never holds a body, a header's value, a query or a secret."""

from dataclasses import dataclass

import msgspec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RecordOrigin:
    """What all the records of one proxy share. Under `serve`, only the machine."""

    machine: str
    run: str | None = None
    user: str | None = None
    project: str | None = None
    repository: str | None = None


class Record(msgspec.Struct, kw_only=True, gc=False):
    version: int = FORMAT_VERSION
    time: str
    verdict: str
    """allow, deny, or error for a failure that is not policy. ask and answer are not requests, but approvals."""
    reason: str | None = None
    rule: str | None = None
    policy: str | None = None
    client: str | None = None
    method: str | None = None
    host: str | None = None
    port: int | None = None
    path: str | None = None
    address: str | None = None
    status: int | None = None
    bytes_out: int = 0
    bytes_in: int = 0
    duration_ms: float = 0
    removed: tuple[str, ...] = ()
    unfilled: tuple[str, ...] = ()
    """The names of secrets whose placeholders left as they were."""
    aborted: bool = False
    message: str | None = None
    remedy: str | None = None
    run: str | None = None
    """Which `run` it belongs to. These sort by their start."""
    act: str | None = None
    """read, send, or model for a request to a model API."""
    charged: int = 0
    """Bytes of the read budget."""
    redirect: str | None = None
    """The host and port that a refused redirect pointed to."""
    approval: str | None = None
    """The id of the question that it was, or was held for."""
    user: str | None = None
    machine: str | None = None
    project: str | None = None
    repository: str | None = None
    credentials: tuple[str, ...] = ()
    """The names of those that were filled in."""
    seq: int | None = None
    previous: str | None = None
    digest: str | None = None
    """These three are the chain, and stay last: see audit/chain.py."""

    @property
    def is_request(self) -> bool:
        return self.verdict not in ("ask", "answer")

    @property
    def destination(self) -> str:
        host = f"[{self.host}]" if self.host and ":" in self.host else self.host or "(unreadable)"
        return host if self.port in (None, 80, 443) else f"{host}:{self.port}"
