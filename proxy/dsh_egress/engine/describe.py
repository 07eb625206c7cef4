"""From a request's head to where it really goes. Every name that it carries must agree."""

from mitmproxy import http

from dsh_egress.engine.flow import Tunnel
from dsh_egress.model.host import Host, Malformed, parse_authority, parse_host
from dsh_egress.model.url import DEFAULT_PORTS, UnknownScheme, Url
from dsh_egress.model.verdict import Reason, Refused


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def headers_of(head: http.Request) -> dict[bytes, str]:
    headers: dict[bytes, str] = {}
    for name, value in head.data.headers.fields:
        key = name.lower()
        headers[key] = f"{headers[key]}, {text(value)}" if key in headers else text(value)
    return headers


def tunnel_of(head: http.Request) -> Tunnel:
    host, port = parse_authority(text(head.data.authority))
    if port is None:
        raise Malformed("CONNECT needs a host and a port")
    return Tunnel(host, port)


def url_of(head: http.Request, tunnel: Tunnel | None) -> Url:
    """The dial target. A Host header is only the client's claim, so it never chooses one."""
    target = text(head.data.path)
    if tunnel:
        return Url(tunnel.tls, tunnel.host, tunnel.port, target)
    scheme = text(head.data.scheme)
    if not scheme:
        raise Malformed("this is a proxy, so a request needs a whole URL or CONNECT")
    if scheme not in ("http", "https"):
        raise UnknownScheme("only http and https URLs are handled")
    host, port = parse_authority(text(head.data.authority))
    return Url(scheme == "https", host, port or DEFAULT_PORTS[scheme], target)


def check_agreement(head: http.Request, host_header: str | None, url: Url, tunnel: Tunnel | None) -> None:
    if host_header is not None:
        _agree(url, "Host header", host_header)  # two of them are joined by a comma, which no host has
    elif head.data.http_version != b"HTTP/1.0":
        raise Malformed("the Host header is missing")
    if tunnel and head.data.authority:
        _agree(url, "request target", text(head.data.authority))
    if tunnel and tunnel.server_name is not None and not names_host(tunnel.server_name, url.host):
        raise mismatch(url.host, "TLS server name")


def names_host(name: str, host: Host) -> bool:
    try:
        return name == host.text or parse_host(name).key == host.key
    except Malformed:
        return False


def mismatch(host: Host, what: str) -> Refused:
    return Refused.because(Reason.HOST_MISMATCH, f"The {what} does not name {host.text}, where the connection goes.")


def _agree(url: Url, what: str, authority: str) -> None:
    try:
        host, port = parse_authority(authority)
    except Malformed:
        raise mismatch(url.host, what) from None
    if host.key != url.host.key or port not in (None, url.port):
        raise mismatch(url.host, what)
