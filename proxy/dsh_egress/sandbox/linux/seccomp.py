"""The command's system call filters."""

import ctypes
import errno
import os
import socket
import struct
import termios
from dataclasses import dataclass

from dsh_egress.sandbox.linux import kernel


@dataclass(frozen=True)
class Convention:
    """One architecture's numbers for the system calls that we filter."""

    architecture: int
    ioctl: int
    socket: int
    connect: int
    listen: int


_I386 = Convention(0x40000003, 54, 359, 362, 363)
# For each machine: the number of seccomp(2), and its conventions. 32-bit programs run too.
_MACHINES = {
    "x86_64": (317, [Convention(0xC000003E, 16, 41, 42, 50), _I386]),
    "aarch64": (277, [Convention(0xC00000B7, 29, 198, 203, 201), Convention(0x40000028, 54, 281, 283, 284)]),
}
_IO_URING_SETUP = 425
_SOCKETCALL = 102
_SOCKETCALL_OPENERS = (1, 3, 4)  # socket, connect, listen
_X32_BIT = 0x40000000
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5


def _load(offset: int) -> bytes:
    """From struct seccomp_data."""
    return struct.pack("HBBI", 0x20, 0, 0, offset)


def _when(value: int, *then: bytes, at_least: bool = False) -> bytes:
    body = b"".join(then)
    return struct.pack("HBBI", 0x35 if at_least else 0x15, 0, len(body) // 8, value) + body


def _result(action: int) -> bytes:
    return struct.pack("HBBI", 0x06, 0, 0, action)


def _fail(number: int) -> bytes:
    return _result(0x50000 | number)


_ALLOW, _ASK_SUPERVISOR = _result(0x7FFF0000), _result(0x7FC00000)
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = map(_load, (0, 4, 16, 24))


def conventions() -> list[Convention]:
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise OSError(errno.ENOSYS, "only x86_64 and aarch64 are supported", machine)
    return _MACHINES[machine][1]


def refuse_ways_out() -> None:
    """Refuse what namespaces do not cover.

    TIOCSTI and TIOCLINUX type into the terminal. AF_VSOCK reaches a virtual machine's host. io_uring and
    i386's socketcall open and connect sockets where a filter cannot see it.
    """
    typing = [_when(request, _fail(errno.EPERM)) for request in (termios.TIOCSTI, termios.TIOCLINUX)]
    openers = [_when(call, _fail(errno.ENOSYS)) for call in _SOCKETCALL_OPENERS]
    program = _ARCHITECTURE
    for convention in conventions():
        program += _when(
            convention.architecture,
            _NUMBER,
            _when(_X32_BIT, _fail(errno.ENOSYS), at_least=True),
            _when(_IO_URING_SETUP, _fail(errno.ENOSYS)),
            _when(convention.ioctl, _SECOND_ARGUMENT, *typing, _ALLOW),
            _when(convention.socket, _FIRST_ARGUMENT, _when(socket.AF_VSOCK, _fail(errno.EAFNOSUPPORT)), _ALLOW),
            _when(_SOCKETCALL, _FIRST_ARGUMENT, *openers, _ALLOW) if convention is _I386 else b"",
            _ALLOW,
        )
    kernel.checked(_install(program + _fail(errno.ENOSYS), 0), "seccomp")


def supervise_connections() -> int | None:
    """Have each connect and listen wait for whoever holds the descriptor that this returns.

    None if the kernel is too old for that, or if something outside supervises this process already.
    """
    program = _ARCHITECTURE
    for convention in conventions():
        asked = [_when(number, _ASK_SUPERVISOR) for number in (convention.connect, convention.listen)]
        program += _when(convention.architecture, _NUMBER, *asked, _ALLOW)
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):  # the first needs Linux 5.19
        if (listener := _install(program + _ALLOW, flags)) >= 0:
            return listener
    return None


def _install(program: bytes, flags: int) -> int:
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    return kernel.syscall(_MACHINES[os.uname().machine][0], _SET_MODE_FILTER, flags, ctypes.addressof(header))
