"""A rule's ports, kept as ranges."""

import re
from collections.abc import Iterable, Iterator, Set
from itertools import chain
from typing import Any

from dsh_egress.model.host import Malformed

_RANGE = re.compile(r"([0-9]{1,5})(?: ?- ?([0-9]{1,5}))?")


class Ports(Set[int]):
    def __init__(self, ranges: Iterable[range]) -> None:
        merged: list[range] = []
        for one in sorted(ranges, key=lambda one: one.start):
            if merged and one.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, one.stop))
            else:
                merged.append(one)
        self.ranges = tuple(merged)

    @classmethod
    def _from_iterable(cls, ports: Iterable[Any]) -> Any:
        return frozenset(ports)

    def __contains__(self, port: object) -> bool:
        return any(port in one for one in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __hash__(self) -> int:
        return hash(self.ranges)


def parse_ports(texts: Iterable[str]) -> Ports:
    """Each is a port, or a range such as 8000-8099."""
    ranges = []
    for text in texts:
        match = _RANGE.fullmatch(text.strip())
        if not (match and 0 < int(match[1]) <= int(match[2] or match[1]) < 65536):
            raise Malformed("a port is between 1 and 65535, and a range is written lowest first, as in 8000-8099")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return Ports(ranges)


def ports_text(ports: Iterable[int]) -> str:
    """As a list in YAML."""
    ranges = Ports(range(port, port + 1) for port in ports).ranges
    return f"[{', '.join(f'{one[0]}-{one[-1]}' if len(one) > 1 else str(one[0]) for one in ranges)}]"
