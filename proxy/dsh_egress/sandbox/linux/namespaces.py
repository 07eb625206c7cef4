"""Starts the command in its namespaces.

A keeper process owns them and makes sockets in them for the proxy. It stays outside the PID namespace, so
the command cannot see it, the proxy or us.
"""

import errno
import os
import socket
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

from dsh_egress.messages import UserError, explain
from dsh_egress.processes import fork
from dsh_egress.sandbox.command import Command
from dsh_egress.sandbox.linux import filesystem, host_sockets, kernel, network, system_files
from dsh_egress.sandbox.preflight import shared_site_packages

_KEPT_IN_RUN = ("/run/media", "/run/wrappers")  # removable disks, and programs on NixOS


class NamespaceProcess:
    def __init__(self, view: filesystem.View, command: Command, unwanted: list[socket.socket]) -> None:
        """`unwanted` are the caller's, and are closed in the keeper."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = fork(lambda: _keep(theirs, view, command, [self._channel, *unwanted]))
        theirs.close()

    def make_socket(
        self, at_gateway: bool, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM
    ) -> socket.socket:
        """An unbound socket in one of the two namespaces."""
        self._channel.send(bytes([at_gateway, family, kind]))
        reply, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise OSError(errno.EAFNOSUPPORT, "no such socket") if reply else ConnectionResetError
        return socket.socket(fileno=descriptors[0])

    def close(self) -> None:
        self._channel.close()


def view_for(
    read_only: list[Path], hidden: list[Path], shared: list[Path], files: Mapping[str, bytes]
) -> filesystem.View:
    private = filesystem.private_directories(os.environ)
    for path in shared:
        if not path.is_socket():
            raise UserError(f"--share-socket {path}: there is no socket at that path")
    real = [path.resolve() for path in shared]
    kept = [*real, *(path.absolute() for path in shared), *filter(Path.is_dir, map(Path, _KEPT_IN_RUN))]
    if Path.cwd() not in private:
        kept.append(Path.cwd())
    masked = host_sockets.find(skip=[p for p in private if not any(k.is_dir() and k.is_relative_to(p) for k in kept)])
    replaced = system_files.replacements(files, os.environ)
    return filesystem.View(
        private, kept, masked - set(real) | set(hidden), read_only, shared_site_packages(), replaced, files
    )


def _keep(channel: socket.socket, view: filesystem.View, command: Command, unwanted: list[socket.socket]) -> None:
    for sock in unwanted:
        sock.close()
    uid, gid = os.geteuid(), os.getegid()
    try:
        os.unshare(os.CLONE_NEWUSER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
        namespaces = network.create()
        os.unshare(os.CLONE_NEWPID | os.CLONE_NEWIPC)
        kernel.hide_memory()
    except OSError as error:
        raise _cannot_confine(error) from None

    def first_process() -> None:
        try:
            filesystem.build(view)
            kernel.drop_privileges()
            kernel.filter_system_calls()
        except OSError as error:
            raise _cannot_confine(error) from None
        _close_ways_out()
        command.start()

    first = fork(first_process)
    command.close()
    while request := channel.recv(3):
        try:
            with namespaces[request[0]].make_socket(request[1], request[2]) as made:
                socket.send_fds(channel, [b"+"], [made.fileno()])
        except OSError:
            channel.send(b"-")
    os.waitpid(first, 0)


def _close_ways_out() -> None:
    """An inherited socket or directory belongs to the host. Files and pipes pass, as a shell expects."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:
            continue
        if descriptor > 2 and (stat.S_ISSOCK(mode) or stat.S_ISDIR(mode)):
            os.set_inheritable(descriptor, False)


def _sysctl(name: str) -> str:
    try:
        return Path("/proc/sys", name.replace(".", "/")).read_text().strip()
    except OSError:
        return ""


def _cannot_confine(error: OSError) -> UserError:
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        fix = (
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Install the profile "
            f"deploy/apparmor/dsh-egress for {os.path.realpath(sys.argv[0])}; its first lines say how."
        )
    elif _sysctl("kernel.unprivileged_userns_clone") == "0":
        fix = "User namespaces are switched off. Run: sudo sysctl kernel.unprivileged_userns_clone=1"
    elif error.errno == errno.ENOSPC:
        fix = "No more namespaces are allowed. Raise the sysctls user.max_user_namespaces and user.max_net_namespaces."
    else:
        fix = (
            "It needs unprivileged user namespaces, which containers usually forbid: there, use the sidecar in "
            "deploy/. On Ubuntu 24.04, install the AppArmor profile deploy/apparmor/dsh-egress."
        )
    return UserError(
        f"nothing was started, because the command cannot be confined ({explain(error)}).\n{fix}\n"
        "--no-confine runs without confinement, and DSH's telemetry can then go round the proxy."
    )
