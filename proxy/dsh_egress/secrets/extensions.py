"""Removes DSH's `dsh_*` members from a JSON model request."""

import re
import secrets

import msgspec

from dsh_egress.model import dsh
from dsh_egress.model.host import Malformed

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SURROGATE = re.compile(rb"\\u(?=[Dd][89A-Fa-f][0-9A-Fa-f]{2})")
_OBJECT = re.compile(rb"\s*\{")


def strip_extensions(body: bytes) -> tuple[bytes, list[str]]:
    """The body without its top-level `dsh_*` members, and their names. Other values keep their bytes."""
    try:
        return _strip(body)
    except Malformed:
        pass
    # JavaScript writes half of a surrogate pair when it cuts text inside an emoji. That is valid JSON,
    # which msgspec rejects, so such escapes go through under another spelling.
    mask = secrets.token_hex(8).encode()
    masked, names = _strip(_SURROGATE.sub(rb"\\n" + mask, body))
    return masked.replace(b"\\n" + mask, b"\\u") if names else body, names


def _strip(body: bytes) -> tuple[bytes, list[str]]:
    try:
        if not _OBJECT.match(body):
            msgspec.json.decode(body, type=msgspec.Raw)
            return body, []
        members = _MEMBERS.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise Malformed("the model request is not valid JSON, so DSH's identity cannot be removed") from None
    names = [name for name in members if name.startswith(dsh.BODY_EXTENSION_PREFIX)]
    if not names:
        return body, names
    for name in names:
        del members[name]
    return msgspec.json.encode(members), names
