"""Verdicts for URLs, outside a proxy: `check`, `policy test`, and the look ahead that `run` takes."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from dsh_egress.config.settings import Settings
from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard import judge, wording
from dsh_egress.model.host import Address, Host, Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url, parse_url
from dsh_egress.model.verdict import Verdict
from dsh_egress.net.lookup import NameResolver
from dsh_egress.net.parent import Parent

_LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    url: Url | None = None
    addresses: tuple[Address, ...] = ()


class LazyResolver:
    """The proxy's resolver, loaded only if a name has to be looked up."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resolver: NameResolver | None = None
        self._room = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def resolve(self, host: Host) -> tuple[Address, ...]:
        from dsh_egress.net.resolver import Resolver
        from dsh_egress.net.roots import read_roots
        from dsh_egress.net.tls import client_context

        settings = self._settings
        if not self._resolver:
            self._resolver = Resolver(settings.dns, cache(lambda: client_context(read_roots(settings.trust))))
        async with self._room:
            return await self._resolver.resolve(host)

    def own_addresses(self) -> frozenset[Address]:
        return frozenset()


async def explain_url(
    snapshot: Snapshot, raw: str | Url, method: str, resolver: NameResolver, parent: Parent | None = None
) -> Explanation:
    try:
        url = parse_url(raw) if isinstance(raw, str) else raw
    except Malformed as error:
        return Explanation(wording.unreadable(error))
    request = Request(url.host, url.port, None if method == "CONNECT" else method, url.path)
    checked = await judge.check(lambda: snapshot, resolver, parent, request)
    return Explanation(checked.verdict, url, checked.addresses)


def explain_urls(
    snapshot: Snapshot, urls: Sequence[str | Url], method: str, resolver: NameResolver, parent: Parent | None = None
) -> list[Explanation]:
    async def every() -> list[Explanation]:
        return await asyncio.gather(*(explain_url(snapshot, url, method, resolver, parent) for url in urls))

    return asyncio.run(every())
