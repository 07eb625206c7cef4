"""Knows a request to a model by its body's type. Such a body is read whole and cleaned; a file is not."""

import re

from dsh_egress.guard.state import FlowState

_LIKE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s{0,4096}\{|\s{4096})")
_A_FILE = re.compile(rb"(?i)multipart/|audio/|video/|image/|application/(x-)?(ndjson|jsonl|octet-stream|zip|pdf)")


def may_be_json(state: FlowState) -> bool:
    return _A_FILE.match(state.headers.get(b"content-type", b"")) is None


def is_json(state: FlowState, body: bytes) -> bool:
    kind = state.headers.get(b"content-type", b"").lower().partition(b";")[0].strip()
    return bool(body) and (kind.endswith((b"/json", b"+json")) or _LIKE_JSON.match(body) is not None)
