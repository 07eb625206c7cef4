"""The other paths that lead to a file: through a second mount of its file system, or a hard link."""

import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.messages import say
from dsh_egress.secrets.findings import shown_path

_SEARCH_SECONDS = 3


@dataclass(frozen=True)
class Mount:
    device: str
    root: str
    """The directory of the file system that is mounted."""
    point: str


def read_mounts() -> list[Mount]:
    def path(field: str) -> str:
        return re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), field)

    lines = [line.split(" ") for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()]
    return [Mount(fields[2], path(fields[3]), path(fields[4])) for fields in lines]


def through_mounts(real: Path, mounts: list[Mount]) -> list[Path]:
    """Where else this path, or a part of what is beneath it, is mounted."""
    holding = [mount for mount in mounts if _within(str(real), mount.point)]
    if not holding:
        return []
    own = max(reversed(holding), key=lambda mount: len(mount.point))
    in_file_system = _moved(str(real), own.point, own.root)
    found = []
    for mount in mounts:
        if mount.device == own.device and mount is not own:
            if _within(in_file_system, mount.root):
                other = _moved(in_file_system, mount.root, mount.point)
                found += [other] if _same_file(other, real) else []
            elif _within(mount.root, in_file_system):
                found.append(mount.point)
    return [Path(other) for other in dict.fromkeys(found) if not _within(other, str(real))]


def hard_links(files: Collection[Path]) -> dict[Path, Path]:
    """Other names of these files, each with its file. Nothing lists them, so likely places are searched."""
    wanted = {(status := path.stat()).st_ino: (path, status) for path in files}
    missing = sum(status.st_nlink for _, status in wanted.values())
    found: dict[Path, Path] = {}
    waiting = [Path("/var/tmp"), Path("/tmp"), Path.cwd(), Path.home().resolve(), *(path.parent for path in files)]
    seen, deadline = set(), time.monotonic() + _SEARCH_SECONDS
    while waiting and missing > len(found) and time.monotonic() < deadline:
        if (directory := waiting.pop()) in seen:
            continue
        seen.add(directory)
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting.insert(0, Path(entry))
                    elif entry.inode() in wanted and _same_file(entry.path, wanted[entry.inode()][0]):
                        found[Path(entry)] = wanted[entry.inode()][0]
        except OSError:
            continue
    for path, status in wanted.values():
        if list(found.values()).count(path) < status.st_nlink:
            say(f"{shown_path(path)} has a hard link that was not found, and through which the command could read it")
    return found


def _within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def _same_file(one: str, other: Path) -> bool:
    try:
        return os.path.samestat(os.lstat(one), os.lstat(other))
    except OSError:
        return False
