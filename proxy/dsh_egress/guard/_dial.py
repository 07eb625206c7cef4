"""Opens a connection to addresses that the gate has judged. Nothing but the gate may import this."""

import asyncio
import contextlib
import errno
import socket
import ssl
from dataclasses import dataclass
from ipaddress import ip_address

import aiohappyeyeballs

from dsh_egress.http.http1 import OriginConnection
from dsh_egress.http.messages import make_request
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.model.host import Address, Malformed, host_of
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.net import tls
from dsh_egress.net.lookup import LookupFailed, NameResolver
from dsh_egress.net.parent import Parent
from dsh_egress.net.wire import Wire, keep_alive

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_MOST_ADDRESSES = 8
_PARENT_ADVICE = {
    407: " It wants a login: put user:password in its URL.",
    403: " It must allow CONNECT to this port and, unless you start with --parent-resolves, to addresses.",
}


@dataclass(frozen=True, slots=True)
class Route:
    url: Url
    addresses: tuple[Address, ...]
    """Empty only when resolution is left to the parent."""
    roots: bytes
    parent: Parent | None
    parents_roots: bytes
    offers_http2: bool


async def dial(route: Route, resolver: NameResolver) -> tuple[Wire, Address | None]:
    url, wire = route.url, None
    try:
        async with asyncio.timeout(limits.CONNECT_SECONDS):
            if route.parent:
                wire, address = await _through(route.parent, route, resolver)
            else:
                wire, address = await _connect(route.addresses, url.port)
            if url.tls:
                await _start_tls(wire, url.host.text, route)
    except BaseException as error:
        if wire:
            wire.abort()
        if isinstance(error, OSError) and error.errno not in (errno.EMFILE, errno.ENFILE):
            raise _failure(url.host.authority(url.port), error, in_tls=wire is not None) from None
        raise
    return wire, address


async def _start_tls(wire: Wire, name: str, route: Route) -> None:
    context = tls.client_context(route.roots) if tls.openssl_can_match(name) else tls.client_context(route.roots, False)
    with tls.offering_http2(context) if route.offers_http2 else contextlib.nullcontext():
        handshake = wire.start_tls(context, name)
    secured = await handshake
    if not context.check_hostname:
        tls.require_name(secured, name)


async def _through(parent: Parent, route: Route, resolver: NameResolver) -> tuple[Wire, Address | None]:
    """The parent is given a checked address. Plain HTTP is tunnelled too: a parent rewrites Host otherwise."""
    url = route.url
    try:
        parent_addresses = await resolver.resolve(parent.url.host)
    except LookupFailed as error:
        raise Refused.because(Reason.CONNECT_FAILED, f"The parent proxy was not found: {error}.") from None
    secure = (tls.client_context(route.parents_roots), parent.url.host.text) if parent.url.tls else (None, None)
    candidates: list[Address | None] = [*route.addresses[:_MOST_ADDRESSES]] or [None]
    status = 0
    for address in candidates:
        try:
            wire, _ = await _connect(parent_addresses, parent.url.port, *secure)
        except OSError as error:
            raise _failure("the parent proxy", error, in_tls=isinstance(error, ssl.SSLError)) from None
        target = (host_of(address) if address else url.host).authority(url.port).encode()
        status = await _ask_for_tunnel(wire, parent, target, limits.CONNECT_SECONDS / min(len(candidates), 3))
        if status == 200:
            return wire, address
        if 400 <= status < 500:
            break
    answer = f"answered {status}" if status else "did not answer"
    why = f"The parent proxy {answer} when asked for {url.host.authority(url.port)}.{_PARENT_ADVICE.get(status, '')}"
    raise Refused.because(Reason.CONNECT_FAILED, why)


async def _ask_for_tunnel(wire: Wire, parent: Parent, target: bytes, seconds: float) -> int:
    """The status, or 0 for no answer. Unless it is 200, the connection is closed."""
    login = ((b"Proxy-Authorization", parent.authorization),) if parent.authorization else ()
    stream, status = OriginConnection(wire), 0
    stream.send(make_request(b"CONNECT", b"", target, b"", b"HTTP/1.1", ((b"Host", target), *login), 0), b"", True)
    try:
        status = (await stream.response(seconds)).status_code
    except (OSError, Malformed, HeadTooLarge):
        pass
    finally:
        if status != 200:
            wire.abort()
    return status


async def _connect(
    addresses: tuple[Address, ...], port: int, context: ssl.SSLContext | None = None, name: str | None = None
) -> tuple[Wire, Address]:
    targets: list[aiohappyeyeballs.AddrInfoType] = []
    for version, family in ((4, socket.AF_INET), (6, socket.AF_INET6)):
        members = [address for address in addresses if address.version == version][: _MOST_ADDRESSES // 2]
        targets += [(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(one), port)) for one in members]
    raw = await aiohappyeyeballs.start_connection(targets, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    try:
        address = ip_address(raw.getpeername()[0])
        keep_alive(raw)
        _, wire = await asyncio.get_running_loop().create_connection(Wire, sock=raw, ssl=context, server_hostname=name)
    except BaseException:
        raw.close()
        raise
    return wire, address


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
    return Refused.because(Reason.CONNECT_FAILED, f"Could not connect to {name}: {detail}.")
