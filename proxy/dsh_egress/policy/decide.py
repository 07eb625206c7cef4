"""The decision: a pure function from a policy, a request and the machine to Allow, Deny or Ask.

The gate asks twice: without addresses, so that a refused name is never looked up, and again with them.
In order: an expired policy, telemetry, each layer's rules, and the addresses.
"""

from dataclasses import replace

from dsh_egress.model import dsh
from dsh_egress.model.addresses import LOCALHOST, Kind, known_addresses, readings
from dsh_egress.model.decision import Allow, Ask, Cause, Decision, Deny
from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Address, Host
from dsh_egress.model.request import Machine, Request
from dsh_egress.policy import acts, rules
from dsh_egress.policy.layers import Layer, Policy, Role
from dsh_egress.policy.schema import AllowRule


def decide(policy: Policy, request: Request, machine: Machine) -> Decision:
    policy = policy.for_client(request.client)
    if refusal := _expired(policy, machine) or _telemetry(policy, request, machine):
        return refusal
    known = known_addresses(request.host)
    addresses = known or request.addresses
    answers = [(layer, rules.apply(policy, layer, request, addresses, machine)) for layer in policy.layers]
    refusals = [(layer, answer) for layer, answer in answers if isinstance(answer, Deny)]
    enforced = [(layer, refusal) for layer, refusal in refusals if refusal.always_holds or policy.enforces(layer)]

    # A name that the rules refuse is never looked up, so its addresses cannot be the reason.
    closed = _closed_address(policy, request, addresses, machine) if known or not enforced else None
    if closed:
        can_open = closed.owners_grant and policy.base.takes_grants and _user_can_lift(enforced)
        return _ask(policy, replace(closed, owners_grant=None), Grant(private=True), enforced) if can_open else closed
    if enforced:
        by_deny_rule = [refusal for _, refusal in enforced if refusal.cause in rules.BY_DENY_RULE]
        _, first = enforced[0]
        if by_deny_rule:
            return by_deny_rule[0]
        return _ask(policy, first, _narrowest(first, request), enforced) if _user_can_lift(enforced) else first

    opaque = request.method is None and _is_opaque(policy, request, machine)
    is_charged = any(isinstance(answer, Allow) and answer.is_charged for _, answer in answers)
    if refusals:
        _, reported = refusals[0]
        return Allow(reported.rule, reported.layer, opaque, reported, is_charged)
    _, by_base = answers[0]
    if isinstance(by_base, Allow) and (opaque or is_charged != by_base.is_charged):
        return replace(by_base, opaque=opaque, is_charged=is_charged)
    return by_base


def decide_uninspected(policy: Policy, request: Request, machine: Machine) -> Deny | Ask:
    """For a connection that turned out not to be HTTP, although no rule made it an opaque tunnel."""
    policy = policy.for_client(request.client)
    decision = decide(policy, request, machine)
    can_lift, needs_flag = policy.base.takes_grants, not policy.base.is_users
    if isinstance(decision, Allow):
        refusal, grant = Deny(Cause.NOT_HTTP), Grant(opaque=True)
    elif isinstance(decision, Ask):
        refusal, grant = decision.refusal, Grant(decision.grant.private, opaque=True)
        needs_flag = needs_flag or decision.needs_flag
    elif decision.cause in (Cause.UNLISTED, Cause.OTHER_REQUESTS_ONLY, Cause.PORT):
        refusal, grant, can_lift = decision, Grant(opaque=True), False
    else:
        return decision
    if not _may_be_opaque(policy, request, machine):
        return refusal
    return Ask(refusal, grant, needs_flag) if can_lift else replace(refusal, owners_grant=grant)


def _ask(policy: Policy, refusal: Deny, grant: Grant, refusals: list[tuple[Layer, Deny]]) -> Ask:
    layers = [layer for layer, _ in refusals] + ([policy.base] if grant.private else [])
    return Ask(refusal, grant, needs_flag=not all(layer.is_users for layer in layers))


def _narrowest(refusal: Deny, request: Request) -> Grant:
    if refusal.cause is Cause.PORT or request.method is None:
        return Grant()
    if request.act.is_read and refusal.cause in (Cause.UNLISTED, Cause.SENDS):
        return Grant(read=True)
    return replace(acts.grant_for(request), any_login=refusal.cause is Cause.FOREIGN_LOGIN)


def _expired(policy: Policy, machine: Machine) -> Deny | None:
    if not (policy.expiry and policy.has_expired(machine.now)):
        return None
    _, layer = policy.expiry
    return Deny(Cause.EXPIRED, f"expires ({layer.file.where('expires')})", layer.role)


def _telemetry(policy: Policy, request: Request, machine: Machine) -> Deny | None:
    host, named = request.host, machine.collector
    # On localhost each port is another service, and one of them may be the user's model.
    is_named = named and host.key == named.host.key and (request.port == named.port or not host.is_localhost)
    is_collector = is_named or host.text in dsh.COLLECTOR_NAMES
    if not (is_collector or request.otlp) or not policy.blocks_telemetry or host in policy.collectors:
        return None
    _, file = policy.switch("privacy.telemetry")
    role = next((layer.role for layer in policy.layers if layer.file is file), Role.DEFAULT)
    rule = f"privacy.telemetry: block ({file.where('privacy', 'telemetry')})"
    return Deny(Cause.COLLECTOR if is_collector else Cause.EXPORT, rule, role)


def _closed_address(policy: Policy, request: Request, addresses: tuple[Address, ...], machine: Machine) -> Deny | None:
    """The refusal of an answer that holds any address which is neither public nor granted.

    If `private: true` would open them all, the refusal says so in `owners_grant`.
    """
    openable = None
    for dialled in addresses:
        for address, kind in readings(dialled):
            if not (cause := _why_closed(policy, request, address, kind, machine)):
                continue
            refusal = Deny(cause, detail=kind, address=dialled)
            if cause not in (Cause.NOT_PUBLIC, Cause.THIS_MACHINE) or not _opened_by_true(request.host, address, kind):
                return refusal
            openable = openable or replace(refusal, owners_grant=Grant(private=True))
    return openable


def _why_closed(policy: Policy, request: Request, address: Address, kind: Kind, machine: Machine) -> Cause | None:
    if kind is Kind.METADATA:
        return Cause.METADATA
    is_own = kind is Kind.LOOPBACK or address in machine.own_addresses
    if kind is Kind.PUBLIC and not is_own:
        return None
    if (is_own or address.is_unspecified) and request.port in machine.own_ports:
        return Cause.THIS_PROXY
    if any(_opens(x.rule, request.host, address, kind) for x in policy.base.naming(request.host, request.port)):
        return None
    if kind is Kind.FAKE_IP and request.host.address is None:
        return None if machine.fake_ip else Cause.FAKE_IP
    return Cause.THIS_MACHINE if kind is Kind.PUBLIC else Cause.NOT_PUBLIC


def _opens(rule: AllowRule, host: Host, address: Address, kind: Kind) -> bool:
    if isinstance(rule.private, bool):
        return rule.private and _opened_by_true(host, address, kind)
    same = LOCALHOST if address in LOCALHOST and known_addresses(host) else (address,)
    return any(one in network for one in same for network in rule.private)


def _opened_by_true(host: Host, address: Address, kind: Kind) -> bool:
    """`private: true` does not let a name that someone else controls lead to this machine's loopback."""
    return kind is Kind.PRIVATE or (known_addresses(host) is not None and not address.is_unspecified)


def _is_opaque(policy: Policy, request: Request, machine: Machine) -> bool:
    granted = any(not named.rule.inspect for named in policy.base.naming(request.host, request.port))
    return granted and _may_be_opaque(policy, request, machine)


def _may_be_opaque(policy: Policy, request: Request, machine: Machine) -> bool:
    """A tunnel cannot go uninspected while stripping, or any layer's rule, needs to see its requests."""
    if policy.is_model_api(request.host, request.port, machine) and (policy.strips_headers or policy.strips_body):
        return False
    return not any(rules.needs_requests(policy, layer, request) for layer in policy.layers)


def _user_can_lift(refusals: list[tuple[Layer, Deny]]) -> bool:
    """Whether a rule of the user's would be enough."""
    return all(layer.takes_grants and refusal.cause not in rules.BY_DENY_RULE for layer, refusal in refusals)
