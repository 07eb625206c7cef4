"""Delivers the log to one sink, at least once, from a thread of its own.

How far it has got is kept in the state directory, so whichever process is running goes on from there. A file is known
by its first line, since rotation changes its name.
"""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dsh_egress import diagnostics
from dsh_egress.audit.file import with_rotated
from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError, explain, locate
from dsh_egress.model import limits

type Send = Callable[[list[bytes]], None]
"""It returns once the receiver has all of these lines, and raises UserError or OSError otherwise."""

_FORMAT = 1
_BATCH_BYTES = 256 * limits.KIB
_LOOK_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 15


class _Place(NamedTuple):
    file: str = ""
    """Empty for the start of the oldest."""
    offset: int = 0


class Delivery:
    def __init__(self, name: str, send: Send, log: Path, directory: Path) -> None:
        """A new sink gets the records from now on."""
        self._name, self.send, self._log = name, send, log
        self._stored = directory / hashlib.sha256(f"{name} {log}".encode()).hexdigest()[:32] / "place.json"
        self.backlog_bytes = 0
        self._trouble = ""
        self._stopping = threading.Event()
        if not self._stored.exists():
            with locked(self._stored.parent), log.open("rb") as file:
                if not self._stored.exists():
                    self._store(_Place(_identity(file), os.fstat(file.fileno()).st_size))
        self._thread = threading.Thread(target=self._run, name="sink", daemon=True)
        self._thread.start()

    def needs(self, oldest: Path) -> bool:
        with oldest.open("rb") as file:
            return self._place().file in ("", _identity(file))

    def stop(self) -> None:
        """After one more try."""
        self._stopping.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive() or self._trouble:
            diagnostics.warning(f"some records have not reached {self._name} yet; the next start delivers them")

    def _run(self) -> None:
        pause, due = _LOOK_SECONDS, 0.0
        while True:
            is_last = self._stopping.is_set()
            try:
                self._measure()
                if is_last or time.monotonic() >= due:
                    while self.backlog_bytes and self._deliver_some():
                        self._measure()
                    pause = _LOOK_SECONDS
                    self._note("")
            except Exception as error:
                self._note(explain(error) if isinstance(error, UserError | OSError) else locate(error))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                due = time.monotonic() + pause
            if is_last:
                return
            self._stopping.wait(_LOOK_SECONDS)

    def _measure(self) -> None:
        with self._undelivered() as files:
            self.backlog_bytes = sum(os.fstat(file.fileno()).st_size - file.tell() for file in files)

    def _deliver_some(self) -> bool:
        with locked(self._stored.parent), self._undelivered() as files:
            for file in files:
                start, data = file.tell(), file.read(_BATCH_BYTES)
                whole = data[: data.rfind(b"\n") + 1] or (data if len(data) == _BATCH_BYTES else b"")
                if whole:
                    self.send(whole.splitlines())
                    self._store(_Place(_identity(file), start + len(whole)))
                    return True
        return False

    @contextlib.contextmanager
    def _undelivered(self) -> Iterator[list[BinaryIO]]:
        """Oldest first, each at its first byte that is still to go."""
        place, files, inodes = self._place(), dict[str, BinaryIO](), set[int]()
        with contextlib.ExitStack() as opened:
            for path in with_rotated(self._log):  # newest first, so a file that is rotated meanwhile is met later
                with contextlib.suppress(FileNotFoundError):
                    file = opened.enter_context(path.open("rb"))
                    inodes.add(os.fstat(file.fileno()).st_ino)
                    if files.setdefault(identity := _identity(file), file) is file and identity == place.file != "":
                        file.seek(place.offset)
                        break
            else:
                if len(with_rotated(self._log)) != len(inodes):  # a rotation has moved the one that we need
                    files.clear()
            yield list(reversed(files.values()))

    def _place(self) -> _Place:
        try:
            stored = json.loads(self._stored.read_bytes())
            return _Place(stored["file"], int(stored["offset"]))
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return _Place()

    def _store(self, place: _Place) -> None:
        write_atomically(self._stored, json.dumps({"format": _FORMAT} | place._asdict()).encode())

    def _note(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            waiting = f"cannot deliver records to {self._name} ({trouble}); they wait in the log"
            diagnostics.warning(waiting if trouble else f"records are reaching {self._name} again")


def _identity(file: BinaryIO) -> str:
    """Empty until it has a whole line."""
    first, newline, _ = os.pread(file.fileno(), 16 * limits.KIB, 0).partition(b"\n")
    return hashlib.sha256(first).hexdigest() if newline or len(first) == 16 * limits.KIB else ""
