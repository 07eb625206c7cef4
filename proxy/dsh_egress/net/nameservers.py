"""Who is asked for a name: /etc/hosts, then the system's name servers or the ones that were set."""

import contextlib
import re
import ssl
from collections.abc import Callable, Sequence
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.message
import dns.nameserver

from dsh_egress.messages import UserError
from dsh_egress.model import limits
from dsh_egress.model.host import Address, Malformed, parse_authority, parse_host
from dsh_egress.model.url import parse_url

HOSTS = Path("/etc/hosts")
RESOLV_CONF = Path("/etc/resolv.conf")
SECONDS_PER_SERVER = 1.5

type Servers = list[dns.asyncresolver.Resolver]
"""A resolver for each server, so that they can be asked at the same time."""


class OverHttps(dns.nameserver.DoHNameserver):
    """RFC 8484. dnspython's own client needs a newer h2 than mitmproxy admits."""

    def __init__(self, url: str, tls: Callable[[], ssl.SSLContext]) -> None:
        super().__init__(url)
        self._tls = tls

    @cached_property
    def _client(self) -> Any:
        import httpx

        return httpx.AsyncClient(verify=self._tls(), trust_env=False)

    async def async_query(
        self, request: dns.message.QueryMessage, timeout: float, *_: Any, **__: Any
    ) -> dns.message.Message:
        import httpx

        headers = dict.fromkeys(("Accept", "Content-Type"), "application/dns-message")
        try:
            reply = await self._client.post(self.url, content=request.to_wire(), headers=headers)
            answer = dns.message.from_wire(reply.raise_for_status().content)
        except httpx.HTTPError as error:
            raise OSError(type(error).__name__) from None
        if not request.is_response(answer):
            raise dns.exception.FormError
        return answer


def read_hosts() -> dict[str, tuple[Address, ...]]:
    table: dict[str, tuple[Address, ...]] = {}
    with contextlib.suppress(FileNotFoundError):
        for line in HOSTS.read_text("utf-8-sig", "replace").splitlines():
            fields = line.partition("#")[0].split()
            for name in fields[1:]:
                with contextlib.suppress(ValueError):
                    key = parse_host(name).text
                    table[key] = (*table.get(key, ()), ip_address(fields[0]))
    return table


def system_servers() -> Servers:
    """As glibc reads resolv.conf: a line that it cannot use is skipped, and with no server the local one is asked."""
    addresses = []
    with contextlib.suppress(FileNotFoundError):
        for word in re.findall(r"(?m)^\s*nameserver[ \t]+([^\s#;]+)", RESOLV_CONF.read_text("utf-8-sig", "replace")):
            with contextlib.suppress(ValueError):
                addresses.append(str(ip_address(word)))
    return [_resolver(dns.nameserver.Do53Nameserver(address)) for address in addresses or ["127.0.0.1"]]


def parse_servers(entries: Sequence[str]) -> dict[str, list[str | tuple[str, int]]]:
    """Read `[DOMAIN=]SERVER` entries into URLs and addresses by domain; "" stands for every other name."""
    servers: dict[str, list[str | tuple[str, int]]] = {}
    for entry in entries:
        domain, _, server = ("", "", entry) if entry.startswith("https://") else entry.partition("=")
        domain, server = (domain, server) if server else ("", domain)
        try:
            servers.setdefault(domain and parse_host(domain).text, []).append(_server(server))
        except Malformed:
            raise UserError(
                f"--dns {entry}: write an IP address, IP:PORT or an https URL, after an optional DOMAIN="
            ) from None
    return servers


def set_resolvers(entries: Sequence[str], tls: Callable[[], ssl.SSLContext]) -> dict[str, Servers]:
    def resolver(server: str | tuple[str, int]) -> dns.asyncresolver.Resolver:
        return _resolver(OverHttps(server, tls) if isinstance(server, str) else dns.nameserver.Do53Nameserver(*server))

    return {domain: list(map(resolver, servers)) for domain, servers in parse_servers(entries).items()}


def _server(text: str) -> str | tuple[str, int]:
    if text.startswith("https://"):
        parse_url(text)
        return text
    host, port = (parse_host(text), None) if text.count(":") > 1 and "]" not in text else parse_authority(text)
    if host.address is None:
        raise Malformed
    return host.text, port or 53


def _resolver(server: dns.nameserver.Nameserver) -> dns.asyncresolver.Resolver:
    resolver = dns.asyncresolver.Resolver(configure=False)
    resolver.nameservers = [server]
    resolver.timeout = limits.DNS_SECONDS
    return resolver
