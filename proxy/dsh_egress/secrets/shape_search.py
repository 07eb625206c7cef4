"""Finds well-known tokens in bytes, also under two layers of base64 or hex.

One automaton holds every spelling of every prefix. Only text around a match is decoded and searched again.
"""

import binascii
import re
from collections.abc import Iterator
from functools import cache

from ahocorasick_rs import BytesAhoCorasick, Implementation

from dsh_egress.secrets.shapes import BY_PREFIX, Shape, looks_issued, pattern_of
from dsh_egress.secrets.spelling import PAD, encodings, without_written_blanks

_LAYERS = 2
_WINDOW = 1600  # the longest token, in hex twice
_WRITTEN_LINE_END = re.compile(rb"\\[nr]")
_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/]{32,}")
_HEX_RUN = re.compile(rb"[0-9A-Fa-f]{48,}")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_TOKEN_BYTES = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/_-"
_TEXT_OR_NOT = bytes(byte in PAD + b"\t\r\n" or 0x20 <= byte < 0x7F for byte in range(256))
_SHORTEST_TOKEN = bytes([True]) * 20
_PREFIXES = list(BY_PREFIX)
# An encoded prefix of under four characters would match all the time, so the shortest are found only as they are.
_SHORTEST_SPELLING = 4


@cache
def _automaton() -> BytesAhoCorasick:
    """Its first patterns are the prefixes themselves."""
    layer, encoded = {prefix.encode() for prefix in _PREFIXES}, set()
    for _ in range(_LAYERS):
        layer = {form for text in layer for form in (*encodings(text), text.hex().upper().encode())}
        encoded |= {form.translate(_STANDARD_ALPHABET) for form in layer if len(form) >= _SHORTEST_SPELLING}
    plain = [prefix.encode() for prefix in _PREFIXES]
    return BytesAhoCorasick([*plain, *sorted(encoded)], implementation=Implementation.DFA)


def tokens_in(text: bytes, layers: int = _LAYERS) -> Iterator[tuple[Shape, bytes]]:
    """`text` has its escapes undone."""
    if _SHORTEST_TOKEN not in text.translate(_TEXT_OR_NOT):  # as in most compressed data
        return
    joined = _WRITTEN_LINE_END.sub(b"", text).translate(None, PAD + b"\r\n\\")
    matches = _automaton().find_matches_as_indexes(joined, overlapping=True)
    if not matches:
        return
    prefixes = {_PREFIXES[number] for number, _, _ in matches if number < len(_PREFIXES)}
    if prefixes:
        spaced = without_written_blanks(text).translate(None, PAD)
        for prefix in prefixes:
            for match in pattern_of(prefix).finditer(spaced):
                # In decoded text the neighbours may be chance bytes, from decoding what was not part of it.
                if (layers < _LAYERS or _stands_alone(match)) and looks_issued(match[0]):
                    yield BY_PREFIX[prefix], match[0]
    if layers:
        starts = sorted(start for number, start, _ in matches if number >= len(_PREFIXES))
        decoded = [piece for window in _windows(joined, starts) for piece in _decodings(window)]
        if decoded:
            yield from tokens_in(b" ".join(decoded), layers - 1)


def unfinished(data: bytes) -> tuple[int, int]:
    """How many final bytes could be the start of a token, and how many of them follow its prefix."""
    tail = data[-_WINDOW:]
    run = tail[len(tail.rstrip(_TOKEN_BYTES)) :]
    for _, start, end in _automaton().find_matches_as_indexes(run):
        return len(run) - start, len(run) - end
    return 0, 0


def _stands_alone(match: re.Match[bytes]) -> bool:
    before, after = match.string[max(0, match.start() - 1) : match.start()], match.string[match.end() : match.end() + 1]
    return not (before.isalnum() or after.isalnum() or before in (b"+", b"-", b"_") or after in (b"-", b"_"))


def _windows(text: bytes, starts: list[int]) -> Iterator[bytes]:
    """The text around these places, with no part of it given twice."""
    first = last = 0
    for start in starts:
        if start - 16 > last:
            yield text[first:last]
            first = start - 16
        last = start + _WINDOW
    yield text[first:last]


def _decodings(window: bytes) -> Iterator[bytes]:
    for run in _HEX_RUN.findall(window):
        for skip in range(2):
            yield binascii.a2b_hex(run[skip : skip + (len(run) - skip) // 2 * 2])
    for run in _BASE64_RUN.findall(window.translate(_STANDARD_ALPHABET)):
        for skip in range(4):
            whole = run[skip:]
            yield binascii.a2b_base64((whole[:-1] if len(whole) % 4 == 1 else whole) + b"==")
