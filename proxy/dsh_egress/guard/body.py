"""Reading and replacing a request's body, for checks that have asked for all of it."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from mitmproxy import http

from dsh_egress.guard.state import state_of
from dsh_egress.http.messages import with_length, without
from dsh_egress.model import limits
from dsh_egress.processes import in_child
from dsh_egress.secrets.encoding import Decoder

_INLINE_BYTES = 128 * limits.KIB
_THREAD_BYTES = 512 * limits.KIB
# Threads of their own, so that lookups and reloads never wait behind a scan. Large bodies go one at a time,
# since working on one makes copies of it.
_MEDIUM, _LARGE = ThreadPoolExecutor(2, "scan"), ThreadPoolExecutor(1, "large-scan")


async def off_loop[Result](size: int, work: Callable[[], Result]) -> Result:
    """Work on so many bytes without holding up other streams. It must change nothing but what it returns.

    A parser keeps Python's lock for as long as it runs, so a large body goes to a child process.
    """
    if size <= _INLINE_BYTES:
        return work()
    return await in_thread(size, work if size <= _THREAD_BYTES else partial(in_child, work))


async def in_thread[Result](size: int, work: Callable[[], Result]) -> Result:
    """For work that lets go of that lock often."""
    executor = _MEDIUM if size <= limits.SMALL_BODY_BYTES else _LARGE
    return await asyncio.get_running_loop().run_in_executor(executor, work)


async def quick_pass[Result](size: int, work: Callable[[], Result]) -> Result:
    """For a copy, or a search that goes a block at a time."""
    return work() if size <= _THREAD_BYTES else await in_thread(size, work)


async def decoded_body(flow: http.HTTPFlow) -> bytes:
    """Unlike `flow.request.content`, this has a cap."""
    state = state_of(flow)
    if state.decoded is None:
        sent, coding = flow.request.data.content or b"", state.headers.get(b"content-encoding", b"")
        is_coded = bool(sent and coding)
        state.decoded = await in_thread(limits.HELD_BODY_BYTES, lambda: _decode(sent, coding)) if is_coded else sent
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
