"""Replaces secrets in a JSON model request with a marker, leaving it valid JSON."""

import json
import re

from dsh_egress.secrets.identity import Body
from dsh_egress.secrets.tripwire import Hit

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_ESCAPE = re.compile(rb"\\u[Dd][89ABab]..\\u[Dd][C-Fc-f]..|\\u....|\\.", re.DOTALL)  # a surrogate pair is one


def marker(source: str) -> bytes:
    return json.dumps(f"[secret from {source} removed by dsh-egress]")[1:-1].encode()


def redact(body: Body, hits: list[Hit]) -> bytes:
    """Only the insides of strings change, so a hit that spans several strings marks each of them."""
    pending = sorted(hits, key=lambda hit: hit.start, reverse=True)
    parts: list[Body] = []
    copied = 0
    for literal in _STRING.finditer(body):
        first, last = literal.start() + 1, literal.end() - 1
        while pending and pending[-1].start < last:
            hit = pending[-1]
            start, end = max(hit.start, first, copied), min(hit.end, last)
            if start < end:
                start, end = _whole_escapes(body, max(first, copied), start, end)
                if start > copied:  # else it continues the marker before it
                    parts += body[copied:start], marker(hit.source)
                copied = end
            if hit.end > last:
                break
            pending.pop()
        if not pending:
            break
    return b"".join((*parts, body[copied:]))


def _whole_escapes(body: Body, floor: int, start: int, end: int) -> tuple[int, int]:
    """Widen a span so that it cuts no escape in two. `floor` is known to lie outside any."""
    anchor = max(floor, start - 12)
    while anchor > floor and body[anchor - 1] == ord("\\"):
        anchor -= 1
    for escape in _ESCAPE.finditer(body, anchor, end + 12):
        if escape.start() < start < escape.end():
            start = escape.start()
        if escape.start() < end < escape.end():
            end = escape.end()
    return start, end
