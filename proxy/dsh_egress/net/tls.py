"""TLS towards origins, and reading a client's hello."""

import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from dsh_egress.messages import UserError

_HANDSHAKE = 22
_SERVER_NAME = 0


@lru_cache(maxsize=32)
def client_context(roots: bytes, checks_name: bool = True) -> ssl.SSLContext:
    """Without `checks_name`, the caller must call `require_name`."""
    context = new_client_context(roots)
    context.check_hostname = checks_name
    context.set_alpn_protocols(["http/1.1"])
    return context


@lru_cache(maxsize=2)
def own_context(roots: bytes) -> ssl.SSLContext:
    """For the proxy's own connections, which other threads and libraries make."""
    return new_client_context(roots)


def new_client_context(roots: bytes) -> ssl.SSLContext:
    # Not create_default_context: it honours SSLKEYLOGFILE, and its strict mode rejects many company CAs.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=roots.decode("ascii"))
    except (ssl.SSLError, UnicodeError):
        raise UserError("the trusted roots (SSL_CERT_FILE, --trust) hold a damaged certificate") from None
    return context


@contextlib.contextmanager
def offering_http2(context: ssl.SSLContext) -> Iterator[None]:
    """A connection takes its offer from the context when it is made. A second context would load every root again."""
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        yield
    finally:
        context.set_alpn_protocols(["http/1.1"])


def openssl_can_match(name: str) -> bool:
    """It lets no wildcard stand for a label with an underscore, although curl, Node and browsers do."""
    return "_" not in name.partition(".")[0]


def require_name(tls: ssl.SSLObject, name: str) -> None:
    entries = (tls.getpeercert() or {}).get("subjectAltName", ())
    names = {str(entry[1]).lower() for entry in entries if entry[0] == "DNS"}
    parent = name.partition(".")[2]
    if name not in names and not ("." in parent and f"*.{parent}" in names):
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"Hostname mismatch, certificate is not valid for '{name}'"
        raise error


def starts_like_tls(data: bytes) -> bool:
    return 20 <= data[0] <= 23 and data[1:2] in (b"", b"\x03")  # any record type, so that none can lead


@dataclass(frozen=True)
class Hello:
    server_name: str | None


def read_hello(data: bytes) -> Hello | None:
    """None until all of it is here. Raises ValueError unless it is a ClientHello with a readable name, or none."""
    from mitmproxy.tls import ClientHello

    handshake, at = bytearray(), 0
    while len(handshake) < 4 or len(handshake) < 4 + int.from_bytes(handshake[1:4]):
        size = int.from_bytes(data[at + 3 : at + 5])
        if len(data) < at + 5 + size:
            return None
        if data[at] != _HANDSHAKE or not size:
            raise ValueError("another record comes before the end of the hello")
        handshake += data[at + 5 : at + 5 + size]
        at += 5 + size
    try:
        hello = ClientHello(bytes(handshake[4 : 4 + int.from_bytes(handshake[1:4])]))
    except EOFError:
        raise ValueError("the hello is cut short") from None
    if hello.sni is None and any(kind == _SERVER_NAME for kind, _ in hello.extensions):
        raise ValueError("the server name cannot be read")
    return Hello(hello.sni)
