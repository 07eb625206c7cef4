"""Where audit records are delivered."""

from dataclasses import dataclass

from dsh_egress.model.host import Malformed, parse_authority
from dsh_egress.model.url import Url, parse_url

_SYSLOG_SCHEMES = ("syslog+tls", "syslog")  # either way it is over TLS
_SYSLOG_PORT = 6514


@dataclass(frozen=True, slots=True)
class SinkUrl:
    is_syslog: bool
    url: Url

    def __str__(self) -> str:
        """With no query, which may be secret."""
        if self.is_syslog:
            return f"syslog+tls://{self.url.host.authority(self.url.port)}"
        return self.url.origin_text + self.url.path


def parse_sink_url(raw: str) -> SinkUrl:
    scheme, _, rest = raw.strip().partition("://")
    if scheme.lower() in _SYSLOG_SCHEMES:
        host, port = parse_authority(rest.removesuffix("/"))
        return SinkUrl(True, Url(True, host, port or _SYSLOG_PORT))
    if scheme.lower() not in ("https", "http") or "@" in rest.partition("/")[0]:
        raise Malformed("write https://HOST/v1/logs for OTLP, or syslog+tls://HOST:6514, with no login in it")
    url = parse_url(raw)
    if not (url.tls or url.host.is_localhost):
        raise Malformed("records leave this machine only over TLS: write https://")
    return SinkUrl(False, Url(url.tls, url.host, url.port, "/v1/logs") if url.target == "/" else url)
