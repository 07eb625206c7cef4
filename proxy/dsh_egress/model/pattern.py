"""Host patterns, and an index of them whose look-ups cost the same at any size."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv6Network, ip_network

from dsh_egress.model.addresses import Network, readings, unwrapped
from dsh_egress.model.host import Address, Host, Malformed, host_of, parse_host


@dataclass(frozen=True, slots=True)
class Pattern:
    """`example.com`, `*.example.com` (its subdomains), `**.example.com` (both), or an address range.

    A `*` in `name` stands for any part of one label, as in `api-*.example.com`.
    """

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
        if self.network or "*" in self.name:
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
        return Pattern(_with_wildcards(raw[len(stars) :]), stars)
    parsed = parse_host(raw[len(stars) :])
    if parsed.address is None or (parsed.is_localhost and not stars):
        return Pattern(parsed.key, stars)
    if stars:
        raise Malformed("an address takes no wildcard: write a range, such as 10.1.0.0/16")
    return Pattern(network=parse_network(parsed.text))


def _with_wildcards(raw: str) -> str:
    name = raw.lower().removesuffix(".")
    labels = name.split(".")
    if any(label.count("*") > 1 for label in labels) or "*" in "".join(labels[-2:]) or not name.isascii():
        raise Malformed('a label takes one wildcard, and the last two none: write "api-*.example.com"')
    if parse_host(name.replace("*", "x")).address:
        raise Malformed("an address takes no wildcard: write a range, such as 10.1.0.0/16")
    return name


def _expression(pattern: Pattern) -> re.Pattern[str]:
    subdomains = {"": "", "*.": r"(?:[^.]+\.)+", "**.": r"(?:[^.]+\.)*"}[pattern.stars]
    return re.compile(subdomains + re.escape(pattern.name).replace(r"\*", "[^.]*"))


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
        self._wild: dict[str, list[tuple[re.Pattern[str], T]]] = {}  # by the labels after the last wildcard
        for pattern, value in entries:
            if "*" in pattern.name:
                parent = pattern.name.rpartition("*")[2].partition(".")[2]
                self._wild.setdefault(parent, []).append((_expression(pattern), value))
                continue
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
        while (self._parents or self._wild) and (parent := parent.partition(".")[2]):
            found += self._parents.get(parent, ())
            if parent in self._wild:
                found += [value for expression, value in self._wild[parent] if expression.fullmatch(host.text)]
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
