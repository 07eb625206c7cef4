"""Finds known secret values in bytes.

Text and secrets are both reduced to a skeleton: escapes undone, only letters and digits kept, case folded.
One search then covers raw, JSON-escaped and percent-encoded text, both base64 alphabets, hex, and any
wrapping into lines. A coarser skeleton, which also drops the n, r and t that `\\n`, `\\r` and `\\t` would
leave behind, needs no pass for those escapes. It is searched first, and nearly always ends the matter.
"""

import base64
import json
import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from urllib.parse import quote

from ahocorasick_rs import BytesAhoCorasick, Implementation

from dsh_egress.privacy.secret import Secret

SHORTEST = 16
"""A shorter value could turn up by chance."""
LONGEST = 8192

_BLOCK = 1 << 18
_STRIDE = 512
_HEAD = 8
_PAD = b"\x01"  # stands where an escape was, so that offsets stay true
_FOLD = bytes(range(256)).lower()
_NOISE = bytes(set(range(256)) - set((string.ascii_letters + string.digits).encode()))
_COARSE_NOISE = _NOISE + b"nrtNRT"
_KEPT = re.compile(rb"[0-9A-Za-z]")
_PERCENT = re.compile(rb"(%(?:25)?[0-9A-Fa-f]{2})")
_UNICODE = re.compile(rb"(\\u00[0-9A-Fa-f]{2})")
_UNFINISHED_ESCAPE = re.compile(rb"(?:%(?:25)?[0-9A-Fa-f]?|\\(?:u0{0,2}[0-9A-Fa-f]?)?)\Z")

type Exempt = Callable[[Secret], bool]


@dataclass(frozen=True, slots=True)
class Hit:
    start: int
    end: int
    source: str


class _Decoded(dict[bytes, bytes]):
    def __missing__(self, escape: bytes) -> bytes:
        self[escape] = bytes([int(escape[-2:], 16)]).rjust(len(escape), _PAD)
        return self[escape]


_DECODED = _Decoded()


def _unescape(data: bytes) -> bytes:
    for sign, escape in ((b"%", _PERCENT), (b"\\u00", _UNICODE)):
        if sign in data:
            parts = escape.split(data)
            parts[1::2] = map(_DECODED.__getitem__, parts[1::2])
            data = b"".join(parts)
    return data


def _flatten(data: bytes) -> bytes:
    return _unescape(data).replace(b"\\n", b"  ").replace(b"\\r", b"  ").replace(b"\\t", b"  ")


def _skeleton(data: bytes) -> bytes:
    return data.translate(_FOLD, _NOISE)


def _spellings(value: bytes) -> set[bytes]:
    forms = {
        value,
        quote(value).encode(),
        json.dumps(value.decode(errors="replace")).encode(),
        value.hex().encode(),
    }
    for shift in range(3):  # only the characters that neighbouring bytes do not affect
        encoded = base64.b64encode(bytes(shift) + value)
        forms.add(encoded[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6])
    return {_skeleton(_flatten(form)) for form in forms} | {_skeleton(value)}


def is_distinctive(value: bytes) -> bool:
    skeleton = _skeleton(_flatten(value))
    return SHORTEST <= len(value) <= LONGEST and len(skeleton) >= 12 and len(set(skeleton)) >= 6


class Tripwire:
    def __init__(self, secrets: Iterable[Secret]) -> None:
        self.secrets = [secret for secret in secrets if is_distinctive(secret.value)]
        owners: dict[bytes, list[Secret]] = {}
        for secret in self.secrets:
            for needle in _spellings(secret.value):
                owners.setdefault(needle, []).append(secret)
        self._needles = sorted(owners)
        self._owners = [owners[needle] for needle in self._needles]
        self._heads = {needle[:size] for needle in self._needles for size in range(1, _HEAD + 1)}
        # Less two characters, which a stray % just before the secret would swallow.
        coarse = [needle[2:].translate(None, _COARSE_NOISE) for needle in self._needles]
        self._coarse = BytesAhoCorasick(coarse, implementation=Implementation.DFA)
        self.longest = max(map(len, self._needles), default=0)
        self.reach = max(2048, 6 * self.longest)
        """The most bytes of text that one secret is taken to span."""

    def __bool__(self) -> bool:
        return bool(self.secrets)

    def find(self, data: bytes | bytearray, exempt: Exempt | None = None) -> Iterator[Hit]:
        """Hits, in no order, and perhaps overlapping."""
        for offset in range(0, len(data) if self.secrets else 0, _BLOCK):
            block = bytes(data[offset : offset + _BLOCK + self.reach])
            coarse = _unescape(block).translate(_FOLD, _COARSE_NOISE)
            if matches := self._coarse.find_matches_as_indexes(coarse, overlapping=True):
                suspects = {match[0] for match in matches}
                suspects = {n for n in suspects if not (exempt and any(map(exempt, self._owners[n])))}
                for reading in {_flatten(block), block} if suspects else ():
                    yield from self._confirm(reading, suspects, offset)

    def source_in(self, data: bytes | bytearray, exempt: Exempt | None = None) -> str | None:
        """The source of some secret in the data."""
        return next((hit.source for hit in self.find(data, exempt)), None)

    def unfinished(self, data: bytes) -> tuple[int, int]:
        """How many final bytes could be the start of a secret, and how many of its characters they hold."""
        data = data[-self.reach :]
        escape = _UNFINISHED_ESCAPE.search(data[-6:])
        best = len(escape[0]) if escape else 0, 0
        for reading in {data, _flatten(data[: len(data) - best[0]])}:
            skeleton = _skeleton(reading)
            for start in range(max(0, len(skeleton) - self.longest), len(skeleton)):
                if skeleton[start : start + _HEAD] in self._heads and self._begins_needle(skeleton[start:]):
                    begin = _Offsets(reading).start(start)
                    best = max(best[0], len(data) - begin), max(best[1], len(skeleton) - start)
                    break
        return best

    def _begins_needle(self, text: bytes) -> bool:
        at = bisect_left(self._needles, text)
        return at < len(self._needles) and self._needles[at].startswith(text)

    def _confirm(self, reading: bytes, suspects: set[int], offset: int) -> Iterator[Hit]:
        skeleton, offsets = _skeleton(reading), _Offsets(reading)
        for number in suspects:
            needle, at = self._needles[number], -1
            while (at := skeleton.find(needle, at + 1)) >= 0:
                start, end = offsets.start(at), offsets.of(at + len(needle) - 1) + 1
                yield Hit(offset + start, offset + end, self._owners[number][0].source)


class _Offsets:
    """From a place in a skeleton back to its place in the text."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        sizes = (len(_skeleton(text[at : at + _STRIDE])) for at in range(0, len(text), _STRIDE))
        self._before = [0, *accumulate(sizes)]

    def of(self, index: int) -> int:
        part = bisect_right(self._before, index) - 1
        return next(islice(_KEPT.finditer(self._text, part * _STRIDE), index - self._before[part], None)).start()

    def start(self, index: int) -> int:
        """Where the character begins, which for an escape is before the place that it was decoded to."""
        at = self.of(index)
        before = self._text[max(0, at - 5) : at]
        return at - (len(before) - len(before.rstrip(_PAD)))
