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

from dsh_egress.secrets.secret import Secret

SHORTEST = 16
"""A shorter value could turn up by chance."""
LONGEST = 8192

_BLOCK = 1 << 18
_STRIDE = 512
_HEAD = 8
# The start of a skeleton, as far as an unfinished escape just before the secret could swallow it.
_LEAD = re.compile(rb"(?:2?5|u?00?)?(?:5c[nrt]|[0-9a-f]{2})|..")
_LEAD_BYTES = 64
_PAD = b"\x01"  # stands where an escape was, so that offsets stay true
_LONGEST_ESCAPE = len("%255Cu0041")
_FOLD = bytes(range(256)).lower()
_NOISE = bytes(set(range(256)) - set((string.ascii_letters + string.digits).encode()))
_COARSE_NOISE = _NOISE + b"nrtNRT"
# Dropping the other common letters is quicker still, provided that enough of every secret is left.
_COARSER_NOISE = _COARSE_NOISE + b"acdehilmopsuACDEHILMOPSU"
_COARSE_ENOUGH = 6
_KEPT = re.compile(rb"[0-9A-Za-z]")
_PERCENT = re.compile(rb"(%(?:25)?[0-9A-Fa-f]{2})")
_UNICODE = re.compile(rb"(\\u00[0-9A-Fa-f]{2})")
_BLANK_ENDS = re.compile(rb"\A(?:[\W_]*\\[nrt])+|(?:\\[nrt][\W_]*)+\Z")
_UNFINISHED_ESCAPE = re.compile(rb"(?:%(?:25)?[0-9A-Fa-f]?|\\(?:u0{0,2}[0-9A-Fa-f]?)?)\Z")

type Exempt = Callable[[Secret], bool]


@dataclass(frozen=True, slots=True)
class Hit:
    start: int
    end: int
    source: str


@dataclass(frozen=True, eq=False, repr=False)
class _Target:
    owners: tuple[Secret, ...]
    """Every source that holds this one value."""
    needles: frozenset[bytes]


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


def _texts(value: bytes) -> tuple[bytes, bytes]:
    """The value, and the same without an end that whatever follows it could turn into an escape.

    A written-out `\\n` at either end is left off, or the letter of a neighbouring JSON key could stand in for it.
    """
    text = _BLANK_ENDS.sub(b"", value)
    return text, _UNFINISHED_ESCAPE.sub(b"", text, 1)


def _spellings(value: bytes) -> set[bytes]:
    forms = {value.hex().encode()}
    for text in _texts(value):
        forms |= {text, quote(text).encode(), json.dumps(text.decode(errors="replace")).encode()}
    for shift in range(3):  # only the characters that neighbouring bytes do not affect
        encoded = base64.b64encode(bytes(shift) + value)
        forms.add(encoded[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6])
    return forms


def _parted(needle: bytes) -> tuple[bytes, bytes]:
    """Its lead, and the rest."""
    size = lead.end() if (lead := _LEAD.match(needle)) else 0
    return needle[:size], needle[size:]


def is_distinctive(value: bytes) -> bool:
    if not SHORTEST <= len(value) <= LONGEST:
        return False
    skeleton = _skeleton(_flatten(value))
    searchable = _parted(_skeleton(_flatten(_texts(value)[1])))[1].translate(None, _COARSE_NOISE)
    return len(skeleton) >= 12 and len(set(skeleton)) >= 6 and bool(searchable)


class Tripwire:
    def __init__(self, secrets: Iterable[Secret]) -> None:
        self.secrets = [secret for secret in secrets if is_distinctive(secret.value)]
        owners: dict[bytes, list[Secret]] = {}
        for secret in self.secrets:
            owners.setdefault(secret.value, []).append(secret)
        self._targets: list[_Target] = []  # one for each coarse pattern
        rests = []
        for value, sharing in owners.items():
            forms = _spellings(value)
            # As written too: the secret may itself hold what looks like an escape.
            needles = frozenset(_skeleton(reading) for form in forms for reading in (form, _flatten(form)))
            self._targets += [_Target(tuple(sharing), needles)] * len(needles)
            rests += [_parted(needle)[1] for needle in needles]
        enough = all(len(rest.translate(None, _COARSER_NOISE)) >= _COARSE_ENOUGH for rest in rests)
        self._noise = _COARSER_NOISE if enough else _COARSE_NOISE
        coarse = [rest.translate(None, self._noise) for rest in rests]
        self._coarse = BytesAhoCorasick(coarse, implementation=Implementation.DFA)
        every = {needle for target in self._targets for needle in target.needles}
        self._starts = sorted((rest, lead) for needle in every for lead, rest in ((b"", needle), _parted(needle)))
        self._heads = {rest[:size] for rest, _ in self._starts for size in range(1, _HEAD + 1)}
        self.longest = max(map(len, every), default=0)
        self.reach = max(2048, 6 * self.longest)
        """The most bytes of text that one secret is taken to span."""

    def __bool__(self) -> bool:
        return bool(self.secrets)

    def find(self, data: bytes | bytearray, exempt: Exempt | None = None) -> Iterator[Hit]:
        """Hits, in no order, and perhaps overlapping."""
        for offset in range(0, len(data) if self.secrets else 0, _BLOCK):
            block = bytes(data[offset : offset + _BLOCK + self.reach])
            coarse = _unescape(block).translate(_FOLD, self._noise)
            if matches := self._coarse.find_matches_as_indexes(coarse, overlapping=True):
                suspects = {self._targets[match[0]] for match in matches}
                suspects = {one for one in suspects if not (exempt and any(map(exempt, one.owners)))}
                for reading in {_flatten(block), block} if suspects else ():
                    yield from _confirm(block, reading, suspects, offset)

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
            for at in range(max(0, len(skeleton) - self.longest), len(skeleton)):
                if skeleton[at : at + _HEAD] not in self._heads or not (leads := self._leads(skeleton[at:])):
                    continue
                start = _Offsets(reading).start(at)
                begins = [start] if b"" in leads else [_swallowed(data, start, lead) for lead in leads]
                if found := [begin for begin in begins if begin is not None]:
                    best = max(best[0], len(data) - min(found)), max(best[1], len(skeleton) - at)
                    break
        return best

    def _leads(self, text: bytes) -> set[bytes]:
        """What must stand before this text for it to be the start of a secret: b"" if nothing."""
        first, last = (bisect_left(self._starts, (bound,)) for bound in (text, text + b"\xff"))
        return {lead for _, lead in self._starts[first:last]}


def _confirm(block: bytes, reading: bytes, suspects: set[_Target], offset: int) -> Iterator[Hit]:
    skeleton, offsets = _skeleton(reading), _Offsets(reading)
    for target in suspects:
        for needle in target.needles:
            (lead, rest), at = _parted(needle), -1
            while (at := skeleton.find(rest, at + 1)) >= 0:
                whole = skeleton.endswith(lead, 0, at)
                start = offsets.start(at - len(lead)) if whole else _swallowed(block, offsets.start(at), lead)
                if start is not None:
                    yield Hit(offset + start, offset + offsets.of(at + len(rest) - 1) + 1, target.owners[0].source)


def _swallowed(block: bytes, end: int, lead: bytes) -> int | None:
    """Where `lead` begins, if it stands just before `end` when read from its own first byte."""
    near = block[max(0, end - _LEAD_BYTES - _LONGEST_ESCAPE) : end]
    if _flatten(near) == near:  # there is no escape to have swallowed it
        return None
    starts = range(end - len(lead), max(-1, end - _LEAD_BYTES), -1)
    return next((start for start in starts if _skeleton(_flatten(block[start:end])) == lead), None)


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
        before = self._text[max(0, at - _LONGEST_ESCAPE + 1) : at]
        return at - (len(before) - len(before.rstrip(_PAD)))
