"""The command's view of the file system: the host's, less its sockets, with our own files read-only."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.config.settings import INSIDE_RUN
from dsh_egress.sandbox.linux import kernel

RUN = Path("/run")
OWN = INSIDE_RUN
_TERMINALS = Path("/dev/pts")


@dataclass(frozen=True)
class View:
    private: list[Path]
    """Directories that start empty."""
    kept: list[Path]
    """What stays reachable inside those."""
    masked: set[Path]
    read_only: list[Path]
    writable: list[Path]
    """Exceptions inside those."""
    replaced: Mapping[Path, bytes]
    own_files: Mapping[str, bytes]
    own_sockets: Mapping[str, Path]


def private_directories(environ: Mapping[str, str]) -> list[Path]:
    named = {Path(name).resolve() for name in ("/run", "/var/run", environ.get("XDG_RUNTIME_DIR")) if name}
    # Some set XDG_RUNTIME_DIR to a place that the command must go on sharing.
    return sorted(p for p in named if p.is_dir() and p != Path("/tmp") and not Path.home().is_relative_to(p))


def build(view: View) -> None:
    """Runs in the new mount namespace, with all capabilities."""
    kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_SLAVE)
    sockets = {name: os.open(path, os.O_PATH) for name, path in view.own_sockets.items()}
    _empty(view)
    _hide_other_terminals()
    OWN.mkdir()
    kernel.mount("tmpfs", OWN, "tmpfs", options="mode=755")
    protected = [path for path in view.read_only if path.exists()]
    _pin({part for path in view.read_only for part in _components(path)})
    for path in view.writable:
        kernel.bind(path, path)
    for path in protected:
        kernel.bind_read_only(path, path)
    for path in view.masked:
        try:
            kernel.bind_read_only(OWN / ".empty", path) if path.is_dir() else kernel.bind(os.devnull, path)
        except FileNotFoundError:
            continue  # it closed in the meantime
    for name, data in view.own_files.items():
        (OWN / name).write_bytes(data)
    for name, descriptor in sockets.items():
        (OWN / name).touch()
        kernel.bind(f"/proc/self/fd/{descriptor}", OWN / name)
        os.close(descriptor)
    for number, (path, data) in enumerate(view.replaced.items()):
        if not path.exists() and any(map(path.is_relative_to, view.private)):  # resolv.conf often links into /run
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        if path.exists():
            copy = OWN / f".{number}"
            copy.write_bytes(data)
            copy.chmod(0o644)
            kernel.bind_read_only(copy, path)
    kernel.mount("", OWN, flags=kernel.MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY)


def _hide_other_terminals() -> None:
    """Writing to a terminal can make it reply, and the reply would be read there as typing."""
    if not os.path.ismount(_TERMINALS):
        return
    with contextlib.suppress(OSError, StopIteration):  # programs look for their terminal's name, and find it there
        kernel.bind(os.ttyname(next(filter(os.isatty, range(3)))), Path("/dev/console"))
    kernel.mount("devpts", _TERMINALS, "devpts", kernel.MS_NOSUID | kernel.MS_NOEXEC, "newinstance,ptmxmode=666")


def finish() -> None:
    """Runs as the first process of the new PID namespace."""
    kernel.mount("proc", "/proc", "proc", kernel.MS_NOSUID | kernel.MS_NODEV | kernel.MS_NOEXEC)
    if os.geteuid() == 0:  # these check only the uid, and can make the kernel run a program outside
        for path in filter(Path.exists, map(Path, ("/proc/sys", "/proc/sysrq-trigger", "/sys"))):
            kernel.bind_read_only(path, path)


def _empty(view: View) -> None:
    links = {path: os.readlink(path) for path in RUN.iterdir() if path.is_symlink()}  # NixOS runs from these
    kept = {path: os.open(path, os.O_PATH) for path in view.kept if any(map(path.is_relative_to, view.private))}
    for directory in view.private:
        directory.mkdir(parents=True, exist_ok=True)
        kernel.mount("tmpfs", directory, "tmpfs", options="mode=755" if directory == RUN else "mode=700")
    (RUN / "lock").mkdir()  # /var/lock points here
    for path, target in links.items():
        if not os.path.lexists(path):
            path.symlink_to(target)
    for path, descriptor in sorted(kept.items()):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # gpg wants its socket's directory private
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            path.mkdir(exist_ok=True)
        elif not path.exists():
            path.touch()
        kernel.bind(f"/proc/self/fd/{descriptor}", path)
        os.close(descriptor)


def _components(path: Path, depth: int = 0) -> Iterator[Path]:
    """Every directory entry that the kernel passes on the way to `path`, links included."""
    for part in (path, *path.parents[:-1]):
        entry = part.parent.resolve() / part.name
        if part.name != ".." and os.path.lexists(entry):
            yield entry
            if entry.is_symlink() and depth < 40:
                yield from _components(entry.parent / os.readlink(entry), depth + 1)


def _pin(entries: set[Path]) -> None:
    """Make entries impossible to rename or remove.

    That holds for whatever is a mount point anywhere in the namespace. The mounts go into a hidden copy of
    the tree: in the visible one they would split the home directory into file systems, and break the hard
    links that pnpm and uv make.
    """
    hidden, nothing = OWN / ".pins", OWN / ".empty"
    hidden.mkdir()
    nothing.mkdir()
    kernel.bind("/", hidden)
    for entry in sorted(entries, reverse=True):  # children first
        descriptor = os.open(hidden / entry.relative_to("/"), os.O_PATH | os.O_NOFOLLOW)
        source = nothing if stat.S_ISDIR(os.fstat(descriptor).st_mode) else os.devnull
        kernel.mount(source, f"/proc/self/fd/{descriptor}", flags=kernel.MS_BIND)
        os.close(descriptor)
    kernel.mount("tmpfs", hidden, "tmpfs", options="mode=755")
    for entry in Path("/").iterdir():  # Codex's sandbox finds the copy in the mount table, and needs its paths to exist
        (hidden / entry.name).symlink_to(os.path.relpath(entry, hidden))
    kernel.mount("", hidden, flags=kernel.MS_REMOUNT | kernel.MS_BIND | kernel.MS_RDONLY)
