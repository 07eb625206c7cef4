"""Verdicts for URLs, outside a proxy: `check`, `policy test`, and the look ahead that `run` takes."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dsh_egress.config.network import Network
from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard import judge, wording
from dsh_egress.model.act import Act, Deed
from dsh_egress.model.host import Address, Host, Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url, parse_url
from dsh_egress.model.verdict import Verdict
from dsh_egress.net.lookup import NameResolver
from dsh_egress.net.parent import Parent
from dsh_egress.policy import acts, otlp
from dsh_egress.policy.provider_fetch import asks_for_fetch

_LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    url: Url | None = None
    addresses: tuple[Address, ...] = ()
    request: Request | None = None


@dataclass(frozen=True)
class Sample:
    """A request, but for its URL."""

    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""

    def _headers_by_name(self) -> dict[bytes, bytes]:
        return {name.lower().encode(): value.encode() for name, value in self.headers.items()}

    def is_export_to(self, url: Url) -> bool:
        if self.method != "POST":
            return False
        headers = self._headers_by_name()
        if otlp.shows_in_head(headers.get(b"user-agent", b""), url.path):
            return True
        return otlp.has_otlp_path(url.path) and otlp.is_otlp_body(headers.get(b"content-type", b""), self.body)

    def act_at(self, url: Url, to_model: bool) -> Act:
        headers = self._headers_by_name()
        headers[b"content-length"] = b"%d" % len(self.body)
        is_json = self.body.lstrip()[:1] in (b"{", b"[")
        kind = headers.get(b"content-type", b"application/json" if is_json else b"application/x-www-form-urlencoded")
        act = acts.from_head(self.method, url, headers, to_model)
        if self.method != "POST" or not self.body:
            return act
        from dsh_egress.policy import read_shapes

        if (shape := read_shapes.shape_for(self.method, url, act)) and read_shapes.as_read(shape, self.body, kind):
            return acts.read_of(url.host)
        return Act(Deed.PROVIDER_FETCH) if to_model and is_json and asks_for_fetch(self.body) else act


class LazyResolver:
    """The proxy's resolver, loaded only if a name has to be looked up."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._resolver: NameResolver | None = None
        self._room = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def resolve(self, host: Host) -> tuple[Address, ...]:
        from dsh_egress.net.resolver import Resolver
        from dsh_egress.net.tls import client_context

        if not self._resolver:
            self._resolver = Resolver(self._network.dns, lambda: client_context(self._network.roots))
        async with self._room:
            return await self._resolver.resolve(host)

    def own_addresses(self) -> frozenset[Address]:
        return frozenset()


async def explain_url(
    snapshot: Snapshot, raw: str | Url, sample: Sample, resolver: NameResolver, parent: Parent | None = None
) -> Explanation:
    try:
        url = parse_url(raw) if isinstance(raw, str) else raw
    except Malformed as error:
        return Explanation(wording.unreadable(error))
    act = sample.act_at(url, snapshot.policy.is_model_api(url.host, url.port, snapshot.machine))
    method = None if sample.method == "CONNECT" else sample.method
    request = Request(url.host, url.port, method, url.path, otlp=sample.is_export_to(url), act=act)
    checked = await judge.check(lambda: snapshot, resolver, parent, request)
    return Explanation(checked.verdict, url, checked.addresses, request)


def explain_urls(
    snapshot: Snapshot, urls: Sequence[str | Url], sample: Sample, resolver: NameResolver, parent: Parent | None = None
) -> list[Explanation]:
    async def every() -> list[Explanation]:
        return await asyncio.gather(*(explain_url(snapshot, url, sample, resolver, parent) for url in urls))

    return asyncio.run(every())
