"""Finds secrets in bytes: known values in their usual spellings, and well-known tokens by their shape."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from dsh_egress.secrets import shape_search
from dsh_egress.secrets.exact_search import ExactSearch
from dsh_egress.secrets.guessing import is_words
from dsh_egress.secrets.secret import Secret, Service
from dsh_egress.secrets.services import npm_registries, services
from dsh_egress.secrets.shapes import NPM, Shape
from dsh_egress.secrets.skeleton_search import SkeletonSearch, has_distinctive_skeleton
from dsh_egress.secrets.spelling import unescape

SHORTEST = 16
"""A shorter value could turn up by chance."""
SHORTEST_RANDOM = 10
"""The same, for one that is not made of words."""
LONGEST = 8192

_BLOCK = 1 << 18

type Exempt = Callable[[Secret], bool]
type Owners = tuple[Secret, ...]
"""Every source that holds one value."""


@dataclass(frozen=True, slots=True)
class Hit:
    start: int
    end: int
    secret: Secret


def is_distinctive(value: bytes) -> bool:
    shortest = SHORTEST if is_words(value.decode(errors="replace")) or value.isalnum() else SHORTEST_RANDOM
    return shortest <= len(value) <= LONGEST and len(set(value) - set(b"\\+ ")) >= 6


class Tripwire:
    def __init__(self, secrets: Iterable[Secret], shapes: bool = False) -> None:
        self.secrets = [secret for secret in secrets if is_distinctive(secret.value)]
        self._shapes = shapes
        self._owners: dict[bytes, Owners] = {}
        for secret in self.secrets:
            self._owners[secret.value] = (*self._owners.get(secret.value, ()), secret)
        exact = {
            value: owners
            for value, owners in self._owners.items()
            if len(value) < SHORTEST or is_words(value.decode(errors="replace")) or not has_distinctive_skeleton(value)
        }
        self._exact = ExactSearch(exact)
        self._skeletons = SkeletonSearch(self._owners, only_encoded=exact.keys())
        self.reach = max(2048, 6 * self._skeletons.longest)
        """The most bytes of text that one secret is taken to span."""

    def __bool__(self) -> bool:
        return self._shapes or bool(self.secrets)

    def find(self, data: bytes | bytearray, exempt: Exempt | None = None) -> Iterator[Hit]:
        """Known values only. Hits come in no order, and may overlap."""
        for offset, block in self._blocks(data) if self.secrets else ():
            for start, end, secret in self._known(block, unescape(block), exempt):
                yield Hit(offset + start, offset + end, secret)

    def secret_in(self, data: bytes | bytearray, exempt: Exempt | None = None) -> Secret | None:
        """Some secret in the data, by value or by shape."""
        for _, block in self._blocks(data) if self else ():
            unescaped = unescape(block)
            for _, _, secret in self._known(block, unescaped, exempt):
                return secret
            for secret in self._by_shape(unescaped):
                if not (exempt and exempt(secret)):
                    return secret
        return None

    def tokens_in(self, data: bytes) -> list[Secret]:
        """Those known by shape alone."""
        return list(self._by_shape(unescape(data)))

    def unfinished(self, data: bytes) -> tuple[int, int]:
        """How many final bytes could be the start of a secret, and how many of its characters they hold."""
        data = data[-self.reach :]
        found = [self._skeletons.unfinished(data), self._exact.unfinished(data)]
        if self._shapes:
            found.append(shape_search.unfinished(data))
        return max(size for size, _ in found), max(characters for _, characters in found)

    def _blocks(self, data: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
        for offset in range(0, len(data), _BLOCK):
            yield offset, bytes(data[offset : offset + _BLOCK + self.reach])

    def _known(self, block: bytes, unescaped: bytes, exempt: Exempt | None) -> Iterator[tuple[int, int, Secret]]:
        def wanted(owners: Owners) -> bool:
            return not (exempt and any(map(exempt, owners)))

        for start, end, owners in self._skeletons.find(block, unescaped, wanted):
            yield start, end, owners[0]
        for start, end, owners in self._exact.find(block, unescaped):
            if wanted(owners):
                yield start, end, owners[0]

    def _by_shape(self, unescaped: bytes) -> Iterator[Secret]:
        for shape, token in shape_search.tokens_in(unescaped) if self._shapes else ():
            if not any(token in value for value in self._owners):  # a known one goes by what we know of it
                yield Secret(token, shape.title, _services_of(shape), name=shape.name, by_shape=True)


@cache
def _services_of(shape: Shape) -> tuple[Service, ...]:
    return services(*npm_registries(os.environ.get("PATH")) if shape.name == NPM else shape.hosts)
