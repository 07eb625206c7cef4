"""Who is asking, and the `clients` of a rule or credential."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dsh_egress.model.addresses import Network, unwrapped
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.pattern import parse_network

_LIKE_AN_ADDRESS = re.compile(r"[0-9.]+\.[0-9]*|.*[:/].*")


@dataclass(frozen=True, slots=True)
class Client:
    name: str
    """Its login name, or else its address."""
    login: bytes = field(default=b"", repr=False)
    """The digest of its line in the clients file."""
    names: frozenset[str] = frozenset()
    """Its login and groups, or under `run` the user's name and groups, with case folded."""
    address: Address | None = None


NOBODY = Client("")
"""No rule that has `clients` applies to it."""


@dataclass(frozen=True, slots=True)
class ClientSet:
    names: frozenset[str]
    ranges: tuple[Network, ...]

    def __contains__(self, client: Client) -> bool:
        if not self.names.isdisjoint(client.names):
            return True
        return client.address is not None and any(unwrapped(client.address) in one for one in self.ranges)


NO_CLIENTS = ClientSet(frozenset(), ())


def parse_clients(texts: Iterable[str]) -> ClientSet:
    names, ranges = set(), []
    for text in map(str.strip, texts):
        if _LIKE_AN_ADDRESS.fullmatch(text):
            try:
                ranges.append(parse_network(text))
            except Malformed:
                raise Malformed("a client is a login, a group, an address or a range such as 10.1.0.0/16") from None
        elif not text or re.search(r"[*,]", text):
            raise Malformed("write one login, group or range to an entry, with no wildcard")
        else:
            names.add(text.casefold())
    return ClientSet(frozenset(names), tuple(ranges))


def described_client(texts: Iterable[str]) -> Client:
    """One that has these names and this address, for `--client` and for a policy's tests."""
    given = parse_clients(texts := list(texts))
    return Client(" ".join(texts), names=given.names, address=given.ranges[0][0] if given.ranges else None)
