"""Which addresses are public.

The tables follow the IANA special-purpose registries and cloud documentation. `ipaddress.is_global`
is no substitute: it changes between patch releases, and passes multicast and 64:ff9b::a00:1.
"""

from enum import StrEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from dsh_egress.model.host import Address, Host

type Network = IPv4Network | IPv6Network


class Kind(StrEnum):
    PUBLIC = "public"
    METADATA = "cloud metadata"
    LOOPBACK = "loopback"
    PRIVATE = "private"
    FAKE_IP = "fake-IP"
    RESERVED = "reserved"


STAND_INS = IPv4Network("44.128.128.0/17")
"""What names resolve to inside `run`. It is part of AMPRNet's block for tests, which is routed nowhere, although
tools that have an address guard of their own take it for public."""

# The first row that holds an address decides.
_RANGES = {
    Kind.METADATA: [
        "169.254.169.254",  # most clouds
        "169.254.170.2",  # ECS task credentials
        "169.254.170.23",  # EKS pod identity
        "169.254.0.23",
        "169.254.10.10",
        "169.254.42.42",
        "100.100.100.200",  # Alibaba, inside the range that Tailscale users grant
        "100.96.0.96",  # Volcengine, likewise
        "192.0.0.192",
        "168.63.129.16",  # Azure's platform
        "fd00:ec2::/32",
        "fd20:ce::254",
        "fd00:c1::a9fe:a9fe",
        "fd00:42::42",
        "fd00:a9fe:a9fe::1",
        "fe80::a9fe:a9fe",
    ],
    Kind.LOOPBACK: ["127.0.0.0/8", "::1"],  # RFC 1122, RFC 4291
    Kind.FAKE_IP: [
        "198.18.0.0/15",  # RFC 2544; the default pool of Clash, Surge and sing-box
        "fdfe:dcba:9876::/48",  # Clash
        "fc00::/18",  # sing-box
    ],
    Kind.PRIVATE: [
        "10.0.0.0/8",  # RFC 1918
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",  # RFC 6598: carrier NAT, Tailscale
        "fc00::/7",  # RFC 4193
        "34.118.224.0/20",  # GKE services
        "161.26.0.0/16",  # IBM Cloud
        "166.8.0.0/14",
    ],
    Kind.RESERVED: [
        "0.0.0.0/8",  # RFC 791
        str(STAND_INS),
        "169.254.0.0/16",  # RFC 3927
        "192.0.0.0/24",  # RFC 6890
        "192.0.2.0/24",  # RFC 5737
        "198.51.100.0/24",
        "203.0.113.0/24",
        "192.88.99.0/24",  # RFC 7526
        "224.0.0.0/4",  # RFC 5771
        "240.0.0.0/4",  # RFC 1112
        "2001::/23",  # RFC 2928, Teredo included
        "2001:db8::/32",  # RFC 3849
        "2002::/16",  # RFC 3056: 6to4
        "3fff::/20",  # RFC 9637
    ],
    Kind.PUBLIC: ["0.0.0.0/0", "2000::/3"],
}
_TABLE = [(ip_network(text), kind) for kind, texts in _RANGES.items() for text in texts]
_NAT64 = IPv6Network("64:ff9b::/96")  # RFC 6052. Refusing all of it would cut off DNS64 networks.
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")  # RFC 5214

LOCALHOST = (ip_address("127.0.0.1"), ip_address("::1"))


@lru_cache(maxsize=4096)
def readings(address: Address) -> tuple[tuple[Address, Kind], ...]:
    """Each address that a packet sent to this one may reach, with its kind."""
    reached: list[Address] = [address]
    if isinstance(address, IPv6Address):
        if address.scope_id:
            return ((address, Kind.RESERVED),)
        inner = IPv4Address(address.packed[12:])
        if address.ipv4_mapped is not None or address in _NAT64:
            reached = [inner]
        elif address.packed[8:12] in _ISATAP:
            reached.append(inner)
    return tuple((one, next((kind for net, kind in _TABLE if one in net), Kind.RESERVED)) for one in reached)


def known_addresses(host: Host) -> tuple[Address, ...] | None:
    """The addresses of a host that needs no lookup: a literal, or localhost (RFC 6761)."""
    if host.address is not None:
        return (host.address,)
    return LOCALHOST if host.text == "localhost" or host.text.endswith(".localhost") else None


def is_loopback(address: Address) -> bool:
    return any(kind is Kind.LOOPBACK for _, kind in readings(address))


def unwrapped(address: Address) -> Address:
    """The IPv4 address inside an IPv4-mapped or NAT64 one, or else the address itself."""
    reached, _ = readings(address)[0]
    return reached
