"""Writes that a crash cannot tear, and reads that a link cannot redirect."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

_SEARCH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_LOCK_SECONDS = 10

type Fingerprint = tuple[int, int, int]


def fingerprint(path: Path) -> Fingerprint | None:
    """It changes when the file does. None unless it is a regular file that we can reach. Links are followed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None


def try_lock(descriptor: int, seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0001
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.02))


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file whole. Callers that can race hold `locked` on its directory."""
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Create a private directory if it is absent, and keep our other processes out of it.

    A confined command can take the lock too. So that it cannot stop a reload, we wait only so long, and then go on.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try_lock(descriptor, _LOCK_SECONDS)
        yield
    finally:
        os.close(descriptor)


def open_without_links(path: str | Path, flags: int) -> int:
    """Open an absolute path on which no part is a link, so that a command cannot lead us to another file."""
    *directories, name = Path(path).parts
    descriptor = None
    try:
        for directory in directories:
            parent, descriptor = descriptor, os.open(directory, _SEARCH | os.O_NOFOLLOW, dir_fd=descriptor)
            if parent is not None:
                os.close(parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)
