"""Who may use the console's page: this user's browser, on a page of ours, with the token."""

import fcntl
import json
import os
import secrets
import socket
import sys
from pathlib import Path

from dsh_egress.sandbox.run_directory import RUNS

_FILE = "console.json"
_LOOPBACK = "0100007F"


class Address:
    """The port and token. They are kept where no command can read, so that an open page outlives a restart."""

    def __init__(self, state_dir: Path) -> None:
        (state_dir / RUNS).mkdir(0o700, parents=True, exist_ok=True)
        self._file = open(os.open(state_dir / RUNS / _FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+")  # noqa: SIM115
        try:
            self.port, self.token = json.load(self._file)
        except ValueError:
            self.port, self.token = 0, ""

    @property
    def url(self) -> str:
        """A fragment is never sent, so it reaches no server and no Referer."""
        return f"http://127.0.0.1:{self.port}/#{self.token}"

    def listen(self) -> socket.socket | None:
        """None if a console is running already."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        try:
            listener = socket.create_server(("127.0.0.1", self.port if sys.platform == "linux" else 0))
        except OSError:
            listener = socket.create_server(("127.0.0.1", 0))
        if listener.getsockname()[1] != self.port:
            self.port, self.token = listener.getsockname()[1], secrets.token_urlsafe(32)
            self._file.seek(0)
            self._file.truncate()
            json.dump([self.port, self.token], self._file)
            self._file.flush()
        return listener


def is_this_user(peer_port: int, own_port: int) -> bool:
    """By who owns the other end. Another user may have seen the token in a browser's arguments."""
    if sys.platform != "linux":
        return True
    ends = [f"{_LOOPBACK}:{peer_port:04X}", f"{_LOOPBACK}:{own_port:04X}"]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1:3] == ends and row[3] == "01" and int(row[7]) == os.geteuid() for row in rows)
