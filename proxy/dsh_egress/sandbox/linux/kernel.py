"""The system calls that the standard library lacks."""

import ctypes
import errno
import os
import socket
import struct
import termios
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT = 1, 2, 4, 8, 32
MS_BIND, MS_REC, MS_SLAVE = 1 << 12, 1 << 14, 1 << 19
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS = (4, 22, 24, 28, 38)

# For each machine, its system call conventions: (audit architecture, ioctl, socket). 32-bit programs run too.
_CONVENTIONS = {
    "x86_64": [(0xC000003E, 16, 41), (0x40000003, 54, 359)],
    "aarch64": [(0xC00000B7, 29, 198), (0x40000028, 54, 281)],
}
_IO_URING_SETUP = 425
_I386, _SOCKETCALL = 0x40000003, 102
_X32_BIT = 0x40000000


def _checked(result: int, what: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)


def _prctl(option: int, *arguments: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*texts, ctypes.c_ulong(flags), options.encode() or None), f"mounting {target}")


def bind(source: str | Path, target: str | Path) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def bind_read_only(source: str | Path, target: Path) -> None:
    bind(source, target)
    inherited = os.statvfs(target).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)  # the kernel has these locked
    mount("", target, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | inherited)


def hide_memory() -> None:
    """Keep this user's other processes out of our memory and our /proc/PID/environ."""
    _checked(_prctl(_PR_SET_DUMPABLE, 0), "prctl")


def drop_privileges() -> None:
    """For good: neither uid 0 nor a set-uid program brings a capability back."""
    _checked(_prctl(_PR_SET_SECUREBITS, 0b11), "securebits")  # NOROOT, locked
    capability = 0
    while _prctl(_PR_CAPBSET_DROP, capability) == 0:
        capability += 1
    _checked(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)), "capset")
    _checked(_prctl(_PR_SET_NO_NEW_PRIVS, 1), "no_new_privs")


def filter_system_calls() -> None:
    """Refuse what namespaces do not cover.

    TIOCSTI and TIOCLINUX type into the terminal. AF_VSOCK reaches a virtual machine's host. io_uring and
    i386's socketcall open sockets where a filter cannot see the family.
    """
    machine = os.uname().machine
    if machine not in _CONVENTIONS:
        raise OSError(errno.ENOSYS, "only x86_64 and aarch64 are supported", machine)

    def load(offset: int) -> bytes:  # from struct seccomp_data
        return struct.pack("HBBI", 0x20, 0, 0, offset)

    def when(value: int, *then: bytes, test: int = 0x15) -> bytes:
        body = b"".join(then)
        return struct.pack("HBBI", test, 0, len(body) // 8, value) + body

    def fail(number: int) -> bytes:
        return struct.pack("HBBI", 0x06, 0, 0, 0x50000 | number)

    allow = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)
    number, architecture, first, second = map(load, (0, 4, 16, 24))
    typing = [when(request, fail(errno.EPERM)) for request in (termios.TIOCSTI, termios.TIOCLINUX)]
    program = architecture
    for audit_architecture, ioctl, open_socket in _CONVENTIONS[machine]:
        socketcall = when(_SOCKETCALL, first, when(1, fail(errno.ENOSYS)), allow)
        program += when(
            audit_architecture,
            number,
            when(_X32_BIT, fail(errno.ENOSYS), test=0x35),
            when(_IO_URING_SETUP, fail(errno.ENOSYS)),
            when(ioctl, second, *typing, allow),
            when(open_socket, first, when(socket.AF_VSOCK, fail(errno.EAFNOSUPPORT)), allow),
            socketcall if audit_architecture == _I386 else b"",
            allow,
        )
    code = ctypes.create_string_buffer(program + fail(errno.ENOSYS))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8 + 1, ctypes.addressof(code)))
    _checked(_prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header)), "seccomp")
