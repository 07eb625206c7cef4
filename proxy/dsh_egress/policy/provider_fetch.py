"""Whether a model request would have the provider fetch a URL of the agent's choosing."""

import json
from typing import Any

from ahocorasick_rs import BytesAhoCorasick, Implementation

from dsh_egress.model import dsh, limits

# Inside a string a quote is escaped, so these are seldom in a body that has no such member.
_HINTS = (b'_url"', b'"url"', b'_uri"', b'Uri"', b'"web_fetch_', b'"mcp_servers"', b'"url_context"', b'"urlContext"')
_ESCAPED_LETTERS = (rb"\u004", rb"\u005", rb"\u006", rb"\u007")
_ANY_HINT = BytesAhoCorasick([*_HINTS, *_ESCAPED_LETTERS], implementation=Implementation.DFA)
_BLOCK, _OVERLAP = 1 << 17, max(map(len, _HINTS))
_URL_MEMBERS = ("image_url", "file_url", "video_url", "audio_url", "server_url", "file_uri", "fileUri")
_NOT_FETCHED = ("data:", f"https://{dsh.PROVIDER_HOSTS['google']}/")  # the second names a file that was uploaded
_FETCHING_MEMBERS = ("mcp_servers", "url_context", "urlContext")
_THE_AGENTS_OWN = ("input_schema", "parameters", "schema")


def may_ask_for_fetch(body: bytes) -> bool:
    """The quick test, which nearly every request passes. It takes a block at a time, since it lists every match."""
    is_utf16 = b"\0" in body[:4]
    blocks = (body[at : at + _BLOCK + _OVERLAP] for at in range(0, len(body), _BLOCK))
    return is_utf16 or any(map(_ANY_HINT.find_matches_as_indexes, blocks))


def asks_for_fetch(body: bytes) -> bool:
    if not may_ask_for_fetch(body):
        return False
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.PARSED_VALUES:
        return True  # too large to parse, so it may
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return True
    waiting: list[Any] = [document]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            if _fetches(value):
                return True
            is_local_call = value.get("type") == "tool_use" and value is not document
            skipped = (*_THE_AGENTS_OWN, "input") if is_local_call else _THE_AGENTS_OWN
            waiting += [item for name, item in value.items() if name not in skipped]
    return False


def _fetches(block: dict[str, Any]) -> bool:
    kind = str(block.get("type"))
    if kind.startswith("web_fetch_2") or any(block.get(name) not in (None, []) for name in _FETCHING_MEMBERS):
        return True
    places = [block.get(name) for name in _URL_MEMBERS] + ([block] if kind == "url" else [])
    urls = [place.get("url") if isinstance(place, dict) else place for place in places]
    return any(isinstance(url, str) and not url.startswith(_NOT_FETCHED) for url in urls)
