"""Tells what a tunnel carries from the client's first bytes, which stay unread."""

import re
import time
from enum import Enum, auto

from dsh_egress.engine.borrowed import parse_client_hello
from dsh_egress.engine.http1 import TooLarge
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits

_REQUEST_LINE = re.compile(rb"[\r\n]*[!-~]+ [^\n]* HTTP/1\.[01]\r?\n")
_REQUEST_LINE_START = re.compile(rb"[\r\n]*(?:[A-Z_-]{0,24}|[A-Z_-]{1,24} [^\n]*)")


class Carries(Enum):
    NOTHING = auto()
    TLS = auto()
    HTTP = auto()
    SSH = auto()
    OTHER = auto()


def _is_tls(data: bytes) -> bool:
    return 20 <= data[0] <= 23 and data[1:2] in (b"", b"\x03")  # any record type, so that none can lead


async def sniff(wire: Wire, seconds: float) -> tuple[Carries, bytes]:
    data = await wire.read(seconds)
    deadline = time.monotonic() + limits.HEAD_SECONDS
    while data and not _is_tls(data) and _REQUEST_LINE_START.fullmatch(data) and not wire.ended:
        data += await _more(wire, data, deadline)
    wire.unread(data)
    if not data.strip():
        return Carries.NOTHING, data
    if _is_tls(data):
        return Carries.TLS, data
    if _REQUEST_LINE.match(data):
        return Carries.HTTP, data
    return Carries.SSH if data.startswith(b"SSH-") else Carries.OTHER, data


async def server_name(wire: Wire) -> str | None:
    """For an opaque tunnel: the name in the ClientHello, "" if it has none, None if this is not TLS.

    A hello that cannot be read gives a name that matches no host.
    """
    data = await wire.read(limits.TUNNEL_IDLE_SECONDS)
    deadline = time.monotonic() + limits.HEAD_SECONDS
    try:
        while data and _is_tls(data):
            if hello := parse_client_hello(data):
                named = any(kind == 0 for kind, _ in hello.extensions)
                return hello.sni or "?" * named
            if wire.ended and not wire.buffered:
                return "?"
            data += await _more(wire, data, deadline)
    except ValueError:
        return "?"
    finally:
        wire.unread(data)
    return None


def offers_only_http2(hello: bytes) -> bool:
    try:
        parsed = parse_client_hello(hello) if b"\x02h2" in hello else None
    except ValueError:
        return False
    return parsed is not None and b"h2" in parsed.alpn_protocols


async def _more(wire: Wire, data: bytes, deadline: float) -> bytes:
    if len(data) > limits.HEAD_BYTES:
        raise TooLarge
    return await wire.read(deadline - time.monotonic())
