"""The decision: a pure function from a policy and a description of a request to a verdict.

The addon, `check` and `policy test` all call `decide`. It is asked twice: without addresses, so that a
refused name is never looked up, and again with them.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsh_egress.model import dsh
from dsh_egress.model.addresses import LOCALHOST, Kind, known_addresses, readings
from dsh_egress.model.host import Address, Host
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.policy import paths
from dsh_egress.policy.layers import Layer, Policy, Role
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, Rule


@dataclass(frozen=True, slots=True)
class Request:
    host: Host
    port: int
    method: str | None = None
    """None for a CONNECT, whose requests are not known yet."""
    path: str = "/"
    otlp: bool = False
    addresses: tuple[Address, ...] = ()


@dataclass(frozen=True, slots=True)
class Machine:
    """What a decision needs to know of the machine."""

    now: float = 0
    own_addresses: frozenset[Address] = frozenset()
    own_ports: frozenset[int] = frozenset()
    collector: Url | None = None
    model_apis: frozenset[tuple[str, int]] = frozenset()
    fake_ip: bool = False


def decide(policy: Policy, request: Request, machine: Machine) -> Verdict:
    if verdict := _expired(policy, machine) or _telemetry(policy, request, machine):
        return verdict
    known = known_addresses(request.host)
    addresses = known or request.addresses
    grants = _naming(policy.base, request)
    closed = _closed_address(policy, request, addresses, grants, machine)
    verdicts = [(layer, _by_rules(policy, layer, request, addresses)) for layer in policy.layers]
    refusing = [(layer, v) for layer, v in verdicts if not v.allowed and _enforces(policy, layer)]

    # For a name the rules speak first, as they do live, where a refused name has no addresses yet.
    if closed and (known or not refusing):
        mendable = closed.remedy and _user_can_mend(policy, refusing, grant=True)
        return closed if mendable else replace(closed, remedy="")
    if refusing:
        verdict = next((v for _, v in refusing if v.reason is Reason.DENIED_BY_RULE), refusing[0][1])
        if _user_can_mend(policy, refusing, grant=False):
            return replace(verdict, remedy=allow_command(request))
        return verdict
    verdict = next((replace(v, allowed=True) for _, v in verdicts if not v.allowed), verdicts[0][1])
    if request.method is None and _is_opaque(policy, request, grants, machine):
        return replace(verdict, opaque=True)
    return verdict


def not_http(policy: Policy, request: Request, machine: Machine, why: str) -> Verdict:
    """The refusal of a connection that cannot be inspected, with the rule that would let it through."""
    verdict = decide(policy, request, machine)
    if verdict.allowed:
        verdict = refusal(Reason.PROTOCOL_NOT_ALLOWED, why)
    elif verdict.reason not in (Reason.NOT_LISTED, Reason.PORT_NOT_ALLOWED) and not verdict.remedy:
        return verdict
    if not _may_be_opaque(policy, request, machine):
        return replace(verdict, remedy="")
    private = verdict.reason is Reason.NON_PUBLIC_ADDRESS
    if _users_own(policy.base) and (verdict.remedy or verdict.reason is Reason.PROTOCOL_NOT_ALLOWED):
        return replace(verdict, remedy=allow_command(request, private=private, opaque=True))
    rule = f'{{host: "{request.host.text}", ports: [{request.port}], inspect: false}}'
    return replace(verdict, why=f"{verdict.why} It needs the rule {rule} in {policy.base.file.name}.", remedy="")


def allow_command(request: Request, private: bool = False, opaque: bool = False) -> str:
    target = request.host.authority(None if request.port in WEB_PORTS and not opaque else request.port)
    flags = ["--private"] * private + ["--no-inspect"] * opaque
    words = [*flags, "--", target] if target.startswith("-") else [target, *flags]
    return shlex.join(["dsh-egress", "allow", *words])


def bind_command(policy: Policy, url: Url, name: str) -> str:
    """The command which says that a secret belongs to this host, if this user can."""
    if not _users_own(policy.base):
        return ""
    target = url.host.authority(None if url.port in WEB_PORTS else url.port)
    return shlex.join(["dsh-egress", "allow", f"--secret={name}", *(["--"] if target.startswith("-") else []), target])


def _expired(policy: Policy, machine: Machine) -> Verdict | None:
    if not (policy.expiry and policy.has_expired(machine.now)):
        return None
    moment, layer = policy.expiry
    why = f"The policy expired on {moment:%Y-%m-%d %H:%M %Z}, so nothing passes until its owner renews it."
    return Verdict(False, Reason.DENIED_BY_RULE, why, f"expires ({layer.file.where('expires')})", layer.role)


def _telemetry(policy: Policy, request: Request, machine: Machine) -> Verdict | None:
    host, named = request.host, machine.collector
    # On localhost each port is another service, and one of them may be the user's model.
    is_named = named and host.key == named.host.key and (request.port == named.port or not host.is_localhost)
    collector = host in dsh.COLLECTORS or is_named
    if not (collector or request.otlp) or not policy.blocks_telemetry or host in policy.collectors:
        return None
    why = f"{host.text} collects DSH's telemetry." if collector else f"This is a telemetry export to {host.text}."
    file = policy.switch("privacy.telemetry")[1]
    role = next((layer.role for layer in policy.layers if layer.file is file), Role.DEFAULT)
    rule = f"privacy.telemetry: block ({file.where('privacy', 'telemetry')})"
    return Verdict(False, Reason.TELEMETRY, why, rule, role)


def _closed_address(
    policy: Policy,
    request: Request,
    addresses: tuple[Address, ...],
    grants: list[tuple[int, AllowRule]],
    machine: Machine,
) -> Verdict | None:
    """The refusal of an answer that holds any address which is neither public nor granted."""
    host, mendable = request.host, None
    for dialled in addresses:
        for address, kind in readings(dialled):
            own = kind is Kind.LOOPBACK or address in machine.own_addresses or address.is_unspecified
            remedy = advice = ""
            if kind is Kind.METADATA:
                what = "a cloud metadata address"
            elif own and request.port in machine.own_ports:
                what = "this proxy itself"
            elif (kind is Kind.PUBLIC and not own) or any(_opens(r, host, address, kind) for _, r in grants):
                continue
            elif kind is Kind.FAKE_IP and host.address is None:
                if machine.fake_ip:
                    continue
                what = "a fake-IP address"
                advice = " If this machine uses fake-IP DNS (Clash, Surge, sing-box), start with --fake-ip."
            else:
                what = "an address of this machine" if kind is Kind.PUBLIC else f"a {kind} address"
                if _opened_by_true(host, address, kind):
                    remedy = allow_command(request, private=True)
            why = f"{host.text} {'resolves to' if host.address is None else 'is'} {what}.{advice}"
            verdict = Verdict(False, Reason.NON_PUBLIC_ADDRESS, why, remedy=remedy, address=dialled)
            if not remedy:
                return verdict
            mendable = mendable or verdict
    if mendable and not _users_own(policy.base):
        return replace(mendable, why=f"{mendable.why} Only {policy.base.file.name} can open it.")
    return mendable


def _opens(rule: AllowRule, host: Host, address: Address, kind: Kind) -> bool:
    if isinstance(rule.private, bool):
        return rule.private and _opened_by_true(host, address, kind)
    same = LOCALHOST if address in LOCALHOST and known_addresses(host) else (address,)
    return any(one in network for one in same for network in rule.private)


def _opened_by_true(host: Host, address: Address, kind: Kind) -> bool:
    """`private: true` does not let a name that someone else controls lead to this machine's loopback."""
    return kind is Kind.PRIVATE or (known_addresses(host) is not None and not address.is_unspecified)


def _naming(layer: Layer, request: Request) -> list[tuple[int, AllowRule]]:
    """The allow rules that name this host and port."""
    return [x for x in layer.file.allow.find(request.host) if request.port in (x[1].ports or WEB_PORTS)]


def _denying(layer: Layer, request: Request, addresses: tuple[Address, ...]) -> Iterator[tuple[int, Rule]]:
    found = layer.file.deny.find(request.host)
    for address in addresses:
        found += layer.file.deny.find_address(address)
    return (x for x in found if x[1].ports is None or request.port in x[1].ports)


def _by_rules(policy: Policy, layer: Layer, request: Request, addresses: tuple[Address, ...]) -> Verdict:
    file, host, method, path = layer.file, request.host.text, request.method, request.path

    def cite(reason: Reason | None, why: str, text: str, *location: str | int) -> Verdict:
        return Verdict(reason is None, reason, why, f"{text} ({file.where(*location)})", layer.role)

    for number, rule in _denying(layer, request, addresses):
        if not rule.reads_requests or (
            method is not None
            and (rule.methods is None or method in rule.methods)
            and (rule.paths is None or paths.possibly_within(path, rule.paths))
        ):
            subject = f"This {method} request to {host}" if rule.reads_requests else host
            why = f"{subject} is denied by a rule." + (f" {rule.reason}" if rule.reason else "")
            # A range is left out of the citation: it would tell the client what the name resolves to.
            text = "deny range" if rule.host.network and not request.host.address else f"deny {rule.host}"
            return cite(Reason.DENIED_BY_RULE, why, text, "deny", number)

    unlisted = policy.base_unlisted if layer is policy.base else file.document.unlisted
    if layer is not policy.base and unlisted != "deny":
        return Verdict(True)
    naming = _naming(layer, request)
    for number, rule in naming:
        if method is None or (
            (rule.methods is None or method in rule.methods)
            and (rule.paths is None or paths.surely_within(path, rule.paths))
        ):
            return cite(None, "", f"allow {rule.host}", "allow", number)
    if naming:
        why = f"{host} is allowed only for other methods or paths."
        return cite(Reason.NOT_LISTED, why, f"allow {naming[0][1].host}", "allow", naming[0][0])
    if request.host == dsh.MODEL_API.host and request.port == dsh.MODEL_API.port:
        return Verdict(True, rule="the model API")
    if unlisted == "deny" and not file.allow.find(request.host):
        return cite(Reason.NOT_LISTED, f"{host} is not on the allow list.", "unlisted: deny", "unlisted")
    if unlisted == "allow" and request.port in WEB_PORTS:
        return cite(None, "", "unlisted: allow", "unlisted")
    why = f"Port {request.port} is not allowed on {host}."
    return cite(Reason.PORT_NOT_ALLOWED, why, f"unlisted: {unlisted}", "unlisted")


def _enforces(policy: Policy, layer: Layer) -> bool:
    return policy.enforces_base if layer is policy.base else layer.file.document.mode != "report"


def _is_opaque(policy: Policy, request: Request, grants: list[tuple[int, AllowRule]], machine: Machine) -> bool:
    return any(not rule.inspect for _, rule in grants) and _may_be_opaque(policy, request, machine)


def _may_be_opaque(policy: Policy, request: Request, machine: Machine) -> bool:
    """A tunnel cannot go uninspected while stripping, or any layer's rule, needs to see its requests."""
    model = (request.host.key, request.port) in machine.model_apis
    if model and (policy.strips_headers or policy.strips_body):
        return False
    for layer in policy.layers:
        if any(rule.reads_requests for _, rule in _denying(layer, request, request.addresses)):
            return False
        if layer is not policy.base and layer.file.document.unlisted == "deny":
            naming = _naming(layer, request)
            if naming and all(rule.reads_requests for _, rule in naming):
                return False
    return True


def _users_own(layer: Layer) -> bool:
    return layer.role in (Role.USER, Role.DEFAULT)


def _user_can_mend(policy: Policy, refusing: list[tuple[Layer, Verdict]], grant: bool) -> bool:
    """Whether `dsh-egress allow`, which adds a rule to the user's policy, would be enough."""
    if grant and not _users_own(policy.base):
        return False
    return all(_users_own(layer) and v.reason is not Reason.DENIED_BY_RULE for layer, v in refusing)
