"""Keeps the user's secrets out of the command's view of the file system, for as long as it runs.

This runs in the process that owns the namespaces. Its own paths lead to the host's files, and `Inside` gives it
the command's. A path needs a mask whenever the command would find the host's own file there.
"""

import contextlib
import os
import signal
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.messages import say
from dsh_egress.sandbox.linux import inotify, kernel, nss, other_paths
from dsh_egress.sandbox.mirror import Mirror
from dsh_egress.secrets.findings import shown_path
from dsh_egress.secrets.inventory import OTHER, CredentialFile, Inventory, Treatment
from dsh_egress.secrets.stores import Store

SUBSTITUTES = "substitutes"
"""In the state directory. A hidden directory is replaced by one of these, so what a tool writes there is kept."""
_NOTE = "# dsh-egress hides this from the command. The user can show it with: dsh-egress run --show-secret {}\n"


@dataclass(frozen=True)
class Inside:
    """Descriptors in the command's mount namespace, opened before anything was mounted over them."""

    root: int
    state_dir: int

    def path(self, path: Path) -> Path:
        return Path(f"/proc/self/fd/{self.root}{path}")


class Masks:
    def __init__(
        self, inventory: Inventory, mirrors: list[Mirror], state_dir: Path, work: Path, sockets: list[Path]
    ) -> None:
        """`work` is this run's directory in the state directory, and `sockets` are those that are shared."""
        self._inventory, self._mirrors, self._sockets = inventory, mirrors, sockets
        self._state_dir, self._work = state_dir.resolve(), work
        self._mounts = other_paths.read_mounts()
        self._sources: dict[Path, Path] = {}  # a real path -> what is mounted over it
        self._copies: dict[Path, bytes] = {}
        self._links: dict[Path, Path] = {}
        self._notes: dict[Path, tuple[Path, str]] = {}  # a file whose opening shows that a store was wanted
        self._watched: set[Path] = set()
        self._is_running = False
        self.guarded: set[Path] = set()
        """The real paths of all that holds a secret."""

    def start(self, inside: Inside, events: inotify.Inotify) -> None:
        self._inside, self._events = inside, events
        self._beneath = {mirror: os.open(inside.path(mirror.real), os.O_PATH) for mirror in self._reachable_mirrors()}
        for mirror in self._beneath:
            kernel.bind(self._source(mirror.copy), inside.path(mirror.real))
            events.watch(mirror.copy, inotify.CHANGED)
        self.refresh()
        for mirror in self._beneath:
            for other in other_paths.through_mounts(mirror.real, self._mounts):
                if _is_same(other, mirror.real) and inside.path(other).is_dir():
                    kernel.bind(inside.path(mirror.real), inside.path(other))
        self._is_running = True

    def concerns(self, path: Path) -> bool:
        """Whether a change there calls for `refresh`."""
        in_mirror = any(path.parent in (mirror.real, mirror.copy) for mirror in self._mirrors)
        return in_mirror or path in self._watched or path.parent.parent == Path.home() / ".ssh"

    def opened(self, path: Path) -> None:
        if note := self._notes.get(path):
            real, name = note
            self._notes = {path: note for path, note in self._notes.items() if note[1] != name}
            say(
                f"the command looked for {shown_path(real)}, which is hidden. To show it, run with --show-secret {name}"
            )

    def remount(self) -> None:
        """The quick part of `refresh`. The kernel drops a mount when the host replaces the file beneath it."""
        uncovered = []
        for real, source in self._sources.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if _is_same(self._inside.path(real), real):
                    mount = kernel.bind if source.is_dir() or source == Path(os.devnull) else kernel.bind_read_only
                    mount(self._source(source), self._inside.path(real))
                    uncovered.append(real)
        if uncovered and self._is_running:
            _end_processes_that_see(uncovered)

    def refresh(self) -> None:
        for mirror in self._beneath:
            mirror.save()
        self._watch()  # first, so that a change from here on is an event
        hidden = self._inventory.hidden()
        files = self._inventory.files(hidden)
        by_directory = {path.parent.resolve() / path.name: file for path, file in files.items()}
        for mirror, beneath in self._beneath.items():
            self._pass_through(mirror, beneath)
            mirror.show(by_directory, hidden)
        masked = [file for file in files.values() if file.treatment is not Treatment.UNTOUCHED]
        sources = {file.real: self._copy_of(file) for file in masked}
        sources |= {real: self._substitute(real, store) for real, store in hidden.items()}
        self.guarded = set(sources)
        inside_hidden = [file.real for file in files.values() if any(map(file.real.is_relative_to, hidden))]
        for link, real in self._hard_links([*sources, *inside_hidden]).items():
            sources.setdefault(link, sources.get(real, Path(os.devnull)))
        for real, source in list(sources.items()):
            sources |= dict.fromkeys(other_paths.through_mounts(real, self._mounts), source)
            self._watch_path(real)
        self._sources = sources
        self.remount()

    def _reachable_mirrors(self) -> list[Mirror]:
        return [mirror for mirror in self._mirrors if self._inside.path(mirror.real).is_dir()]

    def _source(self, path: Path) -> Path:
        """A mount's source must be in the same namespace as its target."""
        if path.is_relative_to(self._state_dir):
            return Path(f"/proc/self/fd/{self._inside.state_dir}") / path.relative_to(self._state_dir)
        return self._inside.path(path)

    def _pass_through(self, mirror: Mirror, beneath: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # the host has removed it
            for entry in mirror.to_pass_through(self._sockets):
                point = mirror.copy / entry.name
                if not os.path.lexists(point):  # else the command has made its own
                    point.mkdir() if entry.is_dir() else os.mknod(point)
                    kernel.bind(f"/proc/self/fd/{beneath}/{entry.name}", self._inside.path(Path(entry)))
                mirror.passed_through.add(entry.name)

    def _copy_of(self, file: CredentialFile) -> Path:
        if file.treatment is Treatment.HIDDEN:
            return self._write(file.real, _NOTE.format(file.found.store).encode())
        return self._write(file.real, file.copy)

    def _write(self, real: Path, data: bytes) -> Path:
        """In place, so that mounts of it stay."""
        if real not in self._copies:
            self._copies[real] = b"\0"
        copy = self._work / f"copy-{list(self._copies).index(real)}"
        if self._copies[real] != data:
            self._copies[real] = data
            copy.touch(0o600)
            copy.write_bytes(data)
        return copy

    def _substitute(self, real: Path, store: Store) -> Path:
        note = _NOTE.format(store.name).encode()
        if real in self._sources and (real.is_dir() == self._sources[real].is_dir()):
            return self._sources[real] if real not in self._copies else self._write(real, note)
        if real == nss.users_directory().resolve() and (self._work / nss.DIRECTORY).is_dir():
            return self._work / nss.DIRECTORY
        if real.is_dir():
            source = self._state_dir / SUBSTITUTES / str(real).replace("/", "%")[-200:]
            source.mkdir(mode=0o700, parents=True, exist_ok=True)
            notes = [source / name for name in store.opened]
            for path in notes:
                with contextlib.suppress(FileExistsError), path.open("xb") as file:
                    file.write(note)
        elif store.name == "history":
            return Path(os.devnull)
        else:
            source = self._write(real, note)
            notes = [source] if store.name != OTHER and not store.swapped else []
        for path in notes:
            self._notes[path] = real, store.name
            self._events.watch(path, inotify.OPENED)
        return source

    def _hard_links(self, paths: list[Path]) -> dict[Path, Path]:
        linked = [path for path in paths if _is_linked(path) and path not in self._links.values()]
        if linked:
            self._links |= {path: path for path in linked} | other_paths.hard_links(linked)
        return self._links

    def _watch(self) -> None:
        for store in self._inventory.guarded:
            for path in (*store.hidden, *store.swapped):
                self._watch_path(path)

    def _watch_path(self, path: Path) -> None:
        """Each directory on the way, since the path may not exist yet."""
        while path not in self._watched and path != path.parent:
            self._watched.add(path)
            self._events.watch(path.parent, inotify.CHANGED)
            path = path.parent

    def is_new_store(self, path: Path) -> bool:
        """Whether something has appeared that must be masked at once. It may be a directory on the way to a store."""
        if (
            path not in self._watched
            or path in self._sources
            or any(path.parent == each.real for each in self._beneath)
        ):
            return False
        for directory in {watched.parent for watched in self._watched if watched.parent.is_relative_to(path)}:
            self._events.watch(directory, inotify.CHANGED)
        return True


def _is_same(one: Path, other: Path) -> bool:
    return os.path.samestat(one.lstat(), other.lstat())


def _is_linked(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 1


def _end_processes_that_see(paths: list[Path]) -> None:
    """A new mount does not reach a nested mount namespace that has made itself private."""
    for pid in _processes_inside():
        for real in paths:
            with contextlib.suppress(OSError):
                if _is_same(Path(f"/proc/{pid}/root{real}"), real):
                    os.kill(pid, signal.SIGKILL)
                    say(f"{shown_path(real)} changed and could not be hidden again from a process, which was ended")


def _processes_inside() -> Iterator[int]:
    """All of them descend from this one."""
    waiting = [os.getpid()]
    while waiting:
        for listing in Path(f"/proc/{waiting.pop()}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                children = [int(child) for child in listing.read_text().split()]
                waiting += children
                yield from children
