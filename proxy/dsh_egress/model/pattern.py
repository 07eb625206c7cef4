"""Host patterns, and an index of them whose look-ups cost the same at any size."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv6Network, ip_network

from dsh_egress.model.addresses import Network, readings, unwrapped
from dsh_egress.model.host import Address, Host, Malformed, host_of, parse_host


@dataclass(frozen=True, slots=True)
class Pattern:
    """`example.com`, `*.example.com` (its subdomains), `**.example.com` (both), or an address range."""

    name: str = ""
    stars: str = ""
    network: Network | None = None

    def __str__(self) -> str:
        if self.network is None:
            return self.stars + self.name
        return str(self.network.network_address if self.network.num_addresses == 1 else self.network)

    def samples(self) -> list[Host]:
        """Hosts such that a pattern which matches them all matches everything that this one does."""
        if self.network:
            return [host_of(self.network[0]), host_of(self.network[-1])]
        subdomain, itself = Host(f"*.{self.name}"), Host(self.name)
        return {"": [itself], "*.": [subdomain], "**.": [subdomain, itself]}[self.stars]

    def matches(self, host: Host) -> bool:
        if self.network:
            return bool(Index([(self, True)]).find(host))
        if self.stars and host.address is None and host.text.endswith(f".{self.name}"):
            return True
        return self.stars != "*." and host.key == self.name


def parse_pattern(raw: str) -> Pattern:
    raw = raw.strip()
    if "://" in raw:
        host = raw.split("://")[1].split("/")[0]
        raise Malformed(f"a URL stands where a host belongs: write {host}, and put any path under `paths`")
    if re.search(r"[\s,“”‘’]", raw):
        raise Malformed("write one host to an entry, with no spaces, commas or curly quotes")
    if not raw.strip("*."):
        raise Malformed("no rule stands for every host: write `unlisted: deny`, or `unlisted: allow`")
    if raw.startswith("."):
        raise Malformed(f'for subdomains write "*{raw}", or "**{raw}" to add the name itself')
    if "/" in raw:
        return Pattern(network=parse_network(raw))
    stars = next((prefix for prefix in ("*.", "**.") if raw.startswith(prefix)), "")
    if "*" in raw[len(stars) :]:
        raise Malformed('a wildcard must be the whole first label: write "*.example.com" or "**.example.com"')
    parsed = parse_host(raw[len(stars) :])
    if parsed.address is None or (parsed.is_localhost and not stars):
        return Pattern(parsed.key, stars)
    if stars:
        raise Malformed("an address takes no wildcard: write a range, such as 10.1.0.0/16")
    return Pattern(network=parse_network(parsed.text))


def parse_network(raw: str) -> Network:
    try:
        network = ip_network(raw.strip(), strict=False)
    except ValueError:
        raise Malformed("not a host or a range such as 10.1.0.0/16; a path goes under `paths`") from None
    if isinstance(network, IPv6Network) and network.prefixlen >= 96:
        inner = unwrapped(network.network_address)
        if inner.version == 4:  # addresses are judged unwrapped, so ranges must be too
            return ip_network((inner, network.prefixlen - 96))
    return network


class Index[T]:
    def __init__(self, entries: Iterable[tuple[Pattern, T]]) -> None:
        self._names: dict[str, list[T]] = {}
        self._parents: dict[str, list[T]] = {}
        self._ranges: dict[tuple[int, int], dict[int, list[T]]] = {}  # (IP version, host bits) -> prefix
        for pattern, value in entries:
            if network := pattern.network:
                bits = network.max_prefixlen - network.prefixlen
                prefixes = self._ranges.setdefault((network.version, bits), {})
                prefixes.setdefault(int(network.network_address) >> bits, []).append(value)
                continue
            if pattern.stars != "*.":
                self._names.setdefault(pattern.name, []).append(value)
            if pattern.stars:
                self._parents.setdefault(pattern.name, []).append(value)

    def find(self, host: Host) -> list[T]:
        found = list(self._names.get(host.key, ()))
        if host.address is not None:
            return found + self.find_address(host.address)
        parent = host.text
        while self._parents and (parent := parent.partition(".")[2]):
            found += self._parents.get(parent, ())
        return found

    def find_address(self, address: Address) -> list[T]:
        if not self._ranges:
            return []
        return [
            value
            for (version, bits), prefixes in self._ranges.items()
            for reached in (address, *(one for one, _ in readings(address) if one != address))
            if reached.version == version
            for value in prefixes.get(int(reached) >> bits, ())
        ]


class HostSet:
    """Patterns that are only asked whether they hold a host."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._index = Index((pattern, True) for pattern in patterns)

    def __contains__(self, host: Host) -> bool:
        return bool(self._index.find(host))
