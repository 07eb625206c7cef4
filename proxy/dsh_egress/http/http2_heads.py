"""HTTP/2 heads, checked as RFC 9113, section 8, asks, and turned into the HTTP/1.1 form that every check reads.

Nothing that passes here can change its meaning when it is written out as HTTP/1.1.
"""

import re
import time
from collections.abc import Iterable

from mitmproxy import http

from dsh_egress.http.heads import LENGTH, TOKEN
from dsh_egress.http.messages import Fields, make_request, make_response
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused

type Block = Iterable[tuple[bytes, bytes]]

_NAME = re.compile(rb":?[!#$%&'*+.^_`|~0-9a-z-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_METHOD = re.compile(TOKEN)
_PATH = re.compile(rb"/[^\x00-\x20\x7f]*|\*")
_ONE_HOP = frozenset({b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"})


def request_of(block: Block, has_body: bool) -> tuple[http.Request, int | None]:
    """And the length that it declares."""
    pseudo, fields, length = _split(block, {b":method", b":scheme", b":authority", b":path"})
    method, path = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
    if method == b"CONNECT":
        raise Refused.because(Reason.PROTOCOL_NOT_ALLOWED, "A tunnel cannot hold another tunnel.")
    if not (_METHOD.fullmatch(method) and _PATH.fullmatch(path) and pseudo.get(b":scheme") in (b"http", b"https")):
        raise Malformed("the request's method, scheme or path is not valid")
    if length and not has_body:
        raise Malformed("the body's length is not what was declared")
    cookies = [value for name, value in fields if name == b"cookie"]
    written = [(name.title(), value) for name, value in fields if name != b"cookie"]  # some servers mind the case
    written += [(b"Cookie", b"; ".join(cookies))] if cookies else []
    written += [(b"Transfer-Encoding", b"chunked")] if has_body and length is None else []
    if (authority := pseudo.get(b":authority", b"")) and not any(name == b"host" for name, _ in fields):
        written.insert(0, (b"Host", authority))
        authority = b""
    return make_request(method, b"", authority, path, b"HTTP/1.1", tuple(written), time.time()), length


def response_of(block: Block) -> tuple[http.Response, int | None]:
    pseudo, fields, length = _split(block, {b":status"})
    if not re.fullmatch(rb"[2-9]\d\d", status := pseudo.get(b":status", b"")):
        raise Malformed("the response's status is not valid")
    return make_response(int(status), b"", b"HTTP/1.1", tuple(fields), time.time()), length


def trailers_of(block: Block) -> Fields:
    return tuple(_split(block, set())[1])


def request_block(request: http.Request) -> Block:
    data, fields = request.data, _for_http2(request.data.headers.fields)
    authority = next((value for name, value in fields if name == b"host"), b"")
    pseudo = [(b":method", data.method), (b":scheme", data.scheme), (b":authority", authority), (b":path", data.path)]
    return [*pseudo, *(field for field in fields if field[0] != b"host")]


def response_block(response: http.Response) -> Block:
    """Less the fields that a client overlooks in HTTP/1, and takes for an error in HTTP/2."""
    status, fields = response.data.status_code, _for_http2(response.data.headers.fields)
    unwanted = (b"te", b"content-length") if status == 204 else (b"te",)
    kept = (field for field in fields if field[0] not in unwanted and not _CONTROL.search(field[1]))
    return [(b":status", b"%d" % status), *kept]


def _for_http2(fields: Fields) -> list[tuple[bytes, bytes]]:
    return [(lower, value) for name, value in fields if (lower := name.lower()) not in _ONE_HOP]


def _split(block: Block, known: set[bytes]) -> tuple[dict[bytes, bytes], list[tuple[bytes, bytes]], int | None]:
    pseudo: dict[bytes, bytes] = {}
    fields, length = [], None
    for name, value in block:
        if not _NAME.fullmatch(name) or _CONTROL.search(value) or name in _ONE_HOP:
            raise Malformed("a header is not valid HTTP/2")
        if not name.startswith(b":"):
            fields.append((name, value.strip(b" \t")))
        elif fields or name in pseudo or name not in known:
            raise Malformed("a pseudo-header is unknown, repeated or out of place")
        else:
            pseudo[name] = value
        if name == b"content-length":
            if length is not None or not LENGTH.fullmatch(value):
                raise Malformed("the body's length is not valid")
            length = int(value)
        if len(fields) > limits.HEAD_FIELDS:
            raise HeadTooLarge
    return pseudo, fields, length
