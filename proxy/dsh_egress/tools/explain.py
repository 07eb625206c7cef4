"""Verdicts for URLs, outside the proxy: `check`, `policy test` and the look ahead that `run` takes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from dsh_egress.config.settings import Settings
from dsh_egress.model import dsh
from dsh_egress.model.addresses import known_addresses
from dsh_egress.model.host import Address, Host, Malformed
from dsh_egress.model.url import UnknownScheme, Url, parse_url
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.policy.decide import Machine, Request, decide
from dsh_egress.policy.layers import Policy

type Lookup = Callable[[Host, int], tuple[Address, ...] | Verdict]

_LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    url: Url | None = None
    addresses: tuple[Address, ...] = ()


def machine_of(setup: dsh.Setup, fake_ip: bool = False) -> Machine:
    return Machine(time.time(), collector=setup.collector, model_apis=setup.model_apis, fake_ip=fake_ip)


def unreadable(error: Malformed) -> Verdict:
    reason = Reason.PROTOCOL_NOT_ALLOWED if isinstance(error, UnknownScheme) else Reason.MALFORMED
    return refusal(reason, f"{str(error)[0].upper()}{str(error)[1:]}.")


def explain_url(policy: Policy, raw: str | Url, method: str, machine: Machine, lookup: Lookup) -> Explanation:
    try:
        url = parse_url(raw) if isinstance(raw, str) else raw
    except Malformed as error:
        return Explanation(unreadable(error))
    request = Request(url.host, url.port, None if method == "CONNECT" else method, url.path)
    verdict = decide(policy, request, machine)
    if not verdict.allowed:
        return Explanation(verdict, url)
    addresses = known_addresses(url.host) or lookup(url.host, url.port)
    if isinstance(addresses, Verdict):
        return Explanation(addresses, url)
    return Explanation(decide(policy, replace(request, addresses=addresses), machine), url, addresses)


def assuming(addresses: tuple[Address, ...]) -> Lookup:
    """With none given, a name counts as public."""
    return lambda *_: addresses


def explain_live(
    policy: Policy, urls: Sequence[str | Url], method: str, machine: Machine, settings: Settings
) -> list[Explanation]:
    """Resolves as the proxy would. A first pass finds the names that may be looked up."""
    wanted: dict[tuple[Host, int], tuple[Address, ...]] = {}
    for url in urls:
        explain_url(policy, url, method, machine, lambda host, port: wanted.setdefault((host, port), ()))
    answers = dict(zip(wanted, _look_up(list(wanted), settings), strict=True)) if wanted else {}
    return [explain_url(policy, url, method, machine, lambda host, port: answers[host, port]) for url in urls]


def _look_up(endpoints: list[tuple[Host, int]], settings: Settings) -> list[tuple[Address, ...] | Verdict]:
    import asyncio

    from dsh_egress.net.resolver import LookupFailed, Resolver
    from dsh_egress.net.roots import client_context, read_roots

    parent, room = settings.parent(), asyncio.Semaphore(_LOOKUPS_AT_ONCE)
    resolver = Resolver(settings.dns, cache(lambda: client_context(read_roots(settings.trust))))

    async def one(host: Host, port: int) -> tuple[Address, ...] | Verdict:
        if parent and parent.resolves and parent.carries(host, port):
            return ()
        try:
            async with room:
                return await resolver.resolve(host)
        except LookupFailed as error:
            return not_resolved(host, error, parent is not None)

    async def every() -> list[tuple[Address, ...] | Verdict]:
        return await asyncio.gather(*(one(*endpoint) for endpoint in endpoints))

    return asyncio.run(every())


def not_resolved(host: Host, error: Exception, has_parent: bool) -> Verdict:
    advice = " If only the parent proxy can resolve names, start with --parent-resolves." if has_parent else ""
    return refusal(Reason.DNS_FAILED, f"{host.text} could not be resolved: {error}.{advice}")
