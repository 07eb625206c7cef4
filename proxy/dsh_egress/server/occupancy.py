"""How many client connections there are, and which may be closed to make room or to shut down."""

import asyncio
import contextlib
import resource
import time

from dsh_egress.audit.metrics import Metrics
from dsh_egress.model import limits
from dsh_egress.model.verdict import Reason, Refused

_DRAIN_IDLE_SECONDS = 1  # a request may be on its way down a connection that looks idle
_RESERVED_DESCRIPTORS = 64


class Occupancy:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_since: dict[asyncio.Task[None], float] = {}
        self._most = _connection_limit()
        self.is_draining = False
        self.streams = 0
        """Of HTTP/2. Each counts as a connection, since it may need one to its origin."""

    def add(self, task: asyncio.Task[None]) -> None:
        """`task` serves one connection, and closes it when cancelled."""
        self._tasks.add(task)
        self._metrics.set_connections(len(self._tasks))
        task.add_done_callback(self._remove)

    def require_room(self) -> None:
        """Idle connections are closed to make it, so that silent clients cannot lock out working ones."""
        while len(self._tasks) + self.streams > self._most:
            if not (oldest := next(iter(self._idle_since), None)):
                why = f"The proxy is at its limit of {self._most} connections; try again soon."
                raise Refused.because(Reason.LIMIT_EXCEEDED, why)
            self._remove(oldest)
            oldest.cancel()

    def set_idle(self, task: asyncio.Task[None]) -> None:
        self._idle_since[task] = time.monotonic()

    def set_busy(self, task: asyncio.Task[None]) -> None:
        self._idle_since.pop(task, None)

    async def drain(self, seconds: float) -> None:
        """Let what is under way finish until the deadline."""
        deadline = time.monotonic() + seconds
        while self._tasks and time.monotonic() < deadline:
            for task, since in list(self._idle_since.items()):
                if time.monotonic() - since > _DRAIN_IDLE_SECONDS:
                    task.cancel()
            await asyncio.sleep(0.02)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _remove(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self.set_busy(task)
        self._metrics.set_connections(len(self._tasks))


def _connection_limit() -> int:
    """Each needs a second descriptor for its origin, and a third while dialling or splicing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * limits.CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 4 * limits.CONNECTIONS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    available = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
    return max(4, min(limits.CONNECTIONS, available * 2 // 5))
