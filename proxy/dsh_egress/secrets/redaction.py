"""Replaces secrets in a JSON model request with a marker, leaving it valid JSON."""

import json
import re
from collections import Counter

type Body = bytes | bytearray
type Span = tuple[int, int, str]
"""Start, end, and the secret's source."""

MARKER = re.compile(r"\[secret (?:\d+ )?from [^\]\n]+ removed by dsh-egress\]")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_ESCAPE = re.compile(rb"\\u[Dd][89ABab]..\\u[Dd][C-Fc-f]..|\\u....|\\.", re.DOTALL)  # a surrogate pair is one


def marker(source: str, number: int = 1) -> bytes:
    """As it stands inside a JSON string. The number tells apart the secrets of one source."""
    which = "secret" if number == 1 else f"secret {number}"
    return json.dumps(f"[{which} from {source} removed by dsh-egress]")[1:-1].encode()


def redact(body: Body, spans: list[Span]) -> tuple[bytes, dict[bytes, bytes]]:
    """The new body, and for each marker the text that it stands for."""
    parts: list[Body] = []
    markers: dict[tuple[str, bytes], bytes] = {}
    counts: Counter[str] = Counter()
    copied = 0
    for start, end, source in _inside_strings(body, spans):
        key = source, bytes(body[start:end])
        if key not in markers:
            counts[source] += 1
            markers[key] = marker(source, counts[source])
        parts += body[copied:start], markers[key]
        copied = end
    return b"".join((*parts, body[copied:])), {text: original for (_, original), text in markers.items()}


def _inside_strings(body: Body, spans: list[Span]) -> list[Span]:
    """Only the insides of strings change, so a span over several strings becomes one in each. None overlap."""
    pending = sorted(spans, reverse=True)
    found: list[Span] = []
    done = 0
    for literal in _STRING.finditer(body):
        first, last = literal.start() + 1, literal.end() - 1
        while pending and pending[-1][0] < last:
            span_start, span_end, source = pending[-1]
            start, end = max(span_start, first, done), min(span_end, last)
            if start < end:
                start, end = _whole_escapes(body, max(first, done), start, end)
                if start == done and found:  # it continues the one before it
                    start, _, source = found.pop()
                found.append((start, end, source))
                done = end
            if span_end > last:
                break
            pending.pop()
        if not pending:
            break
    return found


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
