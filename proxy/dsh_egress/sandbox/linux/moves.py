"""Undoes renames that would loosen the next run.

Mounts pin our directories, but only within their own mount namespace. A process that builds another can move
one aside and plant its own, or move a credential store to where the next run would not look for it.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path

from dsh_egress.config.accepted import Accepted
from dsh_egress.messages import say


class Moves:
    def __init__(self, own_directories: list[Path], state_dir: Path) -> None:
        self._own = {path: os.open(path, os.O_PATH) for path in own_directories if path.is_dir()}
        self._state_dir = state_dir
        self._stores: dict[int, Path] = {}
        self._identities: set[tuple[int, int]] = set()

    @property
    def paths(self) -> list[Path]:
        return list(self._own)

    def follow(self, stores: Collection[Path]) -> None:
        for descriptor in [descriptor for descriptor in self._stores if not os.fstat(descriptor).st_nlink]:
            status = os.fstat(descriptor)
            self._identities.discard((status.st_dev, status.st_ino))
            del self._stores[descriptor]
            os.close(descriptor)
        for path in stores:
            with contextlib.suppress(OSError):
                status = path.stat()
                if (status.st_dev, status.st_ino) not in self._identities:
                    self._identities.add((status.st_dev, status.st_ino))
                    self._stores[os.open(path, os.O_PATH)] = path

    def displaced(self) -> list[Path]:
        """Those of our directories that are no longer the ones that were protected."""
        return [path for path, descriptor in self._own.items() if not _leads_to(path, descriptor)]

    def restore(self, unmount: Callable[[Path], None]) -> None:
        """Once the command has ended. Nothing is deleted."""
        for path in self.displaced():
            original = _current_path(self._own[path])
            for pinned in filter(None, [Path("/run"), original]):  # a mount point cannot be moved
                unmount(pinned)
            for parent in reversed(path.parents):
                if os.path.lexists(parent) and not parent.is_dir():
                    _set_aside(parent)
                elif parent.is_dir() and parent.stat().st_uid == os.geteuid() and not os.access(parent, os.W_OK):
                    parent.chmod(0o700)
            if os.path.lexists(path):
                if original and original.is_relative_to(path):
                    original = _set_aside(path) / original.relative_to(path)
                else:
                    _set_aside(path)
            if original:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(original, path)
                say(f"{path} was moved or replaced while the command ran, and is back as it was")

    def note_moved_stores(self) -> None:
        """Later runs hide them where they are now."""
        for descriptor, path in list(self._stores.items()):
            if (now := _current_path(descriptor)) and now != path:
                Accepted(self._state_dir).note("moved", now)
                self._stores[descriptor] = now


def _leads_to(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def _current_path(descriptor: int) -> Path | None:
    return Path(os.readlink(f"/proc/self/fd/{descriptor}")) if os.fstat(descriptor).st_nlink else None


def _set_aside(path: Path) -> Path:
    aside = path.rename(path.with_name(f"{path.name}.not-accepted-{time.time_ns()}"))
    say(f"what was put at {path} is now {aside}")
    return aside
