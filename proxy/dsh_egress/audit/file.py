"""The audit file: private, appended to a whole line at a time, chained, and rotated by size.

Several processes may share it. While it cannot be written, records wait in memory and `writable` is
false, which makes the proxy refuse requests.
"""

import contextlib
import fcntl
import itertools
import os
import select
import stat
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from dsh_egress import diagnostics
from dsh_egress.audit.chain import Head, chained, head_of
from dsh_egress.files import try_lock
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits

STANDARD_OUTPUT = (Path("-"), Path("/dev/stdout"))
_FREE_BYTES = 256 * limits.KIB  # refuse while there is still room to record the requests under way
_BACKLOG_LINES = 50_000
_SLOW_READER_LINES = 1000  # a reader that is only a little behind refuses nothing
_LOCK_SECONDS = 0.002
_UNLOCKED_SECONDS = 1


def rotated(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


def with_rotated(path: Path) -> list[Path]:
    """The files of a log, newest first. During a rotation one of them may be named twice, but none is missed."""
    files = []
    for number in itertools.count():
        if rotated(path, number).exists():
            files.append(rotated(path, number))
        elif number >= limits.AUDIT_FILES and not rotated(path, number + 1).exists():
            break
    return files


class AuditFile:
    def __init__(self, path: Path, max_bytes: int | None, head_file: Path | None = None) -> None:
        """A pipe cannot be read back, so its last record is kept in `head_file`, where other workers find it."""
        self.path, self._max_bytes, self._head_file = path, max_bytes, head_file
        self.is_needed: Callable[[Path], bool] = lambda _: False
        """Whether rotation must keep this old file."""
        self._backlog: deque[bytes] = deque()
        self._unsent = b""
        self._head, self._size = Head(), -1
        self._locked_out_since: float | None = None
        self._trouble = ""
        try:
            self._open()
            os.write(self._fd, b"")
        except OSError as error:
            raise UserError(f"cannot write the audit log {path}: {error.strerror}") from None

    def append(self, line: bytes) -> None:
        if len(self._backlog) < _BACKLOG_LINES:  # beyond that they are all refusals for this very fault
            self._backlog.append(line)
        self._flush()

    def writable(self) -> bool:
        if self._backlog or self._unsent:
            self._flush()
        if self.is_regular and not self._backlog:
            disk = os.fstatvfs(self._fd)
            self._note("the disk is full" if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FREE_BYTES else "")
        return not self._trouble

    def finish(self, deadline: float) -> None:
        """At exit: give a slow reader, or another writer, time."""
        self._flush()
        while (self._backlog or self._unsent) and time.monotonic() < deadline:
            if self.is_regular and self._trouble:
                return
            time.sleep(0.01)
            self._flush()

    def reopen(self) -> None:
        """After the file has been renamed, and in a new worker, which needs a lock of its own."""
        old = {self._fd, self._tail}
        if self.is_regular:
            self._head = head_of(self._fd) or self._head
        if self.path in STANDARD_OUTPUT:  # it has no name, and may have been redirected since
            old.remove(self._fd)
            self._open_tail()
        else:
            self._open()
        for descriptor in old:
            os.close(descriptor)

    def _open(self) -> None:
        if self.path in STANDARD_OUTPUT:
            self._fd, self.is_regular = os.dup(1), False
        else:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            status = os.fstat(self._fd)
            self.is_regular, self._inode, self._size = stat.S_ISREG(status.st_mode), status.st_ino, -1
            if self.is_regular and status.st_mode & 0o077:
                os.fchmod(self._fd, 0o600)
        self._open_tail()

    def _open_tail(self) -> None:
        """The file that is locked, and that the last record is read from."""
        is_own = self.is_regular or not self._head_file
        self._tail = self._fd if is_own else os.open(self._head_file or "", os.O_RDWR | os.O_CREAT, 0o600)

    def _flush(self) -> None:
        try:
            while (self._backlog or self._unsent) and self._has_room() and self._lock():
                try:
                    self._write_to_file() if self.is_regular else self._write_to_pipe()
                finally:
                    fcntl.flock(self._tail, fcntl.LOCK_UN)
        except OSError as error:
            self._note(explain(error))
        else:
            if not self.is_regular and (not self._backlog or len(self._backlog) >= _SLOW_READER_LINES):
                self._note("nothing reads it" if self._backlog else "")

    def _lock(self) -> bool:
        """A confined command can hold the lock too. After a second, records are written without it."""
        if try_lock(self._tail, 0 if self._locked_out_since else _LOCK_SECONDS):
            self._locked_out_since = None
            return True
        self._locked_out_since = self._locked_out_since or time.monotonic()
        return time.monotonic() - self._locked_out_since > _UNLOCKED_SECONDS

    def _write_to_file(self) -> None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            status = None
        if not status or status.st_ino != self._inode:
            self.reopen()
        elif self._max_bytes is not None and status.st_size >= self._max_bytes:
            self._rotate()
        else:
            start = b""
            if status.st_size != self._size:  # another process has written
                self._head = head_of(self._fd) or self._head_before()
                is_torn = status.st_size and os.pread(self._fd, 1, status.st_size - 1) != b"\n"
                start = b"\n" if is_torn else b""  # or that line would swallow this record
            line, head = chained(self._backlog[0], self._head)
            if os.write(self._fd, start + line) < len(start + line) - 1:
                raise OSError("only part of a record was written")
            self._head, self._size = head, status.st_size + len(start + line)
            self._backlog.popleft()

    def _head_before(self) -> Head:
        """For a file with no record: the last of the file before it, or of the one that we wrote to before."""
        with contextlib.suppress(OSError), rotated(self.path, 1).open("rb") as file:
            return max(self._head, head_of(file.fileno()) or self._head)
        return self._head

    def _write_to_pipe(self) -> None:
        if not self._unsent:
            is_shared = self._tail != self._fd
            self._unsent, self._head = chained(
                self._backlog.popleft(), (is_shared and head_of(self._tail)) or self._head
            )
            if is_shared:
                os.ftruncate(self._tail, os.pwrite(self._tail, self._unsent, 0))
        self._unsent = self._unsent[os.write(self._fd, self._unsent) :]

    def _has_room(self) -> bool:
        """A write to a full pipe would stop the whole process."""
        if self.is_regular:
            return True
        poll = select.poll()
        poll.register(self._fd, select.POLLOUT)
        return bool(poll.poll(0))

    def _rotate(self) -> None:
        files = with_rotated(self.path)
        while len(files) > limits.AUDIT_FILES and not self.is_needed(files[-1]):
            files.pop().unlink()
        for file in reversed(files):
            file.replace(rotated(self.path, 1 if file == self.path else int(file.suffix[1:]) + 1))

    def _note(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            refusing = f"cannot write the audit log {self.path} ({trouble}): requests are refused until it can be"
            diagnostics.warning(refusing if trouble else "the audit log is being written again")
