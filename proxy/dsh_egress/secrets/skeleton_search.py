"""Finds known values in bytes, with case and punctuation ignored.

Text and values are both reduced to a skeleton: escapes undone, only letters and digits kept, case folded.
One search then covers raw, JSON-escaped and percent-encoded text, both base64 alphabets, hex, and any
wrapping into lines. A coarser skeleton, which also drops the n, r and t that `\\n`, `\\r` and `\\t` would
leave behind, needs no pass for those escapes. It is searched first, and nearly always ends the matter.
"""

import json
import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import accumulate, islice
from urllib.parse import quote

from ahocorasick_rs import BytesAhoCorasick, Implementation

from dsh_egress.secrets.spelling import (
    LONGEST_ESCAPE,
    PAD,
    UNFINISHED_ESCAPE,
    encodings,
    unescape,
    without_written_blanks,
)

_STRIDE = 512
_HEAD = 8
# The start of a skeleton, as far as an unfinished escape just before the secret could swallow it.
_LEAD = re.compile(rb"(?:2?5|u?00?)?(?:5c[nrt]|[0-9a-f]{2})|..")
_LEAD_BYTES = 64
_FOLD = bytes(range(256)).lower()
_NOISE = bytes(set(range(256)) - set((string.ascii_letters + string.digits).encode()))
_COARSE_NOISE = _NOISE + b"nrtNRT"
# Dropping the other common letters is quicker still, provided that enough of every secret is left.
_COARSER_NOISE = _COARSE_NOISE + b"acdehilmopsuACDEHILMOPSU"
_COARSE_ENOUGH = 6
_COARSE_SIZE = 16  # the coarse search only picks suspects, and the automaton's memory grows with each character
_MOST_FOR_A_DFA = 6000  # which is quicker, and takes 2 KiB for each pattern
_NESTED_SIZES = range(16, 64)  # tokens and passwords; not the many lines of private keys
_KEPT = re.compile(rb"[0-9A-Za-z]")
_BLANK_ENDS = re.compile(rb"\A(?:[\W_]*\\[nrt])+|(?:\\[nrt][\W_]*)+\Z")


def _flatten(data: bytes) -> bytes:
    return without_written_blanks(unescape(data))


def _skeleton(data: bytes) -> bytes:
    return data.translate(_FOLD, _NOISE)


def _texts(value: bytes) -> tuple[bytes, bytes]:
    """The value, and the same without an end that whatever follows it could turn into an escape.

    A written-out `\\n` at either end is left off, or the letter of a neighbouring JSON key could stand in for it.
    """
    text = _BLANK_ENDS.sub(b"", value)
    return text, UNFINISHED_ESCAPE.sub(b"", text, 1)


def _needles(value: bytes, only_encoded: bool) -> set[bytes]:
    encoded = encodings(value)
    needles = set(map(_skeleton, encoded))
    if len(value) in _NESTED_SIZES:
        needles.update(_skeleton(twice) for once in encoded for twice in encodings(once))
    for text in () if only_encoded else set(_texts(value)):
        for form in {text, quote(text).encode(), json.dumps(text.decode(errors="replace")).encode()}:
            # As written too: the secret may itself hold what looks like an escape.
            needles |= {_skeleton(form), _skeleton(_flatten(form))}
    return needles


def _parted(needle: bytes) -> tuple[bytes, bytes]:
    """Its lead, and the rest."""
    size = lead.end() if (lead := _LEAD.match(needle)) else 0
    return needle[:size], needle[size:]


def has_distinctive_skeleton(value: bytes) -> bool:
    skeleton = _skeleton(_flatten(value))
    _, shortest_text = _texts(value)
    _, rest = _parted(_skeleton(_flatten(shortest_text)))
    return len(skeleton) >= 12 and len(set(skeleton)) >= 6 and bool(rest.translate(None, _COARSE_NOISE))


class SkeletonSearch[Owner]:
    def __init__(self, owners: Mapping[bytes, Owner], only_encoded: Collection[bytes]) -> None:
        """The values in `only_encoded` are looked for in hex and base64 alone."""
        self._entries: list[tuple[bytes, bytes, Owner]] = []  # lead, rest and owner, for each coarse pattern
        for value, owner in owners.items():
            for lead, rest in map(_parted, _needles(value, value in only_encoded)):
                if rest.translate(None, _COARSE_NOISE):
                    self._entries.append((lead, rest, owner))
        rests = [rest for _, rest, _ in self._entries]
        enough = all(len(rest.translate(None, _COARSER_NOISE)) >= _COARSE_ENOUGH for rest in rests)
        self._noise = _COARSER_NOISE if enough else _COARSE_NOISE
        coarse = [rest.translate(None, self._noise)[-_COARSE_SIZE:] for rest in rests]
        kind = Implementation.DFA if len(coarse) <= _MOST_FOR_A_DFA else Implementation.ContiguousNFA
        self._coarse = BytesAhoCorasick(coarse, implementation=kind)
        self._starts = sorted(
            {start for lead, rest, _ in self._entries for start in ((b"", lead + rest), (lead, rest))}, key=_rest_first
        )
        self._rests = [rest for _, rest in self._starts]
        self.longest = max(map(len, self._rests), default=0)

    def find(self, block: bytes, unescaped: bytes, wanted: Callable[[Owner], bool]) -> Iterator[tuple[int, int, Owner]]:
        if not self._entries:
            return
        matches = self._coarse.find_matches_as_indexes(unescaped.translate(_FOLD, self._noise), overlapping=True)
        if not matches:
            return
        suspects = [self._entries[number] for number in {match[0] for match in matches}]
        suspects = [(lead, rest, owner) for lead, rest, owner in suspects if wanted(owner)]
        for reading in {without_written_blanks(unescaped), block} if suspects else ():
            skeleton, offsets = _skeleton(reading), _Offsets(reading)
            for lead, rest, owner in suspects:
                at = -1
                while (at := skeleton.find(rest, at + 1)) >= 0:
                    if skeleton.endswith(lead, 0, at):
                        start: int | None = offsets.start(at - len(lead))
                    else:
                        start = _swallowed(block, offsets.start(at), lead)
                    if start is not None:
                        yield start, offsets.of(at + len(rest) - 1) + 1, owner

    def unfinished(self, data: bytes) -> tuple[int, int]:
        """How many final bytes could be the start of a secret, and how many of its characters they hold."""
        escape = UNFINISHED_ESCAPE.search(data[-6:])
        size, characters = len(escape[0]) if escape else 0, 0
        for reading in {data, _flatten(data[: len(data) - size])}:
            skeleton = _skeleton(reading)
            for at in range(max(0, len(skeleton) - self.longest), len(skeleton)):
                if not self._begins_one(skeleton[at : at + _HEAD]) or not (leads := self._leads(skeleton[at:])):
                    continue
                start = _Offsets(reading).start(at)
                begins = [start] if b"" in leads else [_swallowed(data, start, lead) for lead in leads]
                if found := [begin for begin in begins if begin is not None]:
                    size, characters = max(size, len(data) - min(found)), max(characters, len(skeleton) - at)
                    break
        return size, characters

    def _begins_one(self, head: bytes) -> bool:
        place = bisect_left(self._rests, head)
        return place < len(self._rests) and self._rests[place].startswith(head)

    def _leads(self, text: bytes) -> set[bytes]:
        """What must stand before this text for it to be the start of a secret: b"" if nothing."""
        first, last = bisect_left(self._rests, text), bisect_left(self._rests, text + b"\xff")
        return {lead for lead, _ in self._starts[first:last]}


def _rest_first(start: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    return start[1], start[0]


def _swallowed(block: bytes, end: int, lead: bytes) -> int | None:
    """Where `lead` begins, if it stands just before `end` when read from its own first byte."""
    near = block[max(0, end - _LEAD_BYTES - LONGEST_ESCAPE) : end]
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
        before = self._text[max(0, at - LONGEST_ESCAPE + 1) : at]
        return at - (len(before) - len(before.rstrip(PAD)))
