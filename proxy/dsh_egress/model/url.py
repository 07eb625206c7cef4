"""URLs. One that clients would read in different ways is malformed."""

import re
from dataclasses import dataclass
from urllib.parse import urljoin

from dsh_egress.model.host import Host, Malformed, parse_authority
from dsh_egress.model.pattern import Pattern, parse_pattern

DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:")
_URL = re.compile(r"([a-zA-Z]+)://([^/?#\\]*)([/?][^#]*)?(?:#.*)?", re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class UnknownScheme(Malformed):
    pass


@dataclass(frozen=True, slots=True)
class Url:
    tls: bool
    host: Host
    port: int
    target: str = "/"
    """The path and query, as written."""

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def origin(self) -> "Url":
        return Url(self.tls, self.host, self.port)

    @property
    def origin_text(self) -> str:
        scheme, usual_port = ("https", 443) if self.tls else ("http", 80)
        return f"{scheme}://{self.host.authority(None if self.port == usual_port else self.port)}"

    @property
    def pattern(self) -> Pattern:
        """Matches this host alone."""
        return parse_pattern(self.host.text)


def parse_url(raw: str) -> Url:
    raw = _checked(raw)
    scheme = _SCHEME.match(raw)
    if scheme and raw.startswith("//", scheme.end()) and scheme[0][:-1].lower() not in DEFAULT_PORTS:
        raise UnknownScheme("only http, https, ws and wss URLs are handled")
    match = _URL.fullmatch(raw)
    if not match:
        raise Malformed("the URL is not of the form https://host/path")
    default_port = DEFAULT_PORTS[match[1].lower()]
    host, port = parse_authority(match[2].rpartition("@")[2])
    target = match[3] or ""
    return Url(default_port == 443, host, port or default_port, "/" + target.removeprefix("/"))


def follow(base: Url, location: str) -> Url:
    """Where a Location header leads."""
    location = _checked(location)
    if _SCHEME.match(location):
        return parse_url(location)
    if location[:2].replace("\\", "/") == "//":  # a browser reads a backslash as a slash
        return parse_url(("https:" if base.tls else "http:") + location)
    joined = urljoin(f"http://base{base.target}", location)
    return Url(base.tls, base.host, base.port, parse_url(joined).target)


def _checked(raw: str) -> str:
    if _CONTROL.search(raw):
        raise Malformed("the URL holds a control character")
    return raw.strip(" ")
