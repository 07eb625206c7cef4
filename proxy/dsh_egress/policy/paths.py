"""Path patterns.

Servers disagree about `..`, `%2e`, `//`, `\\` and `;`. So a path is read in every way that one might
read it: an allow rule must match all of the readings, and a deny rule needs only one. That is done once for a path,
however many rules there are.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby
from urllib.parse import unquote

from dsh_egress.model import limits

_MOST_READINGS = 64
_MOST_CHARACTERS = 16 * limits.KIB  # of all the readings of one path
_MOST_PATTERNS = 4
_AMBIGUOUS = re.compile(r"[%;\\#]|//|/\.")
_PLAIN_ESCAPES = re.compile(r"(?:%(?!2[35EeFf]|3[BbFf]|5[Cc]|00)[0-9A-Fa-f]{2})+")  # not # % . / ; ? \ NUL


def _plain(path: str) -> str:
    """Decode the escapes that cannot change a path's structure."""
    return _PLAIN_ESCAPES.sub(lambda match: unquote(match[0]), path)


def _resolve_dots(path: str) -> str:
    kept: list[str] = []
    for segment in path.split("/")[1:]:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept)


_STEPS: tuple[Callable[[str], str], ...] = (
    unquote,
    _resolve_dots,
    lambda path: re.sub(r"%2[Ee]", ".", path),
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r"//+", "/", path),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: re.split(r"[?#\0]", path, maxsplit=1)[0],
)


@lru_cache(maxsize=64)
def _readings(path: str) -> frozenset[str] | None:
    """None when there are too many to try, which no honest path causes."""
    is_ambiguous = _AMBIGUOUS.search(path) is not None
    if is_ambiguous and len(path) > limits.AMBIGUOUS_PATH_BYTES:
        return None
    found = {_plain(path)}
    waiting, size = list(found) if is_ambiguous else [], len(path)
    while waiting:
        reading = waiting.pop()
        fresh = {_plain(other) for step in _STEPS if (other := step(reading)) != reading} - found
        found |= fresh
        waiting += fresh
        if len(found) > _MOST_READINGS or (size := size + sum(map(len, fresh))) > _MOST_CHARACTERS:
            return None
    return None if any(reading.count("/") > limits.PATH_SEGMENTS for reading in found) else frozenset(found)


type _Segments = tuple[str, ...]


@lru_cache(maxsize=64)
def _split_readings(path: str, is_loose: bool) -> list[tuple[str, _Segments]] | None:
    if (readings := _readings(path)) is None:
        return None
    if is_loose:
        readings = frozenset(form for reading in readings for form in (reading.lower(), reading.lower().rstrip("/")))
    return [(reading, tuple(reading.split("/"))) for reading in readings]


class _Pattern:
    """`*` stays inside a segment, and `**` stands for any number of whole segments."""

    def __init__(self, text: str) -> None:
        plain = _plain(text)
        self._start = re.split(r"/\*\*|[*?]", plain, maxsplit=1)[0]
        self._end = "" if plain.endswith("**") else re.split(r"[*?]", plain)[-1]
        parts = plain.replace("[", "[[]").split("/")
        self._runs = [tuple(run) for is_any, run in groupby(parts, lambda part: part == "**") if not is_any]
        self._is_open_ended = parts[-1] == "**"

    def matches(self, path: str, segments: _Segments) -> bool:
        if not (path.startswith(self._start) and path.endswith(self._end)):
            return False
        first, *others = self._runs
        if not _fits(first, segments, 0):
            return False
        at, last = len(first), others.pop() if others and not self._is_open_ended else None
        for run in others:  # the earliest place leaves the most room for the rest
            places = (start for start in range(at, len(segments)) if _fits(run, segments, start))
            if (start := next(places, None)) is None:
                return False
            at = start + len(run)
        if last is None:
            return self._is_open_ended or at == len(segments)
        return len(segments) - len(last) >= at and _fits(last, segments, len(segments) - len(last))


def _fits(run: _Segments, segments: _Segments, start: int) -> bool:
    return start + len(run) <= len(segments) and all(map(fnmatchcase, segments[start : start + len(run)], run))


@lru_cache(maxsize=1 << 16)
def _compiled(pattern: str, is_loose: bool) -> _Pattern:
    return _Pattern(pattern.lower().rstrip("/") if is_loose else pattern)


def surely_within(path: str, patterns: Sequence[str]) -> bool:
    readings, compiled = _split_readings(path, False), [_compiled(pattern, False) for pattern in patterns]
    return readings is not None and all(any(one.matches(*reading) for one in compiled) for reading in readings)


def possibly_within(path: str, patterns: Sequence[str]) -> bool:
    """Also blind to letter case and a final slash, as many servers are."""
    readings, compiled = _split_readings(path, True), [_compiled(pattern, True) for pattern in patterns]
    return readings is None or any(one.matches(*reading) for one in compiled for reading in readings)


def check_pattern(pattern: str) -> str:
    if not pattern.startswith("/"):
        raise ValueError(f'a path starts with a slash: write "/{pattern}"')
    if "?" in pattern:
        raise ValueError("a rule cannot match a query: end the path before the `?`")
    if any("**" in part and part != "**" for part in pattern.split("/")):
        raise ValueError('`**` stands for whole segments: write "/docs/**" or "/**/*.md"')
    return pattern


def as_pattern(path: str) -> str:
    """A pattern for this path and no other, or "" if there is none."""
    if len(path) > limits.AMBIGUOUS_PATH_BYTES:
        return ""
    plain = _plain(path)
    return "" if "*" in plain or "?" in plain or not path.startswith("/") or not plain.isprintable() else path


def patterns_for(path: str) -> tuple[str, ...]:
    """One for each reading of this path, as an allow rule needs. Empty if that cannot be done."""
    patterns = tuple(as_pattern(reading) for reading in sorted(_readings(path) or ()))
    return patterns if all(patterns) and len(patterns) <= _MOST_PATTERNS else ()


def is_plain(path: str) -> bool:
    """Whether no server would take it to end otherwise. An escaped slash is let pass: a revision may hold one."""
    return len(path) <= limits.AMBIGUOUS_PATH_BYTES and len(_readings(re.sub("%2[Ff]", "/", path)) or ()) == 1
