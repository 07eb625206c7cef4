"""Whether a model request would have the provider fetch a URL of the agent's choosing."""

import json
import re
from typing import Any

# Inside a string a quote is escaped, so these are seldom in a body that has no such member.
_HINTS = (b'_url"', b'"url"', b'"web_fetch_', b'"mcp_servers"', b'"url_context"', b'"urlContext"')
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_URL_MEMBERS = ("image_url", "file_url", "video_url", "audio_url", "server_url")
_FETCHING_MEMBERS = ("mcp_servers", "url_context", "urlContext")
_THE_AGENTS_OWN = ("input_schema", "parameters", "schema")


def asks_for_fetch(body: bytes) -> bool:
    if not (any(hint in body for hint in _HINTS) or _ESCAPED_LETTER.search(body)):
        return False
    try:
        waiting: list[Any] = [json.loads(body)]
    except (ValueError, RecursionError):
        return True
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict) and value.get("type") != "tool_use":  # that is the record of a local tool's call
            if _fetches(value):
                return True
            waiting += [item for name, item in value.items() if name not in _THE_AGENTS_OWN]
    return False


def _fetches(block: dict[str, Any]) -> bool:
    kind = str(block.get("type"))
    if kind.startswith("web_fetch_2") or any(block.get(name) not in (None, []) for name in _FETCHING_MEMBERS):
        return True
    places = [block.get(name) for name in _URL_MEMBERS] + ([block] if kind == "url" else [])
    urls = [place.get("url") if isinstance(place, dict) else place for place in places]
    return any(isinstance(url, str) and not url.startswith("data:") for url in urls)
