"""The base of our addons. It makes their hooks fail closed, in any host.

mitmproxy logs an exception in a hook and forwards the request. Here any exception refuses it, and a hook refuses
by raising `Refused`. A hook is not called for a flow that is refused already, or that was read from a file.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from mitmproxy import http

from dsh_egress.guard.guard import HOOKS, Guard
from dsh_egress.guard.refusal import refuse, verdict_for
from dsh_egress.guard.state import is_open

type Hook = Callable[[Any, http.HTTPFlow], Awaitable[None] | None]


class Check:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def __init_subclass__(cls) -> None:
        for name in HOOKS:
            if name in vars(cls):
                setattr(cls, name, _failing_closed(vars(cls)[name]))


def _failing_closed(hook: Any) -> Hook:
    @functools.wraps(hook)
    def guarded(self: Check, flow: http.HTTPFlow) -> None:
        if is_open(flow):
            try:
                hook(self, flow)
            except Exception as error:
                refuse(flow, verdict_for(error))

    @functools.wraps(hook)
    async def guarded_async(self: Check, flow: http.HTTPFlow) -> None:
        if is_open(flow):
            try:
                await hook(self, flow)
            except Exception as error:
                refuse(flow, verdict_for(error))

    return guarded_async if inspect.iscoroutinefunction(hook) else guarded
