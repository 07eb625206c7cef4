"""The agent holds a placeholder, and the real value is put in on the way to its own service.

It is put only into a header that authenticates. In a URL, a body or any other header, the service could store
it or show it, and the agent could read it back.
"""

import base64
import re
from collections.abc import Callable, Mapping

from dsh_egress.secrets.secret import Secret, is_authentication_header

type Fields = tuple[tuple[bytes, bytes], ...]

FITS_A_HEADER = re.compile(r"[ -~]+")
_PLACEHOLDER = re.compile(rb"dsh-egress-[\w-]{1,200}?-placeholder")


def placeholder(label: str, salt: str = "") -> str:
    """The end is marked, so that no placeholder is the start of another."""
    return f"dsh-egress-{salt}{label}-placeholder"


def is_placeholder(value: str) -> bool:
    return _PLACEHOLDER.search(value.encode(errors="replace")) is not None


def placeholders_in(fields: Fields, target: bytes = b"") -> set[bytes]:
    found = set(_PLACEHOLDER.findall(target))
    for _, value in fields:
        if b"-placeholder" in (text := basic_login(value) or value):
            found.update(_PLACEHOLDER.findall(text))
    return found


def fill_in(fields: Fields, secrets: Mapping[bytes, Secret]) -> Fields:
    """`secrets` are by placeholder. The caller has made sure that each may go on this connection."""

    def filled(name: bytes, value: bytes) -> bytes:
        def real(match: re.Match[bytes]) -> bytes:
            secret = secrets.get(match[0])
            if secret and (is_authentication_header(name) or name.lower() in secret.headers):
                return secret.value
            return match[0]

        return _rewrite(value, lambda text: _PLACEHOLDER.sub(real, text))

    return tuple((name, filled(name, value)) for name, value in fields)


def basic_login(value: bytes) -> bytes | None:
    """`user:password`, if this is a Basic login."""
    if value[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(value[6:].strip(), validate=True)
    except ValueError:
        return None


def _rewrite(value: bytes, change: Callable[[bytes], bytes]) -> bytes:
    login = basic_login(value)
    if login is None:
        return change(value)
    changed = change(login)
    return value if changed == login else value[:6] + base64.b64encode(changed)
