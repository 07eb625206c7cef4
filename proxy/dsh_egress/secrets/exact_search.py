"""Finds secrets by their exact characters.

It is for those whose letters and digits alone are too few (`k#9$Lp!2@xQ&7*zM`) or too ordinary
(`Internal-Server-Error`) to be searched for with case and punctuation ignored.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from ahocorasick_rs import BytesAhoCorasick

from dsh_egress.secrets.spelling import LONGEST_ESCAPE, PAD, UNFINISHED_ESCAPE, unescape

# What escaping adds or exchanges: JSON's backslashes, and a form's plus for a space.
_IGNORED = PAD + b"\\+ "
_ANY_IGNORED = b"[" + re.escape(_IGNORED) + b"]*+"


class ExactSearch[Owner]:
    def __init__(self, owners: Mapping[bytes, Owner]) -> None:
        self._owners: dict[bytes, Owner] = {}
        for value, owner in owners.items():
            in_json = json.dumps(value.decode(errors="replace"))[1:-1].encode()
            for form in (value, unescape(value), unescape(in_json)):
                self._owners[form.translate(None, _IGNORED)] = owner
        self._needles = sorted(self._owners)
        self._automaton = BytesAhoCorasick(self._needles)
        self._longest = max(map(len, self._needles), default=0)

    def find(self, block: bytes, unescaped: bytes) -> Iterator[tuple[int, int, Owner]]:
        """As written too, since a neighbouring % can make an escape of a secret's first characters."""
        for text in {block, unescaped} if self._needles else ():
            matches = self._automaton.find_matches_as_indexes(text.translate(None, _IGNORED), overlapping=True)
            for needle in {self._needles[number] for number, _, _ in matches}:
                pattern = _ANY_IGNORED.join(re.escape(bytes([byte])) for byte in needle)
                for match in re.finditer(pattern, text):
                    before = text[max(0, match.start() - LONGEST_ESCAPE) : match.start()] if text is unescaped else b""
                    yield match.start() - (len(before) - len(before.rstrip(PAD))), match.end(), self._owners[needle]

    def unfinished(self, data: bytes) -> tuple[int, int]:
        """How many final bytes could be the start of a secret, and how many of its characters they hold."""
        best = 0, 0
        tail = data[-6 * self._longest :] if self._needles else b""
        for text in {tail, unescape(UNFINISHED_ESCAPE.sub(b"", tail))}:
            kept = [at for at, byte in enumerate(text) if byte not in _IGNORED][-self._longest :]
            for number, at in enumerate(kept):
                start = text[at:].translate(None, _IGNORED)
                place = bisect_left(self._needles, start)
                if place < len(self._needles) and self._needles[place].startswith(start):
                    best = max(best, (len(tail) - len(text[:at].rstrip(PAD)), len(kept) - number))
                    break
        return best
