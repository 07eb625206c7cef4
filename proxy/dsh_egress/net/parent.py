"""A company's parent proxy, and which destinations go through it."""

import base64
import contextlib
import re
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from dsh_egress.messages import UserError
from dsh_egress.model.addresses import is_loopback, known_addresses
from dsh_egress.model.host import Address, Host, Malformed, host_of, parse_authority
from dsh_egress.model.pattern import Index, Pattern, parse_pattern
from dsh_egress.model.url import Url, parse_url


@dataclass(frozen=True)
class Parent:
    url: Url
    bypass: Index[int | None]
    """NO_PROXY: a pattern, and the port that it is limited to."""
    resolves: bool
    raw: str = field(repr=False)

    @property
    def login(self) -> str:
        return self.raw.partition("://")[2].rpartition("@")[0]

    @property
    def authorization(self) -> bytes | None:
        if not (login := self.login):
            return None
        return b"Basic " + base64.b64encode(unquote_to_bytes(login if ":" in login else login + ":"))

    def carries(self, host: Host, port: int, addresses: tuple[Address, ...] = ()) -> bool:
        addresses = addresses or known_addresses(host) or ()
        if any(map(is_loopback, addresses)):
            return False  # the parent's loopback is not ours
        names = (host, *map(host_of, addresses))
        return not any(only in (None, port) for name in names for only in self.bypass.find(name))


def parse_parent(raw: str, no_proxy: str, resolves: bool) -> Parent | None:
    entries = re.findall(r"[^,\s]+", no_proxy)
    if raw.lower() in ("", "none") or "*" in entries:
        return None
    raw = raw if "://" in raw else f"http://{raw}"
    try:
        url = parse_url(raw)
    except Malformed as error:
        raise UserError(
            f"the parent proxy (--parent-proxy or HTTPS_PROXY) cannot be used: {error}. "
            "Write http://[user:password@]host:port, or give --parent-proxy none."
        ) from None
    bypass: list[tuple[Pattern, int | None]] = []
    for entry in entries:
        # NO_PROXY has no standard. An entry that we cannot read sends that traffic to the parent.
        with contextlib.suppress(Malformed):
            text, port = entry.lstrip("*."), None
            if text.count(":") == 1 or "]:" in text:
                host, port = parse_authority(text)
                text = host.text
            pattern = parse_pattern(text)
            bypass.append((pattern if pattern.network else Pattern(pattern.name, "**."), port))
    return Parent(url, Index(bypass), resolves, raw)
