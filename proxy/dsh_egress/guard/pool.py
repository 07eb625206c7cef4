"""Connections to origins, kept for the next command of the same run or login. The gate judges one again at each use."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from dsh_egress.guard.link import Link
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.host import Address
from dsh_egress.model.url import Url

type _Key = tuple[bytes | str, Url]

_SWEEP_SECONDS = 2
_JUST_USED_SECONDS = 1


@dataclass
class _Kept:
    idle: list[Link] = field(default_factory=list)
    shared: list[Link] = field(default_factory=list)
    """HTTP/2 connections, in use or not."""
    dialling: asyncio.Event | None = None
    lacks_http2: bool = False


class Pool:
    def __init__(self, is_live: Callable[[Link], bool], has_one_client: bool) -> None:
        self._is_live, self._has_one_client = is_live, has_one_client
        self._kept: dict[_Key, _Kept] = {}
        self._idle: dict[Link, _Kept] = {}
        """Oldest first."""
        self._retired: list[Link] = []
        self._sweeper: asyncio.TimerHandle | None = None

    def keep(self, client: Client, link: Link) -> None:
        """An HTTP/1 connection that its client is done with. It is closed if it cannot be kept."""
        kept = self._kept_for(client, link.origin)
        if link.is_logged_in or len(kept.idle) >= limits.KEPT_PER_ORIGIN or not self._is_live(link):
            link.release()
            return
        if len(self._idle) >= limits.KEPT_CONNECTIONS:
            self._drop(next(iter(self._idle)))
        link.used_at, link.is_fresh, link.has_waited = time.monotonic(), False, True
        kept.idle.append(link)
        self._idle[link] = kept

    def take(self, client: Client, origin: Url, addresses: Collection[Address]) -> Link | None:
        """The latest to one of the addresses that the name has now."""
        kept = self._kept.get(self._key(client, origin))
        for link in reversed(kept.idle) if kept else ():
            if _is_at(link, addresses) and self._is_live(link):
                self._idle.pop(link).idle.remove(link)
                return link
        return None

    def share(self, client: Client, link: Link) -> None:
        """A connection on which HTTP/2 was offered."""
        kept = self._kept_for(client, link.origin)
        kept.lacks_http2 = link.session is None
        kept.shared += [link] if link.session else []

    def stream_on_shared(self, client: Client, origin: Url, addresses: Collection[Address] | None) -> Link | None:
        """With no `addresses`, only on a connection that is in use, as a client's own would be."""
        kept, now = self._kept.get(self._key(client, origin)), time.monotonic()
        for link in kept.shared if kept else ():
            if (session := link.session) and session.has_room and self._takes_streams(link, now):
                is_in_use = session.claimed or now - session.heard_at < _JUST_USED_SECONDS
                if is_in_use if addresses is None else _is_at(link, addresses):
                    return link.with_stream(session)
        return None

    def lacks_http2(self, client: Client, origin: Url) -> bool:
        return self._kept_for(client, origin).lacks_http2

    def dial_under_way(self, client: Client, origin: Url) -> asyncio.Event | None:
        return self._kept_for(client, origin).dialling

    @contextlib.contextmanager
    def dialling(self, client: Client, origin: Url) -> Iterator[None]:
        """Requests that come meanwhile wait for this connection, in case it can carry them all."""
        kept = self._kept_for(client, origin)
        ours = kept.dialling = asyncio.Event()
        try:
            yield
        finally:
            ours.set()
            kept.dialling = None if kept.dialling is ours else kept.dialling

    def discard(self, client: Client, origin: Url) -> None:
        """One of its connections was dead, so the others probably are too."""
        if kept := self._kept.get(self._key(client, origin)):
            self._give_up(kept)

    def clear(self) -> None:
        for kept in self._kept.values():
            self._give_up(kept)
        self._close_retired()

    def _key(self, client: Client, origin: Url) -> _Key:
        return "" if self._has_one_client else client.login or client.name, origin

    def _kept_for(self, client: Client, origin: Url) -> _Kept:
        if not self._sweeper:
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        key = self._key(client, origin)
        return self._kept.get(key) or self._kept.setdefault(key, _Kept())

    def _takes_streams(self, link: Link, now: float) -> bool:
        return now - link.dialled_at < limits.SHARED_SECONDS and self._is_live(link)

    def _give_up(self, kept: _Kept) -> None:
        for link in list(kept.idle):
            self._drop(link)
        self._retired += kept.shared
        kept.shared.clear()

    def _drop(self, link: Link) -> None:
        self._idle.pop(link).idle.remove(link)
        link.release()

    def _close_retired(self) -> None:
        for link in self._retired:
            if link.session and not link.session.claimed:
                link.wire.close()
        self._retired = [link for link in self._retired if link.session and link.session.claimed]

    def _sweep(self) -> None:
        now, room = time.monotonic(), limits.KEPT_CONNECTIONS
        for link in [x for x in self._idle if now - x.used_at > limits.KEPT_SECONDS or not self._is_live(x)]:
            self._drop(link)
        for key, kept in reversed(list(self._kept.items())):
            for link in list(kept.shared):
                is_idle = link.session is not None and not link.session.claimed
                room -= is_idle
                if not self._takes_streams(link, now) or (
                    is_idle and (room < 0 or now - link.used_at > limits.KEPT_SECONDS)
                ):
                    kept.shared.remove(link)
                    self._retired.append(link)
            if not (kept.idle or kept.shared or kept.dialling):
                del self._kept[key]
        self._close_retired()
        has_work = self._kept or self._retired
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep) if has_work else None


def _is_at(link: Link, addresses: Collection[Address]) -> bool:
    """There are none where a parent proxy resolves names."""
    return link.address in addresses if link.address else not addresses
