"""Path patterns.

Servers disagree about `..`, `%2e`, `//`, `\\` and `;`. So a path is read in every way that one might
read it: an allow rule must match all of the readings, and a deny rule needs only one. That is done once for a path,
however many rules there are.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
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


@lru_cache(maxsize=64)
def _loose_readings(path: str) -> set[str] | None:
    readings = _readings(path)
    if readings is None:
        return None
    return {form for reading in map(str.lower, readings) for form in (reading, reading.rstrip("/"))}


class _Pattern:
    """`*` stays inside a segment, and `**` stands for any number of whole segments."""

    def __init__(self, text: str) -> None:
        self._parts = _plain(text).split("/")
        self._longest_text = max(re.split(r"/\*\*|[*?]", "/".join(self._parts)), key=len)

    @cached_property
    def _runs(self) -> list[re.Pattern[str]]:
        """For the segments between one `**` and the next."""
        runs = [list(run) for is_any, run in groupby(self._parts, lambda part: part == "**") if not is_any]
        texts = ["/" * bool(number) + "/".join(map(_segment_regex, run)) for number, run in enumerate(runs)]
        ends = [r"(?![^/])"] * (len(texts) - 1) + [r"(?![^/])" if self._parts[-1] == "**" else r"\Z"]
        return [re.compile(text + end) for text, end in zip(texts, ends, strict=True)]

    def matches(self, path: str) -> bool:
        if self._longest_text not in path:
            return False
        found = self._runs[0].match(path)
        for run in self._runs[1:]:  # the earliest place leaves the most room for the rest
            found = found and run.search(path, found.end())
        return found is not None


def _segment_regex(segment: str) -> str:
    """Atomic groups keep it from backtracking."""
    first, *others = (re.escape(piece).replace(r"\?", "[^/]") for piece in segment.split("*"))
    return first + "".join(f"(?>[^/]*?{piece})" for piece in others[:-1]) + "".join(f"[^/]*{x}" for x in others[-1:])


@lru_cache(maxsize=1 << 16)
def _compiled(pattern: str, is_loose: bool) -> _Pattern:
    return _Pattern(pattern.lower().rstrip("/") if is_loose else pattern)


def surely_within(path: str, patterns: Sequence[str]) -> bool:
    readings, compiled = _readings(path), [_compiled(pattern, False) for pattern in patterns]
    return readings is not None and all(any(one.matches(reading) for one in compiled) for reading in readings)


def possibly_within(path: str, patterns: Sequence[str]) -> bool:
    """Also blind to letter case and a final slash, as many servers are."""
    readings, compiled = _loose_readings(path), [_compiled(pattern, True) for pattern in patterns]
    return readings is None or any(one.matches(reading) for one in compiled for reading in readings)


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
