"""The system calls that the standard library lacks."""

import ctypes
import os
import re
import signal
import struct
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT = 1, 2, 4, 8, 32
MS_BIND, MS_REC, MS_SLAVE, MS_SHARED = 1 << 12, 1 << 14, 1 << 19, 1 << 20
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS = 1, 4, 24, 28, 38
_PIDFD_OPEN, _OPENAT2, _PIDFD_GETFD = 434, 437, 438  # the same on every architecture
_RESOLVE_IN_ROOT = 0x10
_MNT_DETACH = 2


def checked(result: int, what: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)
    return result


def syscall(number: int, *arguments: int) -> int:
    return int(libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def _prctl(option: int, *arguments: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    checked(libc.mount(*texts, ctypes.c_ulong(flags), options.encode() or None), f"mounting {target}")


def bind(source: str | Path, target: str | Path) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def bind_read_only(source: str | Path, target: Path) -> None:
    bind(source, target)
    inherited = os.statvfs(target).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)  # the kernel has these locked
    mount("", target, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | inherited)


def unmount_all(target: Path) -> None:
    """Every mount of ours at this path."""
    while libc.umount2(os.fsencode(target), _MNT_DETACH) == 0:
        pass


def hide_memory() -> None:
    """Keep this user's other processes out of our memory and our /proc/PID/environ."""
    checked(_prctl(_PR_SET_DUMPABLE, 0), "prctl")


def drop_privileges() -> None:
    """For good: neither uid 0 nor a set-uid program brings a capability back."""
    checked(_prctl(_PR_SET_SECUREBITS, 0b11), "securebits")  # NOROOT, locked
    capability = 0
    while _prctl(_PR_CAPBSET_DROP, capability) == 0:
        capability += 1
    checked(libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)), "capset")
    checked(_prctl(_PR_SET_NO_NEW_PRIVS, 1), "no_new_privs")


def die_with_parent() -> None:
    checked(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL), "prctl")


def copy_descriptor(thread: int, descriptor: int) -> int:
    """Our own copy of one of that thread's open files."""
    process = syscall(_PIDFD_OPEN, thread, 0)
    if process < 0:  # it is not its process's first thread
        [leader] = re.findall(rb"\nTgid:\s*(\d+)", Path(f"/proc/{thread}/status").read_bytes())
        process = checked(syscall(_PIDFD_OPEN, int(leader), 0), "pidfd_open")
    try:
        return checked(syscall(_PIDFD_GETFD, process, descriptor, 0), "pidfd_getfd")
    finally:
        os.close(process)


def read_memory(thread: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    ours, theirs = struct.pack("PN", ctypes.addressof(buffer), size), struct.pack("PN", address, size)
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    count = checked(libc.process_vm_readv(thread, ours, one, theirs, one, none), "process_vm_readv")
    return buffer.raw[:count]


def open_in_root(root: int, path: str) -> int:
    """An O_PATH descriptor, with the path and its links resolved as if `root` were the root directory."""
    name = ctypes.create_string_buffer(os.fsencode(path))
    how = ctypes.create_string_buffer(struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT), 24)
    return checked(syscall(_OPENAT2, root, ctypes.addressof(name), ctypes.addressof(how), 24), path)
