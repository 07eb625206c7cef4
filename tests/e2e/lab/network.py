"""Two network namespaces joined by a veth pair, with no route out.

The test process moves into one, the *machine*, where the proxy and its clients run. Origins, canaries and
the name server listen in the other, the *world*.
"""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

# 44.128.0.0/16 is set aside for tests and routed nowhere, and 2000:dead::/32 is not allocated. Our tables
# call both public, which the documentation ranges are not.
MACHINE, PUBLIC, SECOND, DNS, DEAD = (f"44.128.0.{n}" for n in (1, 2, 3, 53, 99))
PUBLIC6, NAT64_PUBLIC = "2000:dead::2", "64:ff9b::2c80:2"
PRIVATE, TAILSCALE, FAKE_IP = "10.1.2.3", "100.101.1.2", "198.18.0.5"
PRIVATE6, NAT64_PRIVATE = "fd11::3", "64:ff9b::a01:203"
IN_WORLD = [PUBLIC, SECOND, DNS, PUBLIC6, NAT64_PUBLIC, PRIVATE, TAILSCALE, FAKE_IP, PRIVATE6, NAT64_PRIVATE]


def ip(script):
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


def mount(*words):
    subprocess.run(["mount", *map(str, words)], check=True)


class Network:
    def __init__(self, scratch):
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
        mount("--make-rprivate", "/")
        self.world = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.enter_world = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self.world}"]
        os.unshare(os.CLONE_NEWNET)
        self._machine = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        ip(f"link add eth0 type veth peer name eth0 netns /proc/{os.getpid()}/fd/{self.world}")
        with self.in_world():
            _configure(IN_WORLD)
        _configure([MACHINE, "2000:dead::1"])
        ip(f"neigh add {DEAD} lladdr 02:00:00:00:00:99 dev eth0")  # swallows packets
        _own_etc(scratch)

    @contextlib.contextmanager
    def in_world(self):
        os.setns(self.world, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(self._machine, os.CLONE_NEWNET)

    def listen(self, port, address="::"):
        with self.in_world():
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return socket.create_server((address, port), family=family, dualstack_ipv6=address == "::", backlog=4096)


def _configure(addresses):
    Path("/proc/sys/net/ipv6/conf/eth0/accept_dad").write_text("0")
    lines = ["link set lo up", "link set eth0 up", *(f"addr add {address} dev eth0" for address in addresses)]
    ip("\n".join([*lines, "route add 0.0.0.0/0 dev eth0", "route add ::/0 dev eth0"]))


def _own_etc(scratch):
    """Tests may then write /etc/hosts and the organisation's policy."""
    layer = scratch / "etc-layer"
    layer.mkdir()
    mount("-t", "tmpfs", "tmpfs", layer)
    for name in ("upper", "work"):
        (layer / name).mkdir()
    mount("-t", "overlay", "overlay", "-o", f"lowerdir=/etc,upperdir={layer}/upper,workdir={layer}/work", "/etc")
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    for name, text in (("resolv.conf", f"nameserver {DNS}\n"), ("hosts", "127.0.0.1 localhost\n")):
        Path("/etc", name).unlink(missing_ok=True)
        Path("/etc", name).write_text(text)


def open_to_everyone(paths):
    """Let an ordinary user reach programs that lie under a private directory, in this mount namespace only."""
    for closed in sorted({p for path in paths for p in Path(path).resolve().parents if not p.stat().st_mode & 1}):
        children = {child: os.open(child, os.O_PATH) for child in closed.iterdir() if child.is_dir()}
        mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", closed)
        for child, descriptor in children.items():
            child.mkdir()
            mount("--no-canonicalize", "--rbind", f"/proc/{os.getpid()}/fd/{descriptor}", child)
            os.close(descriptor)
