"""The command's network: two new namespaces joined by a veth pair, neither with a route out.

The command lives *inside*. Its default route leads to the *gateway*, where every IPv4 address is local, so
a listener there gets whatever the command dials, and takes no port from the command's own servers.
"""

import contextlib
import os
import socket
import struct
from ipaddress import IPv4Address
from pathlib import Path

from dsh_egress.messages import say

GATEWAY, INSIDE = IPv4Address("198.18.0.1"), IPv4Address("198.18.0.2")
HOST_LOOPBACK = IPv4Address("198.18.0.127")
"""At the gateway, this stands for the host's localhost."""

_LOOPBACK, _VETH = 1, 2  # interface indexes
_NEWLINK, _NEWADDR, _NEWROUTE = 16, 20, 24
_CHANGE, _CREATE = 0x5, 0x605  # NLM_F_REQUEST | NLM_F_ACK, then NLM_F_EXCL | NLM_F_CREATE


class Namespace:
    def __init__(self) -> None:
        """Of the network namespace that this process is in."""
        self.descriptor = os.open("/proc/self/ns/net", os.O_RDONLY)
        self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self.ask(_NEWLINK, _CHANGE, _link(_LOOPBACK, up=True))

    def take_every_address(self) -> None:
        self.ask(_NEWROUTE, _CREATE, _default_route(scope=254, kind=2) + _attribute(4, struct.pack("I", _LOOPBACK)))

    def ask(self, kind: int, flags: int, body: bytes) -> None:
        """One rtnetlink(7) request."""
        self._netlink.send(struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body)
        if code := -struct.unpack_from("i", self._netlink.recv(4096), 16)[0]:
            raise OSError(code, os.strerror(code), "configuring the network namespace")

    def make_socket(self, family: int, kind: int) -> socket.socket:
        os.setns(self.descriptor, os.CLONE_NEWNET)
        return socket.socket(family, kind)


def create() -> tuple[Namespace, Namespace]:
    """Returns inside and gateway, with this process inside."""
    os.unshare(os.CLONE_NEWNET)
    gateway = Namespace()
    os.unshare(os.CLONE_NEWNET)
    inside = Namespace()
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    with contextlib.suppress(OSError):  # an address that appears a second later looks like a change of network
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
    name = _attribute(3, b"egress0\0")
    peer = _attribute(1, _link(_VETH) + name + _attribute(28, struct.pack("I", gateway.descriptor)))
    try:
        inside.ask(
            _NEWLINK, _CREATE, _link(_VETH) + name + _attribute(18, _attribute(1, b"veth") + _attribute(2, peer))
        )
    except OSError:
        say("this kernel has no veth driver, so programs that ignore the proxy variables have no network")
        return inside, gateway
    for namespace, address in ((inside, INSIDE), (gateway, GATEWAY)):
        namespace.ask(_NEWLINK, _CHANGE, _link(_VETH, up=True))
        namespace.ask(
            _NEWADDR, _CREATE, struct.pack("BBBBI", socket.AF_INET, 30, 0, 0, _VETH) + _attribute(2, address.packed)
        )
    inside.ask(_NEWROUTE, _CREATE, _default_route(scope=0, kind=1) + _attribute(5, GATEWAY.packed))
    gateway.take_every_address()
    return inside, gateway


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _link(index: int, up: bool = False) -> bytes:
    return struct.pack("BxHiII", 0, 0, index, up, up)


def _default_route(scope: int, kind: int) -> bytes:
    """In the main table, where the veth's own subnet is more specific. Kind 1 is unicast, and 2 is local."""
    return struct.pack("8BI", socket.AF_INET, 0, 0, 0, 254, 3, scope, kind, 0)
