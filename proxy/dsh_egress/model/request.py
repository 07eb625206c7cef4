"""All that a decision is made from, beside the policy: who asks, for what, and on which machine."""

from dataclasses import dataclass

from dsh_egress.model.act import SEND, Act
from dsh_egress.model.client import NOBODY, Client
from dsh_egress.model.host import Address, Host
from dsh_egress.model.url import Url


@dataclass(frozen=True, slots=True)
class Request:
    host: Host
    port: int
    method: str | None = None
    """None for a CONNECT, whose requests are not known yet."""
    path: str = "/"
    otlp: bool = False
    addresses: tuple[Address, ...] = ()
    client: Client = NOBODY
    act: Act = SEND
    has_foreign_login: bool = False
    """We hold the user's login for this host, and the request carries another."""

    def at(self, addresses: tuple[Address, ...]) -> "Request":
        if addresses is self.addresses:
            return self
        parts = self.host, self.port, self.method, self.path, self.otlp
        return Request(*parts, addresses, self.client, self.act, self.has_foreign_login)

    @property
    def methods(self) -> tuple[str, ...]:
        return (self.method, *self.act.other_methods) if self.method else ()


@dataclass(frozen=True, slots=True)
class Machine:
    now: float = 0
    own_addresses: frozenset[Address] = frozenset()
    own_ports: frozenset[int] = frozenset()
    """Our own listeners, which no rule opens."""
    collector: Url | None = None
    model_apis: frozenset[tuple[str, int]] = frozenset()
    fake_ip: bool = False
    parent_resolves: bool = False
    mcp_servers: frozenset[tuple[str, int, str]] = frozenset()
    """The host, port and path of each."""
    awaited_apis: frozenset[tuple[str, int]] = frozenset()
    """Model APIs in DSH's configuration that the user has yet to accept."""
    command: str = "run"
    allow_flags: tuple[str, ...] = ()
    """These two say how this proxy was started, for remedies."""
