"""Unused, verified connections to a model API that was used lately, so that a new client skips two round trips."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from dsh_egress.guard.link import Link
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Refused

_LOOK_SECONDS = 5


@dataclass
class _Stock:
    used_at: float
    links: list[Link] = field(default_factory=list)
    taken: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Spares:
    def __init__(self, dial: Callable[[Url, Client], Awaitable[Link]], is_live: Callable[[Link], bool]) -> None:
        """`dial` judges the origin as it would a request, and raises if it is refused."""
        self._dial, self._is_live = dial, is_live
        self._stocks: dict[Url, _Stock] = {}

    def take(self, origin: Url) -> Link | None:
        """The caller judges its address again. It never comes back here."""
        stock = self._stocks.get(origin)
        if not stock:
            return None
        self._drop_stale(stock, limits.SPARE_SECONDS)
        stock.taken.set()
        return stock.links.pop() if stock.links else None

    def note_use(self, origin: Url, client: Client) -> None:
        if stock := self._stocks.get(origin):
            stock.used_at = time.monotonic()
        elif len(self._stocks) < limits.SPARE_HOSTS:
            stock = self._stocks[origin] = _Stock(time.monotonic())
            stock.task = asyncio.create_task(self._keep_warm(origin, client, stock))

    def discard(self, origin: Url) -> None:
        """One of its spares was dead, so the others probably are too."""
        if stock := self._stocks.get(origin):
            self._drop_stale(stock, 0)
            stock.taken.set()

    def clear(self) -> None:
        for stock in self._stocks.values():
            if stock.task:
                stock.task.cancel()

    async def _keep_warm(self, origin: Url, client: Client, stock: _Stock) -> None:
        try:
            while time.monotonic() - stock.used_at < limits.SPARE_WARM_SECONDS:
                stock.taken.clear()
                self._drop_stale(stock, limits.SPARE_SECONDS - _LOOK_SECONDS)
                async with asyncio.TaskGroup() as dialling:
                    for _ in range(limits.SPARES_PER_HOST - len(stock.links)):
                        dialling.create_task(self._add(origin, client, stock))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stock.taken.wait(), _LOOK_SECONDS)
        except* (Refused, OSError):
            pass  # until it is used again
        finally:
            self._drop_stale(stock, 0)
            del self._stocks[origin]

    async def _add(self, origin: Url, client: Client, stock: _Stock) -> None:
        link = await self._dial(origin, client)
        link.is_fresh, link.has_waited = False, True
        stock.links.append(link)

    def _drop_stale(self, stock: _Stock, seconds: float) -> None:
        for link in list(stock.links):
            if time.monotonic() - link.dialled_at >= seconds or not self._is_live(link):
                stock.links.remove(link)
                link.wire.close()
