"""The socket that the command is given as SSH_AUTH_SOCK. It exists before the proxy does."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.config.startup import Startup
from dsh_egress.sandbox.run_directory import RunDirectory
from dsh_egress.secrets.inventory import Treatment


@dataclass(frozen=True)
class SshSocket:
    listener: socket.socket
    path: Path
    keys: list[Path]
    directory: RunDirectory
    users_agent: Path | None

    @classmethod
    def if_needed(cls, startup: Startup, directory: RunDirectory) -> "SshSocket | None":
        keys = [
            file.real
            for file in startup.secrets.files.values()
            if file.found.store == "ssh" and file.treatment is Treatment.SWAPPED and file.found.secrets
        ]
        if not keys:
            return None
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(short_path(directory, "ssh-agent"))
        listener.listen()
        users_agent = Path(os.environ.get("SSH_AUTH_SOCK") or os.devnull).resolve()
        is_shared = users_agent in [path.resolve() for path in startup.settings.share_socket]
        keys = list(dict.fromkeys(keys))
        return cls(listener, directory.path / "ssh-agent", keys, directory, users_agent if is_shared else None)


def short_path(directory: RunDirectory, name: str) -> str:
    """A socket's path is limited to about 100 bytes."""
    return f"/proc/self/fd/{directory.descriptor}/{name}" if sys.platform == "linux" else str(directory.path / name)
