"""All that a request is judged against, as one immutable value that a reload replaces."""

import json
from dataclasses import dataclass, field, replace
from functools import lru_cache

from dsh_egress.config.clients import Clients
from dsh_egress.config.settings import Settings
from dsh_egress.model import dsh
from dsh_egress.model.host import Address
from dsh_egress.model.request import Machine
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.rule_text import GRANTED, file_of_rules
from dsh_egress.secrets.vault import Vault


@dataclass(frozen=True)
class Snapshot:
    policy: Policy
    machine: Machine
    vault: Vault = field(default_factory=Vault)
    clients: Clients = field(default_factory=Clients)


def with_rules(snapshot: Snapshot, rules: tuple[str, ...]) -> Snapshot:
    """For one request, which the user has allowed once."""
    return replace(snapshot, policy=_extended(snapshot.policy, rules)) if rules else snapshot


@lru_cache(maxsize=16)
def _extended(policy: Policy, rules: tuple[str, ...]) -> Policy:
    standing = [json.dumps(rule) for rule in policy.grants.tree.value["allow"]] if policy.grants else []
    return Policy(policy.layers, file_of_rules(GRANTED, [*standing, *rules]), policy.client, policy.now)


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
        fake_ip=settings.fake_ip and policy.permits("fake_ip"),
        parent_resolves=settings.parent_resolves and policy.permits("parent_resolves"),
        mcp_servers=frozenset((url.host.key, url.port, url.path) for url in setup.mcp_servers),
        awaited_apis=frozenset((url.host.key, url.port) for url in setup.awaited),
        command=command,
        allow_flags=tuple(settings.allow),
    )
