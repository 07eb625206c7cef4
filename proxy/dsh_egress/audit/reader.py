"""Reads an audit log, rotated files included, in flat memory. A torn or foreign line is counted and skipped."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from dsh_egress.audit.file import rotated
from dsh_egress.messages import UserError, say
from dsh_egress.model import limits
from dsh_egress.model.record import FORMAT_VERSION, Record

_DECODER = msgspec.json.Decoder(Record)
_BATCH = 1 << 20


def latest_run(path: Path) -> list[Record]:
    """The last records of the run that started last. Empty if there is no log that can be read."""
    records = []
    with contextlib.suppress(OSError):
        if not path.is_file():
            return []
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _BATCH))
            for line in file:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    records.append(_DECODER.decode(line))
    last = max((record.run for record in records if record.run), default="")
    return [record for record in records if record.run == last]


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        files = (rotated(path, number) for number in range(limits.AUDIT_FILES, -1, -1))
        self.files = [file for file in files if file.exists()]
        if not self.files:
            raise UserError(f"there is no audit log at {path}. `run` and `serve` write one; or give --audit-log.")
        self.skipped = 0

    def records(self, progress: Callable[[int], object] = lambda _: None, follow: bool = False) -> Iterator[Record]:
        for path in self.files:
            with path.open("rb") as file:
                if follow and path == self.files[-1]:
                    yield from self._follow(file)
                while lines := file.readlines(_BATCH):
                    yield from self._decode(lines)
                    progress(sum(map(len, lines)))
        if self.skipped:
            say(f"skipped {self.skipped} line(s) of {self.path} that are not whole records")

    def _follow(self, file: BinaryIO) -> Iterator[Record]:
        unfinished = b""
        while True:
            replaced = self.path.exists() and not os.path.samestat(os.fstat(file.fileno()), self.path.stat())
            while data := file.read(_BATCH):
                *lines, unfinished = (unfinished + data).split(b"\n")
                yield from self._decode(lines)
            if replaced:
                file.close()
                file, unfinished = self.path.open("rb"), b""
            else:
                time.sleep(0.2)

    def _decode(self, lines: list[bytes]) -> Iterator[Record]:
        for line in lines:
            try:
                record = _DECODER.decode(line.removeprefix(b"\xef\xbb\xbf"))
            except (msgspec.DecodeError, UnicodeError):
                self.skipped += bool(line.strip())
                continue
            if record.version > FORMAT_VERSION:
                raise UserError(f"{self.path} holds records of format {record.version}: upgrade dsh-egress")
            yield record
