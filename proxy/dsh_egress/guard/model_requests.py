"""Knows a request to a model by its body's type. Such a body is read whole and cleaned; a file is not."""

import re

from dsh_egress.guard.state import FlowState

_LIKE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s{0,4096}\{|\s{4096})")
_GRPC_METHOD = re.compile(r"/(?:\w+\.)+[A-Za-z]\w*/\w+")
_A_FILE = re.compile(rb"(?i)multipart/|audio/|video/|image/|application/(x-)?(ndjson|jsonl|octet-stream|zip|pdf)")


def may_be_json(state: FlowState) -> bool:
    return _A_FILE.match(state.headers.get(b"content-type", b"")) is None and not is_grpc_call(state)


def is_grpc_call(state: FlowState) -> bool:
    """By its path too, since a server that takes JSON may ignore the declared type."""
    return state.is_grpc and _GRPC_METHOD.fullmatch(state.url.target) is not None


def is_json(state: FlowState, body: bytes) -> bool:
    kind = state.headers.get(b"content-type", b"").lower().partition(b";")[0].strip()
    return bool(body) and (kind.endswith((b"/json", b"+json")) or _LIKE_JSON.match(body) is not None)
