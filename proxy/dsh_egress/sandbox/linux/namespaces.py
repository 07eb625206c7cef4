"""Starts the command in its namespaces.

One process owns them, makes sockets in them for the proxy, and watches over the command while it runs. It stays
outside the PID namespace, so the command cannot see it, the proxy or us. If it dies, so does the command.
"""

import errno
import os
import socket
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.messages import UserError, explain
from dsh_egress.processes import fork
from dsh_egress.sandbox.command import Command
from dsh_egress.sandbox.linux import (
    connect_supervisor,
    filesystem,
    firefox,
    host_sockets,
    kernel,
    network,
    other_paths,
    seccomp,
    system_files,
)
from dsh_egress.sandbox.linux.dialled_ports import DialledPorts, PortChannel, open_host_tables
from dsh_egress.sandbox.linux.inotify import Inotify
from dsh_egress.sandbox.linux.masks import Inside, Masks
from dsh_egress.sandbox.linux.moves import Moves
from dsh_egress.sandbox.linux.supervisor import Supervisor
from dsh_egress.sandbox.preflight import shared_site_packages
from dsh_egress.sandbox.run_directory import RunDirectory
from dsh_egress.secrets.inventory import Inventory

_KEPT_IN_RUN = ("/run/media", "/run/wrappers")  # removable disks, and programs on NixOS


@dataclass(frozen=True)
class Confinement:
    view: filesystem.View
    inventory: Inventory
    own_directories: list[Path]
    state_dir: Path
    run_directory: RunDirectory
    shared_sockets: list[Path]


class NamespaceProcess:
    def __init__(self, confinement: Confinement, command: Command, unwanted: list[socket.socket]) -> None:
        """`unwanted` are the caller's, and are closed in the new process."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.ports = PortChannel()

        def work() -> None:
            for sock in (self._channel, self.ports.proxys_end, *unwanted):
                sock.close()
            _own_namespaces(theirs, self.ports, confinement, command)

        self.pid = fork(work)
        theirs.close()

    def make_socket(
        self, at_gateway: bool, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM
    ) -> socket.socket:
        """An unbound socket in one of the two network namespaces."""
        self._channel.send(bytes([at_gateway, family, kind]))
        reply, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise OSError(errno.EAFNOSUPPORT, "no such socket") if reply else ConnectionResetError
        return socket.socket(fileno=descriptors[0])

    def close(self) -> None:
        self._channel.close()


def view_for(
    read_only: list[Path],
    hidden: list[Path],
    shared: list[Path],
    files: Mapping[str, bytes],
    own_sockets: Mapping[str, Path],
) -> filesystem.View:
    private = filesystem.private_directories(os.environ)
    for path in shared:
        if path == Path():
            raise UserError("--share-socket is empty. If that was $SSH_AUTH_SOCK, no ssh agent is running.")
        if not path.is_socket():
            raise UserError(f"--share-socket {path}: there is no socket at that path")
    real = [path.resolve() for path in shared]
    kept = [*real, *(path.absolute() for path in shared), *filter(Path.is_dir, map(Path, _KEPT_IN_RUN))]
    if Path.cwd() not in private:
        kept.append(Path.cwd())
    emptied = [place for place in private if not any(path.is_dir() and path.is_relative_to(place) for path in kept)]
    sockets = host_sockets.find(skip=[*emptied, *hidden]) - set(real)
    mounts = other_paths.read_mounts()

    def with_other_paths(paths: list[Path]) -> list[Path]:
        return paths + [other for path in paths for other in other_paths.through_mounts(path.resolve(), mounts)]

    replaced = system_files.replacements(files, os.environ)
    for path in firefox.policy_paths():
        replaced[path] = firefox.policy(filesystem.OWN / firefox.CERTIFICATE, path)
        if not path.exists():  # a file can be added only to a copy of its directory
            private.append(path.parent)
            kept += filter(Path.exists, path.parent.iterdir())

    return filesystem.View(
        private,
        kept,
        sockets | set(with_other_paths(hidden)),
        with_other_paths(read_only),
        shared_site_packages(),
        replaced,
        files,
        own_sockets,
    )


def _own_namespaces(channel: socket.socket, ports: PortChannel, confinement: Confinement, command: Command) -> None:
    cwd, run_directory = os.getcwd(), confinement.run_directory
    shared = [path.resolve() for path in (*confinement.shared_sockets, *confinement.view.own_sockets.values())]
    try:
        moves = Moves(confinement.own_directories, confinement.state_dir)
        mirrors = run_directory.mirrors(confinement.inventory)
        masks = Masks(confinement.inventory, mirrors, confinement.state_dir, run_directory.path, shared)
        host_root, socket_table = os.open("/", os.O_PATH), os.open("/proc/net/unix", os.O_RDONLY)
        host_tables = open_host_tables()
        enter_user_namespace()
        networks = network.create()
        os.unshare(os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWIPC)
        kernel.hide_memory()
        inside = Inside(os.open("/", os.O_PATH), os.open(confinement.state_dir, os.O_PATH))
        filesystem.build(confinement.view)
        ours, inits = socket.socketpair()
        init = fork(lambda: _become_init(inits, ours, cwd, command))
        command.close()
        inits.close()
        # From here on our own paths lead to the host's files, although we can still mount inside.
        os.fchdir(host_root)
        os.chroot(".")
        os.chdir(cwd)
        events = Inotify()
        masks.start(inside, events)
        reply, listeners, _, _ = socket.recv_fds(ours, 1, 1)
        if not reply:
            return  # init has said why
        kernel.mount("", inside.path(Path("/")), flags=kernel.MS_REC | kernel.MS_SHARED)  # into DSH's sandbox too
    except OSError as error:
        raise cannot_confine(error) from None
    connections = None
    if listeners:
        dialled = DialledPorts(ports, networks[1], host_tables)
        connections = connect_supervisor.ConnectSupervisor(listeners[0], shared, dialled)
    supervisor = Supervisor(init, channel, networks, inside, events, masks, moves, connections, socket_table, shared)
    ours.send(b"+")
    supervisor.run()
    run_directory.remove()


def enter_user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)


def _become_init(parent: socket.socket, parents_end: socket.socket, cwd: str, command: Command) -> None:
    parents_end.close()
    try:
        filesystem.finish()
        kernel.drop_privileges()
        kernel.die_with_parent()
        seccomp.refuse_ways_out()
        listener = seccomp.supervise_connections() if connect_supervisor.is_available() else None
        socket.send_fds(parent, [b"+"], [] if listener is None else [listener])
        if listener is not None:
            os.close(listener)
        if not parent.recv(1):  # until every mask is in place
            os._exit(2)
        os.chdir(cwd)  # the old one may lie beneath a new mount
    except ConnectionError:
        os._exit(2)
    except OSError as error:
        raise cannot_confine(error) from None
    _close_ways_out()
    command.start()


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


def cannot_confine(error: OSError) -> UserError:
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        fix = (
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Install the profile "
            f"deploy/apparmor/dsh-egress for {os.path.realpath(sys.argv[0])}; its first lines say how."
        )
    elif _sysctl("kernel.unprivileged_userns_clone") == "0":
        fix = "User namespaces are switched off. Run: sudo sysctl kernel.unprivileged_userns_clone=1"
    elif error.filename == "inotify":
        fix = "Too many programs watch files. Raise the sysctl fs.inotify.max_user_instances."
    elif error.errno == errno.ENOSPC:
        fix = (
            "Either the disk is full, or no more namespaces are allowed: "
            "raise the sysctls user.max_user_namespaces and user.max_net_namespaces."
        )
    else:
        fix = (
            "It needs unprivileged user namespaces, which containers usually forbid: there, use the sidecar in "
            "deploy/. On Ubuntu 24.04, install the AppArmor profile deploy/apparmor/dsh-egress."
        )
    return UserError(
        f"nothing was started, because the command cannot be confined ({explain(error)}).\n{fix}\n"
        "--no-confine runs without confinement, and DSH's telemetry can then go round the proxy."
    )
