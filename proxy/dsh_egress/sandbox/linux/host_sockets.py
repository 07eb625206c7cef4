"""Finds the host's Unix sockets. A network namespace hides abstract ones, but not those with a path."""

import contextlib
import os
import re
from pathlib import Path


def find(skip: list[Path]) -> set[Path]:
    """Real paths of the sockets, except those under `skip`."""
    table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    names = {fields[7] for line in table.split("\n")[1:] if len(fields := line.split(None, 7)) == 8}
    paths = {Path(name) for name in names if not name.startswith("@")}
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
    mounts = [line.split(" ") for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()]
    return [Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), fields[4])) for fields in mounts if fields[3] != "/"]
