"""A client's HTTP/2 connection, inside its tunnel. Each stream is an exchange, in a task of its own."""

import asyncio
import contextlib
from collections.abc import Callable

from mitmproxy import http

from dsh_egress.guard import targets
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.link import Link
from dsh_egress.guard.state import Tunnel
from dsh_egress.http.http2_client import ClientSession, ClientStream
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.net.wire import Wire
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.exchange import Exchange
from dsh_egress.server.occupancy import Occupancy


class Streams:
    def __init__(
        self,
        guard: Guard,
        addons: OtherAddons,
        occupancy: Occupancy,
        client: Client,
        tunnel: Tunnel,
        new_flow: Callable[[], http.HTTPFlow],
    ) -> None:
        self._guard, self._addons, self._occupancy = guard, addons, occupancy
        self._client, self._tunnel, self._new_flow = client, tunnel, new_flow
        self._tasks: set[asyncio.Task[None]] = set()
        self._most_at_once = 0
        self._link: Link | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def serve(self, wire: Wire, owner: asyncio.Task[None]) -> None:
        """`owner` is the connection's task, which is cancelled to close it."""
        self._owner, self._session = owner, ClientSession(wire, self._begin)
        self._become_idle()
        try:
            await self._session.run()
        finally:
            self._become_busy()
            self._occupancy.streams -= len(self._tasks)
            for task in self._tasks:
                task.remove_done_callback(self._end)
                task.cancel()
            if self._link:
                self._guard.gate.pool.keep(self._client, self._link)
                self._link = None
            if self._session.last_accepted is None:
                self._session.go_away()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _begin(self, stream: ClientStream) -> None:
        self._become_busy()
        self._tasks.add(task := asyncio.create_task(self._serve(stream)))
        self._occupancy.streams += 1
        self._most_at_once = max(self._most_at_once, len(self._tasks))
        task.add_done_callback(self._end)
        if self._occupancy.is_draining:
            self._session.go_away()

    def _end(self, task: asyncio.Task[None]) -> None:
        if not self._session.is_over:
            self._tasks.remove(task)
            self._occupancy.streams -= 1
            if not self._tasks:
                self._become_idle()

    def _become_idle(self) -> None:
        self._occupancy.set_idle(self._owner)
        self._idle_timer = asyncio.get_running_loop().call_later(limits.IDLE_SECONDS, self._owner.cancel)

    def _become_busy(self) -> None:
        self._occupancy.set_busy(self._owner)
        if self._idle_timer:
            self._idle_timer.cancel()

    async def _serve(self, stream: ClientStream) -> None:
        try:
            with contextlib.suppress(OSError):
                await self._exchange(stream)
                await stream.drain()
                await stream.discard_upload()
        finally:
            stream.close()

    async def _exchange(self, stream: ClientStream) -> None:
        flow = self._new_flow()
        try:
            flow.request = stream.read_head()
            self._occupancy.require_room()
            targets.aim(flow.request, self._tunnel)
        except OSError:
            raise
        except Exception as error:
            response = self._guard.refuse_unread(self._client, error)
            stream.send(response, response.raw_content or b"", True)
            return
        last, self._link = self._link, None
        exchange = Exchange(self._guard, self._addons, self._occupancy, stream, flow, last)
        if link := await exchange.run(self._client, self._tunnel, self._most_at_once):
            if self._link or self._most_at_once > 1 or self._session.is_over:
                self._guard.gate.pool.keep(self._client, link)
            else:
                self._link = link
