"""Finds the host's Unix sockets. A network namespace hides abstract ones, but not those with a path."""

import contextlib
import os
import socket
from pathlib import Path

from dsh_egress.sandbox.linux.other_paths import read_mounts


def find(skip: list[Path]) -> set[Path]:
    """Real paths of the sockets, except those under `skip`."""
    paths = {path for path, _ in _bound(os.fsdecode(Path("/proc/net/unix").read_bytes()))}
    relative = {path for path in paths if not path.is_absolute()}
    if relative:  # to their server's working directory
        paths = paths - relative | {cwd / path for cwd in _working_directories() for path in relative}
    found = set(_mounted_alone())
    # The kernel lists the name that was bound. ssh, for one, then renames it, so its neighbours count too.
    for directory in {Path(os.path.realpath(path.parent)) for path in paths}:
        if not any(map(directory.is_relative_to, skip)):
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                found |= {Path(e.path) for e in entries if not (e.is_symlink() or e.is_dir() or e.is_file())}
    found |= {Path(os.path.realpath(path)) for path in paths}  # a directory may be searchable but not readable
    return {path for path in found if not any(map(path.is_relative_to, skip)) and _is_socket(path)}


def find_new(table: int, datagrams_only: bool) -> set[Path]:
    """For a command that is running, whose own sockets may be neighbours of the host's. `table` is /proc/net/unix."""
    with open(table, "rb", closefd=False) as file:
        file.seek(0)
        bound = _bound(os.fsdecode(file.read()))
    paths = {path for path, is_datagram in bound if path.is_absolute() and (is_datagram or not datagrams_only)}
    return {Path(os.path.realpath(path)) for path in paths if _is_socket(path)}


def _bound(table: str) -> set[tuple[Path, bool]]:
    """Each path, and whether it is a datagram socket's."""
    rows = [fields for line in table.split("\n")[1:] if len(fields := line.split(None, 7)) == 8]
    return {(Path(row[7]), int(row[4], 16) == socket.SOCK_DGRAM) for row in rows if not row[7].startswith("@")}


def _is_socket(path: Path) -> bool:
    try:
        return path.is_socket()
    except OSError:
        return False


def _working_directories() -> set[Path]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found.add(Path(os.readlink(f"/proc/{pid}/cwd")))
    return found


def _mounted_alone() -> list[Path]:
    """Startup of a file system that are mounted by themselves, as a socket handed to a container is."""
    return [Path(mount.point) for mount in read_mounts() if mount.root != "/"]
