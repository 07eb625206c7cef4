"""All that a request is judged against, as one immutable value that a reload replaces."""

from dataclasses import dataclass, field

from dsh_egress.config.clients import Clients
from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import permits
from dsh_egress.model import dsh
from dsh_egress.model.host import Address
from dsh_egress.model.request import Machine
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets.vault import Vault


@dataclass(frozen=True)
class Snapshot:
    policy: Policy
    machine: Machine
    vault: Vault = field(default_factory=Vault)
    clients: Clients = field(default_factory=Clients)


def describe_machine(
    policy: Policy,
    settings: Settings,
    setup: dsh.Setup,
    now: float = 0,
    own_addresses: frozenset[Address] = frozenset(),
    own_ports: frozenset[int] = frozenset(),
    command: str = "run",
) -> Machine:
    """A setting that loosens a check counts only while the policy permits it."""
    return Machine(
        now,
        own_addresses,
        own_ports,
        setup.collector,
        setup.model_apis,
        fake_ip=settings.fake_ip and permits(policy, "fake_ip"),
        parent_resolves=settings.parent_resolves and permits(policy, "parent_resolves"),
        mcp_servers=frozenset((url.host.key, url.port, url.path) for url in setup.mcp_servers),
        command=command,
        allow_flags=tuple(settings.allow),
    )
