"""HTTP/1 heads: llhttp reads their fields, and we settle how each message is framed (RFC 9112, section 6).

A request must be strictly valid. A response may have the slips that curl forgives, provided that it has one
reading. Either is written out again from its parts, so the next hop never sees the original's spelling.
"""

import re
import time
from enum import Enum, auto

import httptools
from mitmproxy import http

from dsh_egress.http.messages import Fields, by_name, make_request, make_response, without
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed

TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+"  # RFC 9110, section 5.6.2
_HEAD_END = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"(%s) ([^\x00-\x20\x7f]+) (HTTP/1\.[01])(?=\r\n)" % TOKEN)
_ABSOLUTE_TARGET = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)")
_STATUS_LINE = re.compile(rb"(HTTP/1\.[01]) +([1-9]\d\d)(?: ([^\r\n\0]*))?(?=\r?\n)")
_SLOPPY_FIELD = re.compile(rb"(%s)[ \t]*:[ \t]*([^\r\0]*)" % TOKEN)
LENGTH = re.compile(rb"\d{1,18}")
_MOST_EMPTY_LINE_BYTES = 1000
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})


class Framing(Enum):
    CHUNKED = auto()
    UNTIL_CLOSE = auto()


type BodySize = int | Framing


class _Collector:
    def __init__(self) -> None:
        self.fields: list[tuple[bytes, bytes]] = []
        self.is_complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.is_complete = True


class HeadReader:
    """Gathers one head after another. Empty lines before each are skipped (RFC 9112, section 2.2)."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._skipped = 0

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The head and what follows it, or nothing until it is whole."""
        buffer = self._buffer
        if not buffer:
            text = data.lstrip(b"\r\n")
            self._skipped += len(data) - len(text)
            data = text
            if self._skipped > _MOST_EMPTY_LINE_BYTES:
                raise HeadTooLarge
        searched = max(0, len(buffer) - 2)
        buffer += data
        end = _HEAD_END.search(buffer, searched, limits.HEAD_BYTES)
        if not end:
            if len(buffer) >= limits.HEAD_BYTES:
                raise HeadTooLarge
            return b"", b""
        size = end.end()
        if buffer.count(b"\n", 0, size) > limits.HEAD_FIELDS + 2:
            raise HeadTooLarge
        self._buffer, self._skipped = bytearray(), 0
        return bytes(buffer[:size]), data[len(data) - (len(buffer) - size) :]


def closes_connection(message: http.Message, headers: dict[bytes, bytes]) -> bool:
    return message.data.http_version == b"HTTP/1.0" or b"close" in headers.get(b"connection", b"").lower()


def parse_request(head: bytes) -> tuple[http.Request, BodySize]:
    if not (line := _REQUEST_LINE.match(head)):
        raise Malformed("the request line is not valid HTTP")
    method, target, version = line.groups()
    # llhttp knows only some methods, and rejects some targets that servers take, so it gets a line of ours.
    fields = _read_fields(httptools.HttpRequestParser, b"POST / HTTP/1.1" + head[line.end() :])
    if fields is None:
        raise Malformed("a header is not valid HTTP, or the body is framed in two ways")
    scheme = authority = b""
    if method == b"CONNECT":
        authority, target = target, b""
    elif not target.startswith(b"/") and target != b"*":
        if not (absolute := _ABSOLUTE_TARGET.fullmatch(target)):
            raise Malformed("the request's target is not valid")
        scheme, authority, target = absolute[1].lower(), absolute[2], b"/" + absolute[3].removeprefix(b"/")
    request = make_request(method, scheme, authority, target, version, fields, time.time())
    return request, _request_size(by_name(fields), version)


def parse_response(head: bytes, method: bytes) -> tuple[http.Response, BodySize]:
    if not (line := _STATUS_LINE.match(head)):
        raise Malformed("the response is not valid HTTP")
    version, status, reason = line[1], int(line[2]), line[3] or b""
    rest = head[line.end() :]
    fields = _read_fields(httptools.HttpResponseParser, b"HTTP/1.1 200 OK" + rest)
    if fields is None:
        fields = _read_sloppy_fields(rest)
    fields, size = _response_framing(fields)
    if status < 200 or status in (204, 304):
        fields, size = without(fields, {b"transfer-encoding"}), 0
    elif method == b"HEAD" or (method == b"CONNECT" and status < 300):
        size = 0
    return make_response(status, reason, version, fields, time.time()), size


def is_interim(response: http.Response) -> bool:
    return response.data.status_code < 200 and response.data.status_code != 101


def request_head(request: http.Request) -> bytes:
    data = request.data
    target = data.authority if data.method == b"CONNECT" else data.path
    return _head(b"%s %s %s" % (data.method, target, data.http_version), data.headers.fields)


def response_head(response: http.Response) -> bytes:
    data = response.data
    return _head(b"%s %d %s" % (data.http_version, data.status_code, data.reason), data.headers.fields)


def _head(line: bytes, fields: Fields) -> bytes:
    return b"\r\n".join([line, *map(b": ".join, fields), b"", b""])


def _read_fields(
    parser: type[httptools.HttpRequestParser | httptools.HttpResponseParser], head: bytes
) -> Fields | None:
    collector = _Collector()
    try:
        parser(collector).feed_data(head)
    except httptools.HttpParserUpgrade:
        pass
    except httptools.HttpParserError:
        return None
    return tuple(collector.fields) if collector.is_complete else None


def _read_sloppy_fields(lines: bytes) -> Fields:
    """Bare line feeds, folded lines, and space before a colon. A line whose name is no token is dropped."""
    unfolded = re.sub(rb"\r?\n[ \t]+", b" ", lines)
    fields = []
    for line in re.split(rb"\r?\n", unfolded):
        if b"\r" in line or b"\0" in line:
            raise Malformed("a header holds a control character")
        if field := _SLOPPY_FIELD.fullmatch(line):
            fields.append((field[1], field[2].rstrip(b" \t")))
    return tuple(fields)


def _request_size(headers: dict[bytes, bytes], version: bytes) -> BodySize:
    coding, length = headers.get(b"transfer-encoding"), headers.get(b"content-length")
    if coding is not None:
        if coding.lower() != b"chunked" or length is not None or version == b"HTTP/1.0":
            raise Malformed("the only transfer coding handled is chunked, by itself and in HTTP/1.1")
        return Framing.CHUNKED
    if length is not None and not LENGTH.fullmatch(length):
        raise Malformed("the body's length is not valid")
    return int(length or 0)


def _response_framing(fields: Fields) -> tuple[Fields, BodySize]:
    """The fields with the framing stated once, and that framing."""
    headers = by_name(fields)
    coding, length = headers.get(b"transfer-encoding"), headers.get(b"content-length")
    if coding is None and length is not None and LENGTH.fullmatch(length):
        return fields, int(length)
    if length is None and coding is not None and coding.lower() == b"chunked":
        return fields, Framing.CHUNKED
    others = without(fields, _FRAMING)
    codings = list(dict.fromkeys(name.strip() for name in (coding or b"").lower().split(b",")))
    if codings := [name for name in codings if name not in (b"", b"identity")]:
        size = Framing.CHUNKED if codings[-1] == b"chunked" else Framing.UNTIL_CLOSE
        return (*others, (b"Transfer-Encoding", b", ".join(codings))), size
    if length is None:
        return others, Framing.UNTIL_CLOSE
    lengths = {value.strip() for value in length.split(b",")}
    if len(lengths) > 1 or not LENGTH.fullmatch(length := lengths.pop()):
        raise Malformed("the body's length is not valid")
    return (*others, (b"Content-Length", length)), int(length)
