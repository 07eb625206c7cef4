"""Reads audit logs in flat memory: files with their rotations, directories, gzip and standard input.

A torn or foreign line is counted and skipped. A file that has lines but no record is an error.
"""

import contextlib
import glob
import gzip
import io
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from dsh_egress.audit.file import with_rotated
from dsh_egress.messages import UserError, explain, say
from dsh_egress.model import limits
from dsh_egress.model.record import FORMAT_VERSION, Record

STANDARD_INPUT = Path("-")
_DECODER = msgspec.json.Decoder(Record)
_BATCH = 1 << 20
_BOM = b"\xef\xbb\xbf"
_TOO_LONG = b"(too long)"
_ROTATION = re.compile(r"(.*?)(?:\.(\d{1,4})|-(\d{8,10}))?(?:\.gz)?")
_NAMED_LIKE_A_LOG = re.compile(r"\.(?:jsonl|ndjson|log|gz)\b")


def latest_run(path: Path) -> list[Record]:
    """The last records of the run that started last. Empty if there is no log that can be read."""
    records = []
    with contextlib.suppress(OSError):
        if not path.is_file():
            return []
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _BATCH))
            for line in file.read(_BATCH).splitlines():
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    records.append(_DECODER.decode(line))
    last = max((record.run for record in records if record.run), default="")
    return [record for record in records if record.run == last]


class Reader:
    def __init__(self, *paths: Path) -> None:
        self.paths = paths
        self.logs: list[list[Path]] = []
        """The files of each, oldest first. None is there twice."""
        seen: set[Path] = set()
        for path in paths:
            for log in _logs_at(path):
                self.logs += filter(None, [[file for file in log if file.resolve() not in seen]])
                seen.update(file.resolve() for file in log)
        self.files = [file for log in self.logs for file in log]
        self.skipped = 0

    def records(self, progress: Callable[[int], object] = lambda _: None, follow: bool = False) -> Iterator[Record]:
        if follow and (len(self.logs) > 1 or self.files[-1].suffix == ".gz"):
            raise UserError("--follow takes one log, which is being written")
        for path in self.files:
            skipped, has_record = self.skipped, False
            is_followed = follow and path == self.files[-1] != STANDARD_INPUT
            for lines in _batches(path, _following(path) if is_followed else _contents(_open(path))):
                records = self._decode(lines, path)
                has_record = has_record or bool(records)
                yield from records
                progress(sum(map(len, lines)))
            if self.skipped - skipped > 1 and not has_record:  # one may be a torn record
                raise UserError(f"{path} is not an audit log: none of its lines is a record")
        if self.skipped:
            say(f"skipped {self.skipped} line(s) of {', '.join(map(str, self.paths))} that are not whole records")

    def _decode(self, lines: list[bytes], path: Path) -> list[Record]:
        records = []
        for line in lines:
            try:
                records.append(_DECODER.decode(line))
            except (msgspec.DecodeError, UnicodeError):
                self.skipped += bool(line.strip())
        if (version := max((record.version for record in records), default=0)) > FORMAT_VERSION:
            raise UserError(f"{path} holds records of format {version}: upgrade dsh-egress")
        return records


def numbered_lines(log: Sequence[Path]) -> Iterator[tuple[str, int, bytes]]:
    """All its files are opened at once, since rotation may rename them while they are read."""
    with contextlib.ExitStack() as opened:
        for path, file in [(path, opened.enter_context(_open(path))) for path in log]:
            lines = (line for batch in _batches(path, _contents(file)) for line in batch)
            yield from ((str(path), number, line) for number, line in enumerate(lines, 1))


def _logs_at(path: Path) -> list[list[Path]]:
    if path == STANDARD_INPUT:
        return [[path]]
    if path.is_dir():
        found = [file for top, _, names in path.walk(on_error=_fail) for name in names if _is_log(file := top / name)]
    else:
        beside = path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*") if path.suffix != ".gz" else ()
        found = [*with_rotated(path), *(file for file in beside if _rotation(file)[0] == path)]
    logs: dict[Path, list[Path]] = {}
    for file in sorted(set(found), key=lambda file: (_rotation(file), file)):
        logs.setdefault(_rotation(file)[0], []).append(file)
    if not logs:
        raise UserError(f"there is no audit log at {path}. `run` and `serve` write one; or give --audit-log.")
    return list(logs.values())


def _fail(error: OSError) -> None:
    raise error


def _rotation(file: Path) -> tuple[Path, int, int]:
    """The log that it belongs to, and its place there. logrotate numbers them as we do, or adds a date."""
    match = _ROTATION.fullmatch(file.name)
    name, number, date = match.groups() if match and match[1] else (file.name, None, None)
    return file.with_name(name), 0 if number or date else 1, int(date) if date else -int(number or 0)


def _is_log(file: Path) -> bool:
    if not file.is_file() or file.name == "last-record":
        return False
    if _NAMED_LIKE_A_LOG.search(file.name):
        return True
    with file.open("rb") as opened:
        return re.match(rb'(?:\xef\xbb\xbf)?\{\s*"version".{0,80}"verdict"', opened.read(200)) is not None


def _batches(path: Path, contents: Iterator[bytes]) -> Iterator[list[bytes]]:
    unfinished, is_first = b"", True
    try:
        for data in contents:
            *lines, rest = (data.removeprefix(_BOM) if is_first else data).split(b"\n")
            if lines:
                lines[0], unfinished = _TOO_LONG if unfinished is _TOO_LONG else unfinished + lines[0], b""
                yield lines
            is_long = unfinished is _TOO_LONG or len(unfinished) + len(rest) > limits.RECORD_BYTES
            unfinished, is_first = _TOO_LONG if is_long else unfinished + rest, False
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged: {explain(error)}") from None
    if unfinished:
        yield [unfinished]


def _open(path: Path) -> io.BufferedReader:
    return open(sys.stdin.fileno(), "rb", closefd=False) if path == STANDARD_INPUT else path.open("rb")


def _contents(file: io.BufferedReader) -> Iterator[bytes]:
    with file:
        source: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        while data := source.read1(_BATCH):
            yield data


def _following(path: Path) -> Iterator[bytes]:
    while True:
        with path.open("rb") as file:
            is_replaced = False
            while not is_replaced:
                is_replaced = path.exists() and not os.path.samestat(os.fstat(file.fileno()), path.stat())
                while data := file.read(_BATCH):
                    yield data
                time.sleep(0 if is_replaced else 0.2)
