"""Reading and replacing a request's body, for checks that have asked for all of it."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mitmproxy import http

from dsh_egress.guard.state import state_of
from dsh_egress.http.messages import with_length, without
from dsh_egress.model import limits
from dsh_egress.secrets.encoding import Decoder

_INLINE_BYTES = 256 * limits.KIB
# Threads of their own, so that lookups and reloads never wait behind a scan. Large bodies go one at a time,
# since working on one makes copies of it.
_MEDIUM, _LARGE = ThreadPoolExecutor(2, "scan"), ThreadPoolExecutor(1, "large-scan")


async def off_loop[Result](size: int, work: Callable[[], Result]) -> Result:
    """Work on so many bytes without holding up other streams."""
    if size <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(
        _MEDIUM if size <= limits.SMALL_BODY_BYTES else _LARGE, work
    )


async def decoded_body(flow: http.HTTPFlow) -> bytes:
    """Unlike `flow.request.content`, this has a cap."""
    state = state_of(flow)
    if state.decoded is None:
        sent, coding = flow.request.data.content or b"", state.headers.get(b"content-encoding", b"")
        is_coded = bool(sent and coding)
        state.decoded = await off_loop(limits.HELD_BODY_BYTES, lambda: _decode(sent, coding)) if is_coded else sent
    return state.decoded


def replace_body(flow: http.HTTPFlow, body: bytes) -> None:
    """It is forwarded with no Content-Encoding."""
    state, data = state_of(flow), flow.request.data
    state.decoded = data.content = body
    with contextlib.suppress(KeyError):
        del state.headers[b"content-encoding"]
    data.headers.fields = with_length(without(data.headers.fields, {b"content-encoding"}), len(body))


def _decode(sent: bytes, coding: bytes) -> bytes:
    decoder = Decoder(coding.decode(errors="replace"))
    if not decoder:
        return sent
    pieces = list(decoder.feed(sent))
    decoder.finish()
    return b"".join(pieces)
