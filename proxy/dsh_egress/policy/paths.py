"""Path patterns.

Servers disagree about `..`, `%2e`, `//`, `\\` and `;`. So a path is read in every way that one might
read it: an allow rule must match all of the readings, and a deny rule needs only one.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

_MOST_READINGS = 64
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


def _readings(path: str) -> set[str] | None:
    """None when there are too many to try, which no honest path causes."""
    found = {_plain(path)}
    fresh = set(found) if _AMBIGUOUS.search(path) else set()
    while fresh:
        fresh = {_plain(step(reading)) for reading in fresh for step in _STEPS} - found
        found |= fresh
        if len(found) > _MOST_READINGS:
            return None
    return found


def _matches(pattern: str, path: str) -> bool:
    """`*` stays inside a segment, and `**` stands for any number of whole segments."""
    segments = path.split("/")
    reached = {0}
    for part in _plain(pattern).replace("[", "[[]").split("/"):
        if part == "**":
            reached = set(range(min(reached), len(segments) + 1))
        else:
            reached = {i + 1 for i in reached if i < len(segments) and fnmatchcase(segments[i], part)}
        if not reached:
            return False
    return len(segments) in reached


def surely_within(path: str, patterns: Sequence[str]) -> bool:
    readings = _readings(path)
    return readings is not None and all(any(_matches(p, reading) for p in patterns) for reading in readings)


def possibly_within(path: str, patterns: Sequence[str]) -> bool:
    """Also blind to letter case and a final slash, as many servers are."""
    readings = _readings(path)
    return readings is None or any(
        _matches(pattern.lower().rstrip("/"), form)
        for pattern in patterns
        for reading in readings
        for form in (reading.lower(), reading.lower().rstrip("/"))
    )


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
    plain = _plain(path)
    return "" if "*" in plain or "?" in plain or not path.startswith("/") or not plain.isprintable() else path


def patterns_for(path: str) -> tuple[str, ...]:
    """One for each reading of this path, as an allow rule needs. Empty if that cannot be done."""
    patterns = tuple(as_pattern(reading) for reading in sorted(_readings(path) or ()))
    return patterns if all(patterns) and len(patterns) <= _MOST_PATTERNS else ()


def is_plain(path: str) -> bool:
    """Whether no server would take it to end otherwise. An escaped slash is let pass: a revision may hold one."""
    return _readings(re.sub("%2[Ff]", "/", path)) == {_plain(re.sub("%2[Ff]", "/", path))}
