"""What the gate needs of a resolver. The real one, which is slow to load, is in resolver.py."""

from dataclasses import dataclass
from typing import Protocol

from dsh_egress.model.host import Address, Host


class LookupFailed(Exception):
    pass


class NameResolver(Protocol):
    async def resolve(self, host: Host) -> tuple[Address, ...]: ...

    def own_addresses(self) -> frozenset[Address]: ...


@dataclass(frozen=True)
class Assumed:
    """Gives every name the same addresses. With none, a name counts as public."""

    addresses: tuple[Address, ...] = ()

    async def resolve(self, host: Host) -> tuple[Address, ...]:
        return self.addresses

    def own_addresses(self) -> frozenset[Address]:
        return frozenset()
