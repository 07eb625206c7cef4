"""mitmproxy's Request and Response, made from parts that are already known to be bytes."""

from mitmproxy import http

type Fields = tuple[tuple[bytes, bytes], ...]


# mitmproxy checks the type of every field of every message, which would be a quarter of a request's cost.
class _RequestData(http.RequestData):
    def __post_init__(self) -> None:
        pass


class _ResponseData(http.ResponseData):
    def __post_init__(self) -> None:
        pass


def make_request(
    method: bytes, scheme: bytes, authority: bytes, path: bytes, version: bytes, fields: Fields, now: float
) -> http.Request:
    """Its host and port are for the caller to set."""
    request = http.Request.__new__(http.Request)
    request.data = _RequestData(
        version, _headers(fields), None, None, now, None, "", 0, method, scheme, authority, path
    )
    return request


def make_response(status: int, reason: bytes, version: bytes, fields: Fields, now: float) -> http.Response:
    response = http.Response.__new__(http.Response)
    response.data = _ResponseData(version, _headers(fields), None, None, now, None, status, reason)
    return response


def _headers(fields: Fields) -> http.Headers:
    headers = http.Headers.__new__(http.Headers)
    headers.fields = fields
    return headers


def by_name(fields: Fields) -> dict[bytes, bytes]:
    """By lower-case name, with the values of a repeated one joined."""
    headers = {name.lower(): value for name, value in fields}
    if len(headers) < len(fields):
        values: dict[bytes, list[bytes]] = {}
        for name, value in fields:
            values.setdefault(name.lower(), []).append(value)
        headers = {name: b", ".join(listed) for name, listed in values.items()}
    return headers


def without(fields: Fields, names: set[bytes] | frozenset[bytes]) -> Fields:
    return tuple(field for field in fields if field[0].lower() not in names)


def with_length(fields: Fields, size: int) -> Fields:
    """With the framing that a body of this size needs. Chunked framing suits any."""
    headers = by_name(fields)
    if b"transfer-encoding" in headers or headers.get(b"content-length", b"0") == b"%d" % size:
        return fields
    return (*without(fields, {b"content-length"}), (b"Content-Length", b"%d" % size))


def state_length(response: http.Response, request: http.Request) -> None:
    """For a response that is all here, and that an addon may have edited."""
    has_body = request.data.method != b"HEAD" and response.status_code not in (101, 204, 304)
    if has_body and "transfer-encoding" not in response.headers:
        response.headers["Content-Length"] = str(len(response.raw_content or b""))


def is_event_stream(response: http.Response) -> bool:
    return "event-stream" in response.headers.get("content-type", "")


def head_size(request: http.Request) -> int:
    """As HTTP/1.1 writes it."""
    data = request.data
    line = len(data.method) + len(data.path) + len(b"  HTTP/1.1\r\n\r\n")
    return line + sum([len(name) + len(value) + len(b": \r\n") for name, value in data.headers.fields])
