"""Lets the command connect to its own Unix sockets and to shared ones, and to no other.

A network namespace does not cover sockets that have a path. Landlock can, but it forbids mounts, which DSH's
own sandbox needs. So each connect(2) comes here. We make the call ourselves, on a copy of the socket and of the
address, since the caller could change either once we had looked. TCP ports are shown to dialled_ports.py on the way.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from dsh_egress.sandbox.linux import kernel, seccomp
from dsh_egress.sandbox.linux.dialled_ports import DialledPorts
from dsh_egress.sandbox.linux.network import HOST_LOOPBACK

_RECEIVE, _SEND, _IS_WAITING = 0xC0502100, 0xC0182101, 0x80082102  # SECCOMP_IOCTL_NOTIF_*
_CALL = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_SIOCUNIXFILE = 0x89E0
_LONGEST_ADDRESS = 128
_NOT_YET = (errno.EINPROGRESS, errno.EALREADY, errno.EAGAIN)
_OWN_DESCRIPTOR = re.compile(r"^/(?:proc/(?:self|thread-self)|dev)/fd/(\d+)")
_PRUNE_AT = 256
_INET, _INET6 = struct.pack("H", socket.AF_INET), struct.pack("H", socket.AF_INET6)


def is_available() -> bool:
    """It needs Linux 5.6, and leave to look into our own descendants."""
    with contextlib.suppress(OSError):
        if Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() == "3":
            return False
    try:
        os.close(kernel.copy_descriptor(os.getpid(), 2))
    except OSError:
        return False
    return True


@dataclass
class _Connect:
    call: int
    descriptors: list[int]
    """The socket, and perhaps the file that its address names."""
    address: bytes
    blocks: bool
    tries: int = 0
    loopback_port: int = 0
    is_for_host: bool = False
    """It has been turned from the command's loopback to the host's."""


class ConnectSupervisor:
    def __init__(self, listener: int, shared: list[Path], ports: DialledPorts) -> None:
        self._listener, self._ports = listener, ports
        self._listens = {(convention.architecture, convention.listen) for convention in seccomp.conventions()}
        self._shared = shared
        # Each is held open, so that its inode's number cannot pass to a socket of the host's.
        self._own: dict[tuple[int, int], int] = {}
        self.waiting: list[_Connect] = []
        """Blocking connects that have not finished. `retry` goes on with them."""

    def fileno(self) -> int:
        return self._listener

    def answer(self) -> None:
        """Take one call."""
        data = bytearray(_CALL.size)
        try:
            fcntl.ioctl(self._listener, _RECEIVE, data)
        except OSError:
            return  # the caller has gone
        call, thread, _, number, architecture, _, descriptor, pointer, size, *_ = _CALL.unpack(data)
        descriptor, size = ctypes.c_int(descriptor).value, ctypes.c_int(size).value
        if (architecture, number) in self._listens:
            with contextlib.suppress(OSError):
                self._note_listener(thread, descriptor)
            self._reply(call, 0, _CONTINUE)
            return
        connect = _Connect(call, [], b"", False)
        try:
            self._prepare(connect, thread, descriptor, pointer, size)
        except OSError as error:
            self._finish(connect, error.errno or errno.EACCES)
        else:
            self._try(connect)

    def retry(self) -> None:
        waiting, self.waiting = self.waiting, []
        for connect in waiting:
            self._try(connect)

    def _note_listener(self, thread: int, descriptor: int) -> None:
        with socket.socket(fileno=kernel.copy_descriptor(thread, descriptor)) as sock:
            if sock.family != socket.AF_UNIX:
                return
            file = fcntl.ioctl(sock, _SIOCUNIXFILE)
        if len(self._own) % _PRUNE_AT == 0:
            for identity in [identity for identity, held in self._own.items() if not os.fstat(held).st_nlink]:
                os.close(self._own.pop(identity))
        if self._own.setdefault(_identity(os.fstat(file)), file) != file:
            os.close(file)

    def _prepare(self, connect: _Connect, thread: int, descriptor: int, pointer: int, size: int) -> None:
        if not 0 <= size <= _LONGEST_ADDRESS:
            raise OSError(errno.EINVAL, "")
        sock = kernel.copy_descriptor(thread, descriptor)
        connect.descriptors.append(sock)
        connect.blocks = os.get_blocking(sock)
        connect.address = address = kernel.read_memory(thread, pointer, size)
        if host := _ip_address_in(address):
            port = int.from_bytes(address[2:4])
            if host.is_loopback or host.is_unspecified:
                connect.loopback_port = port
            elif host.version == 4 and port not in self._ports.open and _kind_of(sock) == socket.SOCK_STREAM:
                self._ports.open_at_gateway(str(host), port)
        if address[:2] != struct.pack("H", socket.AF_UNIX) or address[2:3] in (b"", b"\0"):
            return  # the network namespace confines every other kind of address
        file = _open_as(thread, os.fsdecode(address[2:].partition(b"\0")[0]))
        connect.descriptors.append(file)
        if not self._may_reach(sock, os.fstat(file)):
            raise OSError(errno.ECONNREFUSED, "")
        connect.address = address[:2] + b"/proc/self/fd/%d\0" % file

    def _may_reach(self, descriptor: int, target: os.stat_result) -> bool:
        if _identity(target) in self._own:
            return True
        if _kind_of(descriptor) == socket.SOCK_DGRAM:
            return True  # it could send without connecting, so the host's are masked instead
        return any(_identity(path.stat()) == _identity(target) for path in self._shared if path.is_socket())

    def _try(self, connect: _Connect) -> None:
        try:
            fcntl.ioctl(self._listener, _IS_WAITING, struct.pack("Q", connect.call))
        except OSError:
            self._finish(connect, errno.ESRCH)
            return
        sock = connect.descriptors[0]
        os.set_blocking(sock, False)
        failed = kernel.libc.connect(sock, connect.address, len(connect.address))
        error = ctypes.get_errno() if failed else 0
        os.set_blocking(sock, connect.blocks)
        connect.tries += 1
        if error in _NOT_YET and connect.tries == 1 and (connect.blocks or connect.loopback_port):
            self._try(connect)  # a handshake within the machine is over already
        elif error == errno.ECONNREFUSED and connect.loopback_port and self._ports.leads_to_host(connect.loopback_port):
            connect.address, connect.is_for_host = _to_host_loopback(connect.address), True
            connect.tries = connect.loopback_port = 0
            self._try(connect)
        elif error in _NOT_YET and not connect.blocks:
            self._finish(connect, errno.EINPROGRESS if connect.tries > 1 else error)
        elif error not in _NOT_YET:
            error = 0 if error == errno.EISCONN and connect.tries > 1 else error
            self._finish(connect, errno.ECONNREFUSED if error and connect.is_for_host else error)
        else:
            self.waiting.append(connect)

    def _finish(self, connect: _Connect, error: int) -> None:
        for descriptor in connect.descriptors:
            os.close(descriptor)
        self._reply(connect.call, error, 0)

    def _reply(self, call: int, error: int, flags: int) -> None:
        with contextlib.suppress(OSError):  # the caller has gone
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", call, 0, -error, flags))


def _kind_of(descriptor: int) -> int:
    with socket.socket(fileno=os.dup(descriptor)) as sock:
        return sock.type


def _ip_address_in(address: bytes) -> IPv4Address | IPv6Address | None:
    """From a struct sockaddr."""
    if address[:2] == _INET and len(address) >= 8:
        return IPv4Address(address[4:8])
    if address[:2] == _INET6 and len(address) >= 24:
        host = IPv6Address(address[8:24])
        return host.ipv4_mapped or host
    return None


def _to_host_loopback(address: bytes) -> bytes:
    if address[:2] == _INET:
        return address[:4] + HOST_LOOPBACK.packed + address[8:]
    return address[:8] + HOST_LOOPBACK.ipv6_mapped.packed + address[24:]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _open_as(thread: int, path: str) -> int:
    """The file that this path leads to for that thread."""
    if link := _OWN_DESCRIPTOR.match(path):  # the usual way round the limit on an address's length
        path = os.readlink(f"/proc/{thread}/fd/{link[1]}") + path[link.end() :]
    elif not path.startswith("/"):
        path = os.path.join(os.readlink(f"/proc/{thread}/cwd"), path)
    root = os.open(f"/proc/{thread}/root", os.O_PATH)
    try:
        return kernel.open_in_root(root, path)
    finally:
        os.close(root)
