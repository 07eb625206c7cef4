"""The audit file: private, appended to a whole line at a time, and rotated by size.

Several processes may share it. While it cannot be written, records wait in memory and `writable` is
false, which makes the proxy refuse requests.
"""

import contextlib
import os
import select
import stat
import time
from collections import deque
from pathlib import Path

from dsh_egress import diagnostics
from dsh_egress.files import locked
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits

_FREE_BYTES = 256 * limits.KIB  # refuse while there is still room to record the requests under way
_BACKLOG_LINES = 50_000
_STANDARD_OUTPUT = (Path("-"), Path("/dev/stdout"))
_SLOW_READER_LINES = 1000  # a reader that is only a little behind refuses nothing


def rotated(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


class AuditFile:
    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._backlog: deque[bytes] = deque()
        self._trouble = ""
        try:
            self._open()
            os.write(self._fd, b"")
        except OSError as error:
            raise UserError(f"cannot write the audit log {path}: {error.strerror}") from None

    def append(self, line: bytes) -> None:
        if len(self._backlog) < _BACKLOG_LINES:  # beyond that they are all refusals for this very fault
            self._backlog.append(line + b"\n")
        self._flush()

    def writable(self) -> bool:
        if self._backlog:
            self._flush()
        if self._regular and not self._backlog:
            disk = os.fstatvfs(self._fd)
            self._note("the disk is full" if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FREE_BYTES else "")
        return not self._trouble

    def finish(self, seconds: float) -> None:
        """At exit: give a slow reader time to take the records that wait."""
        deadline = time.monotonic() + seconds
        self._flush()
        while self._backlog and not self._regular and time.monotonic() < deadline:
            time.sleep(0.01)
            self._flush()

    def reopen(self) -> None:
        """After logrotate has renamed the file. Standard output has no name, and may have been redirected since."""
        if self.path in _STANDARD_OUTPUT:
            return
        old = self._fd
        self._open()
        os.close(old)

    def _open(self) -> None:
        if self.path in _STANDARD_OUTPUT:
            self._fd, self._regular = os.dup(1), False
            return
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        status = os.fstat(self._fd)
        self._regular = stat.S_ISREG(status.st_mode)
        if self._regular and status.st_mode & 0o077:
            os.fchmod(self._fd, 0o600)
        if self._regular and status.st_size and os.pread(self._fd, 1, status.st_size - 1) != b"\n":
            os.write(self._fd, b"\n")  # a torn line must not swallow the next record

    def _flush(self) -> None:
        try:
            while self._backlog:
                line = self._backlog[0]
                if self._regular:
                    self._keep_current()
                elif not self._has_room():
                    if len(self._backlog) >= _SLOW_READER_LINES:
                        self._note("nothing reads it")
                    return
                written = os.write(self._fd, line)
                if written < len(line):
                    self._backlog[0] = b"\n" + line.lstrip(b"\n") if self._regular else line[written:]
                    raise OSError("only part of a record was written")
                self._backlog.popleft()
        except OSError as error:
            self._note(explain(error))
        else:
            if not self._regular:
                self._note("")

    def _has_room(self) -> bool:
        """A write to a full pipe would stop the whole process. One that has room takes a record whole."""
        poll = select.poll()
        poll.register(self._fd, select.POLLOUT)
        return bool(poll.poll(0))

    def _keep_current(self) -> None:
        """Rotate a full file, and reopen one that another process has rotated or deleted."""
        status = os.fstat(self._fd)
        full = self._max_bytes is not None and status.st_size >= self._max_bytes
        if status.st_nlink and not full:
            return
        with locked(self.path.parent):
            if full and self.path.exists() and os.path.samestat(status, self.path.stat()):
                for number in range(limits.AUDIT_FILES, 0, -1):
                    with contextlib.suppress(FileNotFoundError):
                        rotated(self.path, number - 1).replace(rotated(self.path, number))
            self.reopen()

    def _note(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            refusing = f"cannot write the audit log {self.path} ({trouble}): requests are refused until it can be"
            diagnostics.warning(refusing if trouble else "the audit log is being written again")
