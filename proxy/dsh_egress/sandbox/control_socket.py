"""Where a run listens for the user's consoles: a Unix socket in its own directory, which no command can see into."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

NAME = "control"


def listen_in(directory: Path) -> socket.socket:
    with short_path(directory) as path:
        return socket.create_server(path, family=socket.AF_UNIX)


@contextlib.contextmanager
def short_path(directory: Path) -> Iterator[str]:
    """A socket's address holds only about a hundred bytes."""
    if sys.platform != "linux":
        yield str(directory / NAME)
        return
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{NAME}"
    finally:
        os.close(descriptor)


def is_the_user(peer: socket.socket) -> bool:
    """As opposed to another user, or a command that some run has confined. The directory keeps both out as well."""
    if sys.platform != "linux":
        return True
    pid, uid, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return uid == os.geteuid() and os.readlink(f"/proc/{pid}/ns/user") == os.readlink("/proc/self/ns/user")
    except OSError:
        return False
