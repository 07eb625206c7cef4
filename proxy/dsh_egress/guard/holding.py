"""Reads a body whole, under the cap on held bodies."""

from dsh_egress.guard.body import quick_pass
from dsh_egress.guard.forward import origin_fault
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.state import FlowState
from dsh_egress.http.stream import Stream
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.turns import SLICE, Turn

_SMALL_PART = 4096


async def read_whole(
    guard: Guard, state: FlowState, stream: Stream, start: bytes, seconds: float, declared: int = 0
) -> bytes:
    # A small body is charged as it arrives, so that promising one costs other clients nothing.
    promised = declared if declared > limits.SMALL_BODY_BYTES else 0
    parts, size, turn = [start], len(start), Turn()
    while not stream.done:
        if state.verdict_as_send and size > limits.READ_BODY_BYTES:  # too large to be a read after all
            state.verdict_as_send = None
            await guard.judge(state)
        guard.hold(state, max(promised, size))
        part = await stream.read(seconds)
        parts.append(parts.pop() + part if len(parts[-1]) < _SMALL_PART else part)
        size += len(part)
        if size > SLICE and not stream.done:
            await turn.before(len(part))
    return await quick_pass(size, lambda: b"".join(parts))


async def read_response(guard: Guard, state: FlowState, origin: Stream, start: bytes = b"") -> bytes:
    try:
        return await read_whole(guard, state, origin, start, limits.STALL_SECONDS)
    except (Malformed, OSError):
        raise origin_fault() from None
