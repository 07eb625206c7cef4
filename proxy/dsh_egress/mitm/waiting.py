"""Lets one of mitmproxy's layers, which cannot await, wait for a coroutine."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from mitmproxy.proxy import commands, events, layer, server

type Work[Result] = Callable[[server.ConnectionHandler], Awaitable[Result]]


@dataclass(eq=False)
class EgressWaitHook(commands.StartHook):
    """It travels as a hook does, but no addon sees it."""

    work: Work[Any]
    result: Any = None
    error: Exception | None = None

    async def run(self, handler: server.ConnectionHandler) -> None:
        with handler.timeout_watchdog.disarm():
            try:
                self.result = await self.work(handler)
            except Exception as error:
                self.error = error
        await handler.server_event(events.HookCompleted(self))


def wait_for[Result](work: Work[Result]) -> layer.CommandGenerator[Result]:
    hook = EgressWaitHook(work)
    yield hook
    if hook.error:
        raise hook.error
    result: Result = hook.result
    return result
