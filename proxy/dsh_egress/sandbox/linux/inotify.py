"""inotify(7), as far as we need it."""

import os
import struct
from pathlib import Path

from dsh_egress.sandbox.linux import kernel

OPENED = 0x20
CHANGED = 0x08 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800  # closed after writing, moved, created, deleted
_ADD_TO_MASK = 0x20000000
_HEADER = struct.Struct("iIII")


class Inotify:
    def __init__(self) -> None:
        self._descriptor = kernel.checked(kernel.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify")
        self._paths: dict[int, Path] = {}

    def fileno(self) -> int:
        return self._descriptor

    def watch(self, path: Path, events: int) -> None:
        """A path that is absent is passed over."""
        watch = kernel.libc.inotify_add_watch(self._descriptor, os.fsencode(path), events | _ADD_TO_MASK)
        if watch >= 0:
            self._paths[watch] = path

    def read(self) -> list[tuple[Path | None, int]]:
        """Each event's path and mask. The path is None if events were lost."""
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return []
        events, at = [], 0
        while at < len(data):
            watch, mask, _, size = _HEADER.unpack_from(data, at)
            at += _HEADER.size + size
            name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
            events.append((self._paths[watch] / name if watch in self._paths else None, mask))
        return events
