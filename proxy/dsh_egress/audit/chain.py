"""The hash chain. Each record ends with its number, the digest of the one before it, and its own digest.

That is the SHA-256 of the line up to the comma before "digest".
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_UNCHAINED = b',"seq":null,"previous":null,"digest":null}'
_END = re.compile(rb',"seq":(\d{1,19}),"previous":(?:null|"([0-9a-f]{64})")(,"digest":"([0-9a-f]{64})"\})\r?$', re.M)
_END_BYTES = 256
_TAIL_BYTES = 1 << 16


class Head(NamedTuple):
    seq: int = 0
    digest: bytes = b""


def chained(line: bytes, head: Head) -> tuple[bytes, Head]:
    members = line[: -len(_UNCHAINED) if line.endswith(_UNCHAINED) else -1]
    previous = b'"%s"' % head.digest if head.digest else b"null"
    covered = b'%s,"seq":%d,"previous":%s' % (members, head.seq + 1, previous)
    digest = hashlib.sha256(covered).hexdigest().encode()
    return b'%s,"digest":"%s"}\n' % (covered, digest), Head(head.seq + 1, digest)


def head_of(descriptor: int) -> Head | None:
    """Of the last whole record in a file."""
    size = os.fstat(descriptor).st_size
    for length in (_END_BYTES, _TAIL_BYTES):
        if ends := _END.findall(os.pread(descriptor, length, max(0, size - length))):
            return Head(int(ends[-1][0]), ends[-1][3])
    return None


@dataclass
class Verification:
    chained: int = 0
    older: int = 0
    """Lines before the chain begins, as an earlier release wrote them."""
    torn: int = 0
    first: int = 0
    last: Head | None = None

    def problems(self, lines: Iterable[tuple[str, int, bytes]]) -> Iterator[str]:
        """Each line comes with its file's name and its number."""
        for name, number, line in lines:
            if why := self._check(line):
                yield f"{name}:{number}: {why}"

    def _check(self, line: bytes) -> str:
        if not (end := _END.search(line, max(0, len(line) - _END_BYTES))):
            if not line.rstrip().endswith(b"}"):  # by a crash; a record that is missing shows in the next one
                self.torn += bool(line.strip())
                return ""
            self.older += self.last is None and b'"digest"' not in line
            return (
                "this record is outside the chain: it was added or changed" if self.last or b'"digest"' in line else ""
            )
        before, self.last, seq = self.last, Head(int(end[1]), end[4]), int(end[1])
        self.chained, self.first = self.chained + 1, self.first or seq
        if hashlib.sha256(line[: end.start(3)]).hexdigest().encode() != end[4]:
            return f"record {seq} was changed"
        if before and seq > before.seq + 1:
            return f"record {seq} follows {before.seq}: those between were removed or moved"
        if before and seq <= before.seq:
            return f"record {seq} follows {before.seq}: it was moved or repeated, or a new chain begins"
        if before and end[2] != before.digest:
            return f"record {seq} does not follow from the one before it, which was replaced"
        return ""
