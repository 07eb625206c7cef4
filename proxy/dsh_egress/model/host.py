"""Host names, parsed once at the edge.

A host is refused as malformed or read as a browser would read it, never as a different host.
"""

import re
import socket
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address

type Address = IPv4Address | IPv6Address

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_ENDS_IN_NUMBER = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")  # WHATWG URL, section 3.5
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{0,5}))?")
_LOCALHOST = frozenset({"localhost", "127.0.0.1", "::1"})


class Malformed(ValueError):
    """A host, URL or message that has no single reading. The text never quotes the input."""


@dataclass(frozen=True, slots=True)
class Host:
    text: str
    """Lower-case ASCII, with no final dot and no brackets."""
    address: Address | None = None
    """Set when the host is an IP literal."""

    @property
    def is_localhost(self) -> bool:
        return self.text in _LOCALHOST

    @property
    def key(self) -> str:
        """The name that rules know it by: localhost, 127.0.0.1 and ::1 are one host."""
        return "localhost" if self.text in _LOCALHOST else self.text

    def authority(self, port: int | None = None) -> str:
        text = f"[{self.text}]" if ":" in self.text else self.text
        return text if port is None else f"{text}:{port}"


def host_of(address: Address) -> Host:
    return Host(str(address), address)


def parse_host(raw: str) -> Host:
    if len(raw) > 1024:
        raise Malformed("the host name is too long")
    if ":" in raw:
        return _parse_ipv6(raw[1:-1] if raw.startswith("[") and raw.endswith("]") else raw)
    text = (raw.lower() if raw.isascii() else _to_ascii(raw)).removesuffix(".")
    if len(text) > 253 or not _NAME.fullmatch(text):
        raise Malformed("the host name is not valid")
    if not _ENDS_IN_NUMBER.search(text):
        return Host(text)
    try:
        # 127.1, 2130706433, 0x7f000001 and 0177.0.0.1 are addresses to every resolver.
        return host_of(IPv4Address(socket.inet_aton(text)))
    except OSError:
        raise Malformed("the host ends in a number but is not an IPv4 address") from None


@lru_cache(maxsize=1024)
def parse_authority(raw: str) -> tuple[Host, int | None]:
    """Read `host`, `host:port` or `[v6]:port`."""
    match = _AUTHORITY.fullmatch(raw)
    if not match:
        raise Malformed("the host or port is not valid")
    port = int(match[2]) if match[2] else None
    if port is not None and not 0 < port < 65536:
        raise Malformed("the port is not between 1 and 65535")
    return parse_host(match[1]), port


def _parse_ipv6(text: str) -> Host:
    if "%" in text:
        raise Malformed("an IPv6 zone is not allowed")
    try:
        return host_of(IPv6Address(text))
    except ValueError:
        raise Malformed("the IPv6 address is not valid") from None


def _to_ascii(raw: str) -> str:
    import idna  # UTS 46. The standard library's codec is IDNA 2003, which maps some names differently.

    try:
        labels = idna.uts46_remap(raw, std3_rules=False).split(".")
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in labels)
    except UnicodeError:
        raise Malformed("the host name cannot be converted to ASCII") from None
