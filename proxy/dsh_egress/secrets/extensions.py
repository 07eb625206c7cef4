"""Removes DSH's `dsh_*` members from a JSON model request."""

import itertools
import re
import secrets
from collections.abc import Iterator
from functools import partial

import msgspec

from dsh_egress.model import dsh, limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused

_NOT_JSON = "the model request is not valid JSON, so DSH's identity cannot be removed"
_BROKEN_ESCAPE = re.compile(rb"\\u(?![0-9A-Fa-f]{4})")
_OBJECT = re.compile(rb"\s*\{")


def strip_extensions(body: bytes) -> tuple[bytes, list[str]]:
    """The body without its top-level `dsh_*` members, and their names. Other values keep their bytes."""
    try:
        return _strip(body)
    except Malformed:
        pass
    # JavaScript writes half of a surrogate pair when it cuts text inside an emoji. That is valid JSON,
    # which msgspec rejects, so such escapes go through under another spelling.
    if _BROKEN_ESCAPE.search(body.replace(b"\\\\", b"")):
        raise Malformed(_NOT_JSON)
    while (mask := secrets.token_urlsafe(3).encode()) in body:
        pass
    masked, names = _strip(body.replace(b"\\ud", b"\\n%sd" % mask).replace(b"\\uD", b"\\n%sD" % mask))
    return masked.replace(b"\\n" + mask, b"\\u") if names else body, names


def _strip(body: bytes) -> tuple[bytes, list[str]]:
    try:
        if not _OBJECT.match(body):
            msgspec.json.decode(body, type=msgspec.Raw)
            return body, []
        members = msgspec.json.decode(body, type=dict[_Name, msgspec.Raw], dec_hook=partial(_name, itertools.count(1)))
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise Malformed(_NOT_JSON) from None
    names = [str(name) for name in members if name.startswith(dsh.BODY_EXTENSION_PREFIX)]
    if not names:
        return body, names
    kept = {str(name): value for name, value in members.items() if not name.startswith(dsh.BODY_EXTENSION_PREFIX)}
    return msgspec.json.encode(kept), names


class _Name(str):
    """A type of our own makes msgspec show us each name, so that they can be counted before they fill the memory."""


def _name(numbers: Iterator[int], _: type, text: str) -> _Name:
    if next(numbers) > limits.TOP_LEVEL_MEMBERS:
        why = f"The model request has over {limits.TOP_LEVEL_MEMBERS:,} top-level members."
        raise Refused.because(Reason.LIMIT_EXCEEDED, why)
    return _Name(text)
