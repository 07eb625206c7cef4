"""Tells what a tunnel carries from the client's first bytes."""

import re
from enum import Enum, auto

from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.net.tls import starts_like_tls

_REQUEST_LINE = re.compile(rb"[\r\n]*[!-~]+ [^\n]* HTTP/1\.[01]\r?\n")
_REQUEST_LINE_START = re.compile(rb"[\r\n]*(?:[A-Z_-]{0,24}|[A-Z_-]{1,24} [^\n]*)")


class Carries(Enum):
    NOTHING = auto()
    TLS = auto()
    HTTP = auto()
    HTTP2 = auto()
    SSH = auto()
    OTHER = auto()


def classify(data: bytes, ended: bool) -> Carries | None:
    """None until there is enough to tell."""
    if data and starts_like_tls(data):
        return Carries.TLS
    if not ended and _REQUEST_LINE_START.fullmatch(data):
        if len(data) > limits.HEAD_BYTES:
            raise HeadTooLarge
        return None
    if not data.strip():
        return Carries.NOTHING
    if data.startswith(b"PRI * HTTP/2.0\r\n"):
        return Carries.HTTP2
    if _REQUEST_LINE.match(data):
        return Carries.HTTP
    return Carries.SSH if data.startswith(b"SSH-") else Carries.OTHER
