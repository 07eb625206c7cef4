"""Serves the page of `dsh web` with a Content-Security-Policy that keeps the user's browser at home.

The browser is outside the confinement, and would otherwise fetch any image that the model's reply names. The
server inside is not trusted: each connection carries one request, and the response's head is rebuilt.
"""

import json
import re
from collections.abc import Awaitable, Callable

from dsh_egress.model import limits
from dsh_egress.net.relay import copy, together
from dsh_egress.net.wire import Wire

REPORT_PATH = b"/.dsh-egress/blocked"
_ADDED = [
    b"Content-Security-Policy: default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; form-action 'self'; "
    b"base-uri 'self'; report-uri " + REPORT_PATH,
    b"X-DNS-Prefetch-Control: off",
]
# Each of these can make a browser contact another host.
_REMOVED = re.compile(
    rb"(?i)content-security-policy.*|link|refresh|nel|report-to|reporting-endpoints|alt-svc|speculation-rules"
    rb"|attribution-reporting-.*|x-dns-prefetch-control|connection|keep-alive"
)
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})[ -~]*")
_HEADER = re.compile(rb"([!#$%&'*+.^_`|~\w-]+):[ \t]*([^\r\n\0]*)")
_LOCAL_PATH = re.compile(rb"/(?![/\\\s])[^\s\\]*")
_REFUSED = b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
_LONGEST_REPORT = 64 * limits.KIB

type OnBlocked = Callable[[str], None]


async def guard(browser: Wire, connect: Callable[[], Awaitable[Wire | None]], on_blocked: OnBlocked) -> None:
    request = await _read_head(browser, limits.IDLE_SECONDS)
    if request[0].split(b" ")[:2] == [b"POST", REPORT_PATH]:
        await _take_report(browser, request, on_blocked)
        return
    if not (server := await connect()):
        return
    try:
        server.write(b"\r\n".join([*request, b"", b""]))
        await together(copy(browser, server, _ignore), _answer(server, browser, request, on_blocked), until_first=True)
    finally:
        server.close()


async def _answer(server: Wire, browser: Wire, request: list[bytes], on_blocked: OnBlocked) -> None:
    status_line, *lines = await _read_head(server, limits.STALL_SECONDS)
    status, headers = (
        _STATUS_LINE.fullmatch(status_line),
        [match for line in lines if (match := _HEADER.fullmatch(line))],
    )
    upgrades = status is not None and status[1] == b"101" and _header(request, b"upgrade").lower() == b"websocket"
    home = b"http://" + _header(request, b"host")
    away = [
        match[2]
        for match in headers
        if match[1].lower() == b"location" and not _LOCAL_PATH.fullmatch(match[2].removeprefix(home))
    ]
    if not status or (status[1].startswith(b"1") and not upgrades) or away:
        for location in away:
            on_blocked(location.decode(errors="replace"))
        browser.write(_REFUSED)
        return
    kept = [match[0] for match in headers if not _REMOVED.fullmatch(match[1])]
    connection = b"Connection: Upgrade" if upgrades else b"Connection: close"
    browser.write(b"\r\n".join([status_line, *_ADDED, connection, *kept, b"", b""]))
    await copy(server, browser, _ignore)


async def _take_report(browser: Wire, request: list[bytes], on_blocked: OnBlocked) -> None:
    length, body = _header(request, b"content-length"), b""
    size = min(int(length), _LONGEST_REPORT) if length.isdigit() and len(length) < 10 else 0
    while len(body) < size and (data := await browser.read(limits.HEAD_SECONDS)):
        body += data
    try:
        on_blocked(str(json.loads(body)["csp-report"]["blocked-uri"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        on_blocked("")
    browser.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")


async def _read_head(wire: Wire, seconds: float) -> list[bytes]:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > limits.HEAD_BYTES or not (more := await wire.read(seconds)):
            raise ConnectionResetError
        data += more
    head, _, rest = data.partition(b"\r\n\r\n")
    wire.unread(rest)
    return head.split(b"\r\n")


def _header(head: list[bytes], name: bytes) -> bytes:
    return next((match[2] for line in head[1:] if (match := _HEADER.fullmatch(line)) and match[1].lower() == name), b"")


def _ignore(_: int) -> None:
    pass
