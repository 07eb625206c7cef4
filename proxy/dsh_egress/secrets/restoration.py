"""Puts secrets back where the model repeats their markers in a tool call.

The model is shown a marker in place of a secret. If it then rewrites the file, the marker would replace the
real value on disk. Only text that this client itself sent is ever put back, so it learns nothing new.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dsh_egress.model import limits

# Members whose string is a piece of a tool call's JSON, in OpenAI's and Anthropic's formats.
_PIECES = ("arguments", "partial_json")
# Members that hold a whole call's arguments as an object, in Anthropic's and Google's.
_OBJECTS = ("input", "args")

type Place = tuple[dict[str, Any], str]


@dataclass
class _Line:
    raw: bytes
    prefix: bytes = b""
    document: Any = None
    changed: bool = False

    def render(self) -> bytes:
        if not self.changed:
            return self.raw
        ending = self.raw[len(self.raw.rstrip()) :]
        return self.prefix + json.dumps(self.document, separators=(",", ":")).encode() + ending


class Restorer:
    """Takes a response's body piece by piece. An event waits only while it may hold the start of a marker."""

    def __init__(self, originals: Mapping[bytes, bytes], is_event_stream: bool) -> None:
        """Markers and originals are both as they stand inside a JSON string."""
        self._originals = {marker.decode(): text.decode(errors="replace") for marker, text in originals.items()}
        self._is_event_stream = is_event_stream
        self._unfinished = bytearray()
        self._held: list[_Line] = []
        self._held_bytes = 0
        self._pieces: list[tuple[_Line, Place]] = []

    def feed(self, data: bytes) -> bytes:
        """b"" ends the body."""
        self._unfinished += data
        ended = not data or self._held_bytes + len(self._unfinished) > limits.SMALL_BODY_BYTES
        size = len(self._unfinished)
        if not ended:
            size = self._unfinished.rfind(b"\n") + 1 if self._is_event_stream else 0
        text = bytes(self._unfinished[:size])
        del self._unfinished[:size]
        out = []
        for raw in text.splitlines(keepends=True) if self._is_event_stream else [text]:
            self._take(raw)
            if not self._may_end_inside_a_marker():
                out.append(self._release())
        return b"".join(out) + (self._release() if ended else b"")

    def _take(self, raw: bytes) -> None:
        line = _Line(raw, b"data: " if self._is_event_stream else b"")
        self._held.append(line)
        self._held_bytes += len(raw)
        try:
            line.document = json.loads(raw.removeprefix(b"data:"))
            self._pieces += [(line, place) for place in self._search(line.document, line)]
        except (ValueError, RecursionError):
            return

    def _search(self, value: Any, line: _Line) -> Iterator[Place]:
        """Yields the pieces of tool calls, and mends whole ones on the way."""
        if isinstance(value, list):
            for item in value:
                yield from self._search(item, line)
        elif isinstance(value, dict):
            for key, item in value.items():
                is_piece = key in _PIECES or (key == "delta" and "arguments" in str(value.get("type")))
                if is_piece and isinstance(item, str):
                    yield value, key
                elif key in _OBJECTS and isinstance(item, dict):
                    before = after = json.dumps(item)
                    for marker, original in self._originals.items():
                        after = after.replace(marker, original)
                    value[key] = json.loads(after)
                    line.changed = line.changed or after != before
                else:
                    yield from self._search(item, line)

    def _text(self) -> str:
        return "".join(holder[key] for _, (holder, key) in self._pieces)

    def _may_end_inside_a_marker(self) -> bool:
        _, bracket, rest = self._text().rpartition("[")
        tail = bracket + rest
        return bool(bracket) and any(marker.startswith(tail) and marker != tail for marker in self._originals)

    def _release(self) -> bytes:
        for marker, original in self._originals.items() if "[" in self._text() else ():
            end = len(self._text())
            while (start := self._text().rfind(marker, 0, end)) >= 0:
                self._replace(start, start + len(marker), original)
                end = start
        released = b"".join(line.render() for line in self._held)
        self._held, self._pieces, self._held_bytes = [], [], 0
        return released

    def _replace(self, start: int, end: int, text: str) -> None:
        """The piece in which the marker starts gets the text. Later pieces lose their part of the marker."""
        offset = 0
        for line, (holder, key) in self._pieces:
            piece = holder[key]
            if offset < end and start < offset + len(piece):
                holder[key] = piece[: max(0, start - offset)] + text + piece[end - offset :]
                line.changed, text = True, ""
            offset += len(piece)
