"""The ways in which a value can be written, and undoing the escapes among them."""

import base64
import re

PAD = b"\x01"
"""Stands where an escape was, so that offsets stay true."""
LONGEST_ESCAPE = len("%255Cu0041")
UNFINISHED_ESCAPE = re.compile(rb"(?:%(?:25)?[0-9A-Fa-f]?|\\(?:u0{0,2}[0-9A-Fa-f]?)?)\Z")

_PERCENT = re.compile(rb"(%(?:25)?[0-9A-Fa-f]{2})")
_WRITTEN_BLANK = re.compile(rb"\\[nrt]")
_UNICODE = re.compile(rb"(\\u00[0-9A-Fa-f]{2})")


class _Decoded(dict[bytes, bytes]):
    def __missing__(self, escape: bytes) -> bytes:
        self[escape] = bytes([int(escape[-2:], 16)]).rjust(len(escape), PAD)
        return self[escape]


_DECODED = _Decoded()


def unescape(data: bytes) -> bytes:
    """Undo percent-encoding, twice over, and JSON's \\u00XX. The length stays the same."""
    for sign, escape in ((b"%", _PERCENT), (b"\\u00", _UNICODE)):
        if sign in data:
            parts = escape.split(data)
            parts[1::2] = map(_DECODED.__getitem__, parts[1::2])
            data = b"".join(parts)
    return data


def without_written_blanks(data: bytes) -> bytes:
    """The length stays the same."""
    return _WRITTEN_BLANK.sub(b"  ", data)


def encodings(value: bytes) -> list[bytes]:
    """In hex, and in base64 at each alignment, less the characters that neighbouring bytes would affect."""
    forms = [value.hex().encode()]
    for shift in range(3):
        encoded = base64.b64encode(bytes(shift) + value)
        forms.append(encoded[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6])
    return forms
