"""Finds the rules of one file that name a host, whether by a pattern or through a list."""

from collections.abc import Mapping, Sequence

from dsh_egress.model.host import Address, Host
from dsh_egress.model.pattern import Index
from dsh_egress.policy.host_list import HostList
from dsh_egress.policy.schema import Rule


class RuleIndex[Kind: Rule]:
    def __init__(self, rules: Sequence[Kind], lists: Mapping[str, HostList]) -> None:
        self._index = Index((rule.host, (number, rule)) for number, rule in enumerate(rules) if not rule.list)
        self._listed = [(lists[rule.list], (number, rule)) for number, rule in enumerate(rules) if rule.list]

    def find(self, host: Host) -> list[tuple[int, Kind]]:
        """Each with its place in the file."""
        found = self._index.find(host)
        return found + [entry for one, entry in self._listed if one.line_of(host)] if self._listed else found

    def find_address(self, address: Address) -> list[tuple[int, Kind]]:
        found = self._index.find_address(address)
        return found + [entry for one, entry in self._listed if one.line_of_address(address)] if self._listed else found
