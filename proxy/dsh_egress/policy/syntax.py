"""YAML to plain values, keeping each value's line.

Scalars stay text until the schema types them, so `no` is a host and 1.10 is a version. Values are built
from the parser's events, so depth and alias limits apply before anything large exists.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.reader import ReaderError
from yaml.scanner import ScannerError

from dsh_egress.model import limits

type Location = tuple[str | int, ...]
type Problem = tuple[int, str]

_BARE_WILDCARD = re.compile(r"(^\s*-\s+|[\[,]\s*|:\s+)(\*+[.][^\s,\]}]*)")


class Unreadable(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = problems


@dataclass
class Tree:
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def line(self, location: Location) -> int:
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)


def read_tree(data: bytes) -> Tree:
    if len(data) > limits.POLICY_BYTES:
        raise Unreadable((1, f"the file is larger than {limits.POLICY_BYTES >> 20} MiB: split it into layers"))
    try:
        return _Builder(data).build()
    except yaml.YAMLError:
        pass
    # Mend the two usual slips in a copy, so that the errors behind them are reported in the same run.
    mended, problems = _mend(data.decode("utf-8-sig", "replace"))
    try:
        tree = _Builder(mended.encode() if problems else data).build()
    except yaml.MarkedYAMLError as error:
        # The scanner notices an unfinished key or quote only further on.
        mark = error.context_mark if isinstance(error, ScannerError) and error.context_mark else error.problem_mark
        line = mark.line + 1 if mark else 1
        raise Unreadable(*problems, (line, f"not valid YAML: {error.problem}; check indents and quotes")) from None
    except ReaderError as error:
        raise Unreadable(
            (data.count(b"\n", 0, error.position) + 1, "this is not text: save the file as UTF-8")
        ) from None
    tree.problems += problems
    return tree


def _mend(text: str) -> tuple[str, list[Problem]]:
    lines, problems = text.split("\n"), []
    for index, line in enumerate(lines):
        if "\t" in re.split(r"[^\s-]", line, maxsplit=1)[0]:
            problems.append((index + 1, "YAML does not allow a tab here: indent with spaces"))
            line = line.replace("\t", "  ")
        for match in _BARE_WILDCARD.finditer(line.partition("#")[0]):
            problems.append((index + 1, f'YAML reads a bare * as an alias: write "{match[2]}" in quotes'))
        lines[index] = _BARE_WILDCARD.sub(r'\1"\2"', line)
    return "\n".join(lines), problems


class _Builder:
    def __init__(self, data: bytes) -> None:
        self._events = yaml.parse(data, yaml.CSafeLoader)
        self._tree = Tree()
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def build(self) -> Tree:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, ())
                if value is not None and self._tree.value is not None:
                    raise Unreadable((_line(event), "a policy is one YAML document: remove the `---` above"))
                self._tree.value = self._tree.value or value
        return self._tree

    def _value(self, event: Any, at: Location) -> Any:
        self._tree.lines.setdefault(at, _line(event))
        before = self._values
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable((_line(event), f"*{event.anchor} names no anchor: put text with * in quotes"))
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        self._count(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, len(event.value) // 64)  # an alias can repeat long text too
            value = None if not event.style and event.value in ("", "~", "null") else event.value
        elif len(at) >= limits.POLICY_DEPTH:
            raise Unreadable((_line(event), f"nested more than {limits.POLICY_DEPTH} deep, which no policy needs"))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*at, len(value))))
        else:
            value = self._mapping(at)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, at: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise Unreadable((_line(event), "a key must be a plain word"))
            key = event.value.lower()
            first = self._tree.lines.setdefault((*at, key), _line(event))
            if key in mapping:
                self._tree.problems.append((_line(event), f"`{key}` is already on line {first}: merge the two"))
            mapping[key] = self._value(next(self._events), (*at, key))
        return mapping

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > limits.POLICY_VALUES:
            raise Unreadable((_line(event), f"more than {limits.POLICY_VALUES:,} values, aliases expanded"))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
