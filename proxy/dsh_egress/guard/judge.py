"""Decide, resolve, decide again: the gate's first three steps, which redirects, `check` and `doctor` share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard import wording
from dsh_egress.model.addresses import known_addresses
from dsh_egress.model.host import Address
from dsh_egress.model.request import Request
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.net.lookup import LookupFailed, NameResolver
from dsh_egress.net.parent import Parent
from dsh_egress.policy.decide import decide, decide_uninspected


@dataclass(frozen=True, slots=True)
class Checked:
    verdict: Verdict
    addresses: tuple[Address, ...] = ()
    """Each of them judged. Empty if the name was not looked up."""


type Check = Callable[[Request], Awaitable[Checked]]


def judge(snapshot: Snapshot, request: Request) -> Verdict:
    """With the addresses that the request has, if any. Nothing is looked up."""
    return wording.verdict_of(decide(snapshot.policy, request, snapshot.machine), snapshot, request)


def judge_uninspected(snapshot: Snapshot, request: Request, protocol: str) -> Verdict:
    decision = decide_uninspected(snapshot.policy, request, snapshot.machine)
    return wording.verdict_of(decision, snapshot, request, protocol)


async def check(
    current: Callable[[], Snapshot], resolver: NameResolver, parent: Parent | None, request: Request
) -> Checked:
    """`current` is asked again after the lookup, since the policy may have changed meanwhile."""
    snapshot, host = current(), request.host
    if secret := snapshot.vault.tripwire.secret_in(host.text.encode()):
        return Checked(wording.secret_found(secret, "host name", snapshot))
    verdict = judge(snapshot, request.at(()))
    if not verdict.allowed:
        return Checked(verdict)
    if parent and snapshot.machine.parent_resolves and parent.carries(host, request.port):
        return Checked(verdict)
    try:
        addresses = known_addresses(host) or await resolver.resolve(host)
    except LookupFailed as error:
        advice = " If only the parent proxy can resolve names, start with --parent-resolves." if parent else ""
        return Checked(refusal(Reason.DNS_FAILED, f"{host.text} could not be resolved: {error}.{advice}"))
    return Checked(judge(current(), request.at(addresses)), addresses)
