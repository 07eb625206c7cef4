"""The sockets through which the confined command meets the proxy. They exist before it starts."""

import contextlib
import socket
from dataclasses import dataclass, field

from dsh_egress.messages import UserError, explain, say
from dsh_egress.model import dsh
from dsh_egress.model.host import Host
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.schema import WEB_PORTS
from dsh_egress.sandbox.linux.namespaces import NamespaceProcess
from dsh_egress.sandbox.linux.network import GATEWAY

LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
_USUAL_PORTS = {22, *WEB_PORTS, 4317, 4318}  # the last two are OTLP's, so that an export is refused on the record
_MOST_PORTS = 1024


def granted_loopback_ports(policy: Policy) -> set[int]:
    rules = [rule for rule in policy.base.allow_rules if rule.private and rule.host.matches(Host("localhost"))]
    return {port for rule in rules for port in rule.ports or WEB_PORTS}


def publish(ports: list[int]) -> list[socket.socket]:
    """Listeners on the host's loopback, for servers inside."""
    listeners = []
    for port in dict.fromkeys(ports):
        try:
            listeners.append(socket.create_server(("127.0.0.1", port)))
        except OSError as error:
            raise UserError(f"cannot publish port {port}: {explain(error)}. Choose another.") from None
        with contextlib.suppress(OSError):  # the host may have no IPv6
            listeners.append(socket.create_server(("::1", port), family=socket.AF_INET6))
    return listeners


@dataclass
class Listeners:
    namespaces: NamespaceProcess
    setup: dsh.Setup
    published: list[socket.socket]
    inside_ports: dict[int, int]
    """By published port, the command's port that it leads to."""
    web_port: int | None
    """The published port that is `dsh web`'s."""
    at_gateway: list[socket.socket] = field(default_factory=list)
    """For programs that ignore the proxy variables. This and the next hold those not yet served. Both are needed
    only where the kernel does not let us follow what the command dials."""
    at_loopback: list[socket.socket] = field(default_factory=list)
    """For granted services on the host's loopback."""

    def __post_init__(self) -> None:
        self._open = {(False, port) for port in self.inside_ports.values()}
        self.dns = self.namespaces.make_socket(True, kind=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):  # with no veth there is no such address, and nothing will ask
            self.dns.bind((str(GATEWAY), 53))

    def listen(self, at_gateway: bool, family: int, address: str, port: int) -> socket.socket:
        listener = self.namespaces.make_socket(at_gateway, family)
        try:
            listener.bind((address, port))
            listener.listen(4096)
        except OSError:
            listener.close()
            raise
        return listener

    def open_for(self, policy: Policy) -> None:
        """Add what this policy needs. A listener that it no longer needs stays, and refuses."""
        granted = granted_loopback_ports(policy) - {*self.inside_ports, *self.inside_ports.values()}
        if self.namespaces.ports.is_followed:
            self.namespaces.ports.grant(granted)
            return
        urls = [*self.setup.deepseek, *filter(None, [self.setup.collector])]
        named = {port for rule in policy.base.allow_rules for port in rule.ports or ()}
        for port in [*_USUAL_PORTS, *(url.port for url in urls), *sorted(named)[:_MOST_PORTS]]:
            if (True, port) not in self._open:
                self._open.add((True, port))
                self.at_gateway.append(self.listen(True, socket.AF_INET, "0.0.0.0", port))
        for port in sorted(granted - {port for at_gateway, port in self._open if not at_gateway})[:_MOST_PORTS]:
            self._open.add((False, port))
            for family, address in LOOPBACKS:
                try:
                    self.at_loopback.append(self.listen(False, family, address, port))
                except OSError:
                    if family == socket.AF_INET:
                        say(f"the command uses port {port} itself, so the host's is reachable only through the proxy")

    def close(self) -> None:
        for sock in (self.dns, *self.published, *self.at_gateway, *self.at_loopback, self.namespaces.ports.proxys_end):
            sock.close()
        self.namespaces.close()
