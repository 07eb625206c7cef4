"""Who and where a proxy's records come from."""

import contextlib
import re
import socket
from datetime import UTC, datetime
from pathlib import Path

from dsh_egress.model.record import RecordOrigin

_LONGEST = 256
_CONFIG_BYTES = 1 << 16
_REMOTE = re.compile(r'(?ms)^\[remote "origin"\][^\[]*?^[ \t]*+url[ \t]*+=[ \t]*+(\S+)')
_HOST_AND_PATH = re.compile(r"(?:[\w+]+://)?(?:[^/]*@)?([\w.-]+)(?::\d+)?[:/]+([\w./~-]+?)(?:\.git)?/?")


def origin_of_server() -> RecordOrigin:
    return RecordOrigin(socket.gethostname())


def origin_of_run(user: str, project: Path) -> RecordOrigin:
    run, directory = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}", str(project).encode(errors="replace").decode()
    return RecordOrigin(socket.gethostname(), run, user, directory[-_LONGEST:], _repository(project))


def _repository(project: Path) -> str | None:
    """Its `origin`, as host/path and with no login. git is not run, since the repository can configure that."""
    with contextlib.suppress(OSError):
        directory = project / ".git"
        if directory.is_file():  # a worktree or a submodule
            directory = project / _start_of(directory).removeprefix("gitdir:").strip()
            directory /= _start_of(directory / "commondir").strip()
        if (remote := _REMOTE.search(_start_of(directory / "config"))) and len(remote[1]) <= 4 * _LONGEST:
            parts = _HOST_AND_PATH.fullmatch(remote[1])
            return parts and f"{parts[1]}/{parts[2]}"[:_LONGEST]
    return None


def _start_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_CONFIG_BYTES).replace("\0", "")
