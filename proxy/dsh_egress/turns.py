"""Shares the event loop between streams that have long work to do and all the others."""

import asyncio
import time
from functools import lru_cache

from dsh_egress.model import limits

SLICE = 128 * limits.KIB
"""The most bytes to work on between two turns."""
_QUICK = 16 * limits.KIB


class Turn:
    def __init__(self) -> None:
        self._ends = time.monotonic() + limits.TURN_SECONDS

    async def before(self, size: int) -> None:
        """Call it before working on so many bytes. Large slices queue, so that many cost others no more than one."""
        if size > _QUICK:
            async with _queue(asyncio.get_running_loop()):
                await asyncio.sleep(0)
        elif time.monotonic() > self._ends:
            await asyncio.sleep(0)
            self._ends = time.monotonic() + limits.TURN_SECONDS


@lru_cache(maxsize=1)
def _queue(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
