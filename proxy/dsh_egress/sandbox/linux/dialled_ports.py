"""Follows the TCP ports that the command dials, so that none is closed in silence.

For another machine, a listener is opened at the gateway and handed to the proxy, which judges the connection.
On loopback the command's own server comes first. If it has none and the host has one, a granted port leads to the
proxy; any other stays closed, as a program that looks for a free port expects, and the proxy is told of the attempt.
"""

import contextlib
import mmap
import os
import re
import socket
import time
from collections.abc import Iterable

from dsh_egress.sandbox.linux.network import Namespace

MOST_LISTENERS = 512
_LOOK_SECONDS = 0.05
_REPEAT_SECONDS = 5
_LISTENING = re.compile(rb"(?m)^ *\d+: \w+:(\w{4}) \w+:0000 0A")


class PortChannel:
    """Between the process that owns the namespaces and the proxy. It is made before either."""

    def __init__(self) -> None:
        self._granted = mmap.mmap(-1, 1 << 16)  # a byte for each port; that of port 0 says whether anyone follows
        self.proxys_end, self._owners_end = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    @property
    def is_followed(self) -> bool:
        return bool(self._granted[0])

    def mark_followed(self) -> None:
        self._granted[0] = 1

    def grant(self, ports: Iterable[int]) -> None:
        """These of the host's loopback. It only routes: the proxy judges each connection all the same."""
        flags = bytearray(len(self._granted))
        for port in ports:
            flags[port] = 1
        self._granted[1:] = flags[1:]

    def is_granted(self, port: int) -> bool:
        return bool(port and self._granted[port])

    def send(self, address: str, port: int, listener: socket.socket | None = None) -> None:
        socket.send_fds(self._owners_end, [f"{address} {port}".encode()], [listener.fileno()] if listener else [])

    def receive(self) -> tuple[str, int, socket.socket | None]:
        """An address and port that were dialled, with their new listener unless the connection was refused."""
        message, descriptors, _, _ = socket.recv_fds(self.proxys_end, 64, 1)
        address, port = message.decode().split()
        return address, int(port), socket.socket(fileno=descriptors[0]) if descriptors else None


def open_host_tables() -> list[int]:
    """Before leaving the host's network."""
    return [os.open(path, os.O_RDONLY) for path in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(path)]


class DialledPorts:
    def __init__(self, channel: PortChannel, gateway: Namespace, host_tables: list[int]) -> None:
        self._channel, self._gateway, self._host_tables = channel, gateway, host_tables
        self.open: set[int] = set()
        self._on_host: set[int] = set()
        self._looked_at = 0.0
        self._told_at: dict[int, float] = {}
        channel.mark_followed()

    def open_at_gateway(self, address: str, port: int) -> None:
        with contextlib.suppress(OSError):  # the proxy has gone, or is behind
            if len(self.open) >= MOST_LISTENERS:
                self._channel.send(address, port)
                return
            with self._gateway.make_socket(socket.AF_INET, socket.SOCK_STREAM) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(("0.0.0.0", port))
                listener.listen(4096)
                self._channel.send(address, port, listener)
            self.open.add(port)

    def leads_to_host(self, port: int) -> bool:
        """For a port of loopback on which the command has no server."""
        if not self._host_listens(port):
            return False
        if self._channel.is_granted(port):
            if port not in self.open:
                self.open_at_gateway("localhost", port)
            return True
        if time.monotonic() - self._told_at.get(port, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._told_at[port] = time.monotonic()
            with contextlib.suppress(OSError):
                self._channel.send("localhost", port)
        return False

    def _host_listens(self, port: int) -> bool:
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self._on_host = {int(found, 16) for table in self._host_tables for found in _LISTENING.findall(_all(table))}
            self._looked_at = time.monotonic()
        return port in self._on_host


def _all(table: int) -> bytes:
    with open(table, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()
