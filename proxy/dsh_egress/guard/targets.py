"""Where a request really goes. A Host header is only the client's claim, so every name that it carries must agree."""

from mitmproxy import http

from dsh_egress.guard.state import Tunnel
from dsh_egress.model.host import Host, Malformed, parse_authority, parse_host
from dsh_egress.model.url import DEFAULT_PORTS, UnknownScheme, Url
from dsh_egress.model.verdict import Reason, Refused


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def aim(request: http.Request, tunnel: Tunnel | None) -> None:
    """Set a new request's host, port and scheme, as mitmproxy does: from its tunnel, or else from its target."""
    data = request.data
    if tunnel:
        data.host, data.port, data.scheme = tunnel.host.text, tunnel.port, b"https" if tunnel.tls else b"http"
        return
    is_connect = data.method == b"CONNECT"
    if not (is_connect or data.scheme):
        raise Malformed("this is a proxy, so a request needs a whole URL or CONNECT")
    if not is_connect and data.scheme not in (b"http", b"https"):
        raise UnknownScheme("only http and https URLs are handled")
    host, port = parse_authority(text(data.authority))
    if is_connect and port is None:
        raise Malformed("CONNECT needs a host and a port")
    data.host, data.port = host.text, port or DEFAULT_PORTS[text(data.scheme)]
    if not is_connect:
        data.authority = b""


def tunnel_of(connect: http.Request) -> Tunnel:
    return Tunnel(parse_host(connect.data.host), connect.data.port)


def url_of(request: http.Request, tunnel: Tunnel | None) -> Url:
    """After other addons have had their say."""
    data = request.data
    host = tunnel.host if tunnel and data.host == tunnel.host.text else parse_host(data.host)
    return Url(data.scheme == b"https", host, data.port, text(data.path))


def check_agreement(request: http.Request, host_header: bytes | None, url: Url, tunnel: Tunnel | None) -> None:
    if host_header is not None:
        _agree(url, "Host header", host_header)  # two of them are joined by a comma, which no host has
    elif request.data.http_version != b"HTTP/1.0":
        raise Malformed("the Host header is missing")
    if request.data.authority:
        _agree(url, "request target", request.data.authority)
    if tunnel and tunnel.server_name is not None and not names_host(tunnel.server_name, tunnel.host):
        raise mismatch(tunnel.host, "TLS server name")


def names_host(name: str, host: Host) -> bool:
    try:
        return name == host.text or parse_host(name).key == host.key
    except Malformed:
        return False


def mismatch(host: Host, what: str) -> Refused:
    return Refused.because(Reason.HOST_MISMATCH, f"The {what} does not name {host.text}, where the connection goes.")


def _agree(url: Url, what: str, authority: bytes) -> None:
    try:
        host, port = parse_authority(text(authority))
    except Malformed:
        raise mismatch(url.host, what) from None
    if host.key != url.host.key or port not in (None, url.port):
        raise mismatch(url.host, what)
