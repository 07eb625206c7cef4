"""The dial gate: the one place that connects to an origin, and only to the addresses in a Grant."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address

import aiohappyeyeballs

from dsh_egress.engine.http1 import OriginPeer, TooLarge, connect_request
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits
from dsh_egress.model.host import Address, Malformed, host_of
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.net.parent import Parent
from dsh_egress.net.resolver import LookupFailed, Resolver
from dsh_egress.net.roots import client_context

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_MOST_ADDRESSES = 8


@dataclass(frozen=True, slots=True)
class Grant:
    url: Url
    addresses: tuple[Address, ...]
    """Each of them judged. Empty only when resolution is left to the parent."""
    parent: Parent | None
    roots: bytes = b""
    """The origin's own CA, where a credential file gives one."""


@dataclass(frozen=True, slots=True)
class Link:
    """An open connection to an origin, verified if it is TLS."""

    origin: Url
    peer: OriginPeer
    address: Address | None
    network: frozenset[Address]
    """This machine's addresses when it was dialled. After a change the connection is probably dead."""


def origin_of(url: Url) -> Url:
    return Url(url.tls, url.host, url.port)


class Gate:
    def __init__(self, tls: Callable[[], ssl.SSLContext], resolver: Resolver) -> None:
        self._tls, self._resolver = tls, resolver

    def is_live(self, link: Link) -> bool:
        return link.peer.reusable and link.network == self._resolver.own_addresses()

    async def dial(self, grant: Grant) -> Link:
        url, wire = grant.url, None
        name = url.host.authority(url.port)
        try:
            async with asyncio.timeout(limits.CONNECT_SECONDS):
                if grant.parent:
                    wire, address = await self._through(grant.parent, grant)
                else:
                    wire, address = await _connect(grant.addresses, url.port)
                if url.tls:
                    await wire.start_tls(client_context(grant.roots) if grant.roots else self._tls(), url.host.text)
        except BaseException as error:
            if wire:
                wire.abort()
            if isinstance(error, OSError):
                raise _failure(name, error, in_tls=wire is not None) from None
            raise
        return Link(origin_of(url), OriginPeer(wire), address, self._resolver.own_addresses())

    async def _through(self, parent: Parent, grant: Grant) -> tuple[Wire, Address | None]:
        """The parent is given a checked address. Plain HTTP is tunnelled too: a parent rewrites Host otherwise."""
        url = grant.url
        try:
            parent_addresses = await self._resolver.resolve(parent.url.host)
        except LookupFailed as error:
            raise Refused.because(Reason.CONNECT_FAILED, f"The parent proxy was not found: {error}.") from None
        fields = [(b"Proxy-Authorization", parent.authorization)] if parent.authorization else []
        candidates: list[Address | None] = [*grant.addresses[:_MOST_ADDRESSES]] or [None]
        status = 0
        for address in candidates:
            try:
                tls = (self._tls(), parent.url.host.text) if parent.url.tls else (None, None)
                wire, _ = await _connect(parent_addresses, parent.url.port, *tls)
            except OSError as error:
                raise _failure("the parent proxy", error, in_tls=isinstance(error, ssl.SSLError)) from None
            peer, status = OriginPeer(wire), 0
            peer.send(
                connect_request((host_of(address) if address else url.host).authority(url.port), fields), b"", True
            )
            try:
                status = (await peer.response(limits.CONNECT_SECONDS / min(len(candidates), 3))).status_code
            except (OSError, Malformed, TooLarge):
                pass
            finally:
                if status != 200:
                    wire.abort()
            if status == 200:
                return peer.step_aside(), address
            if 400 <= status < 500:
                break
        advice = {
            407: " It wants a login: put user:password in its URL.",
            403: " It must allow CONNECT to this port and, unless you start with --parent-resolves, to addresses.",
        }
        answer = f"answered {status}" if status else "did not answer"
        why = f"The parent proxy {answer} when asked for {url.host.authority(url.port)}.{advice.get(status, '')}"
        raise Refused.because(Reason.CONNECT_FAILED, why)


async def _connect(
    addresses: tuple[Address, ...], port: int, tls: ssl.SSLContext | None = None, name: str | None = None
) -> tuple[Wire, Address]:
    by_family = [[a for a in addresses if a.version == version][: _MOST_ADDRESSES // 2] for version in (4, 6)]
    targets: list[aiohappyeyeballs.AddrInfoType] = [
        (family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(address), port))
        for family, members in zip((socket.AF_INET, socket.AF_INET6), by_family, strict=True)
        for address in members
    ]
    raw = await aiohappyeyeballs.start_connection(targets, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    try:
        address = ip_address(raw.getpeername()[0])
        keep_alive(raw)
        _, wire = await asyncio.get_running_loop().create_connection(Wire, sock=raw, ssl=tls, server_hostname=name)
    except BaseException:
        raw.close()
        raise
    return wire, address


def keep_alive(raw: socket.socket) -> None:
    """Notice a dead peer within two minutes, and keep a NAT from forgetting a stream that idles."""
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def out_of_descriptors(error: BaseException) -> Refused | None:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return Refused.because(Reason.LIMIT_EXCEEDED, "The proxy has no file descriptors left; try again soon.")
    return None


def _failure(name: str, error: OSError, in_tls: bool) -> Refused:
    """The system's own text is left out, since it can hold the address."""
    if isinstance(error, TimeoutError):
        why = f"{name} did not answer within {limits.CONNECT_SECONDS} s."
        return Refused.because(Reason.CONNECT_FAILED, why, timed_out=True)
    if isinstance(error, ssl.SSLCertVerificationError):
        why = f"The certificate of {name} was not accepted: {error.verify_message.rstrip('.')}."
        return Refused.because(Reason.UPSTREAM_TLS_FAILED, f"{why} A company's own root is added with --trust.")
    if in_tls:
        detail = getattr(error, "reason", None) or "the connection closed"
        return Refused.because(Reason.UPSTREAM_TLS_FAILED, f"TLS with {name} failed: {detail}.")
    detail = errno.errorcode.get(error.errno or 0, "no address answered")
    return out_of_descriptors(error) or Refused.because(
        Reason.CONNECT_FAILED, f"Could not connect to {name}: {detail}."
    )
