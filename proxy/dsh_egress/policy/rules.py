"""What one layer's `deny`, `allow` and `unlisted` say of a request. Order never matters, and deny wins."""

from dsh_egress.model import dsh
from dsh_egress.model.act import Deed
from dsh_egress.model.decision import Allow, Cause, Deny
from dsh_egress.model.host import Address
from dsh_egress.model.request import Machine, Request
from dsh_egress.policy import paths
from dsh_egress.policy.layers import Layer, Named, Policy
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, DenyRule, Rule

BY_DENY_RULE = (Cause.DENIED_HOST, Cause.DENIED_REQUEST)
_NO_OBJECTION = Allow()
_NO_ENDPOINTS = Machine()
_MODEL_API = Allow("the model API")
_COLLECTOR = Allow("a telemetry collector that `privacy` allows")
MCP_SERVER = Allow("an MCP server in DSH's configuration")


def apply(
    policy: Policy, layer: Layer, request: Request, addresses: tuple[Address, ...], machine: Machine
) -> Allow | Deny:
    for number, denying in _denying(layer, request, addresses):
        if _deny_matches(denying, request):
            cause = Cause.DENIED_REQUEST if denying.reads_requests else Cause.DENIED_HOST
            citation = layer.file.cite(_deny_text(layer, denying, request), "deny", number)
            return Deny(cause, citation, layer.role, denying.reason or "", always_holds=denying.mode is not None)

    unlisted = policy.unlisted_in(layer)
    if layer is not policy.base and unlisted == "allow":
        return _NO_OBJECTION
    named = layer.naming(request.host, request.port)
    if request.has_foreign_login and layer is policy.base and _refuses_foreign_login(policy, named, request, machine):
        return Deny(Cause.FOREIGN_LOGIN, layer=layer.role)
    for one in named:
        if _covers(one.rule, request) and _permits(one.rule, request):
            return Allow(one.citation, layer.role)
    limiting = [one for one in named if one.rule.access != "send"]
    limits_sends_only = not limiting or all(one.rule.access == "read" for one in limiting)
    if limits_sends_only and (answer := _for_dsh(policy, unlisted, request, machine)):
        return answer
    for one in limiting:
        if _covers(one.rule, request):
            return Deny(Cause.SENDS, one.citation, layer.role)
    if limiting:
        return Deny(Cause.OTHER_REQUESTS_ONLY, limiting[0].citation, layer.role)
    return _as_unlisted(layer, unlisted, request, is_named=bool(named))


def _deny_text(layer: Layer, rule: DenyRule, request: Request) -> str:
    """A range is left out: it would tell the client what the name resolves to."""
    if rule.list:
        line = layer.file.lists[rule.list].line_of(request.host)
        return f"deny {rule.list.partition('?')[0]}" + (f":{line}" if line else "")
    return "deny range" if rule.host.network and not request.host.address else f"deny {rule.host}"


def needs_requests(policy: Policy, layer: Layer, request: Request) -> bool:
    """Whether this layer can judge the host only by seeing each request."""
    if any(rule.reads_requests for _, rule in _denying(layer, request, request.addresses)):
        return True
    unlisted = policy.unlisted_in(layer)
    if layer is policy.base or unlisted == "allow":
        return False
    named = layer.naming(request.host, request.port)
    return (bool(named) or unlisted == "read") and all(one.rule.reads_requests for one in named)


def _as_unlisted(layer: Layer, unlisted: str, request: Request, is_named: bool) -> Allow | Deny:
    citation = layer.file.cite(f"unlisted: {unlisted}", "unlisted")
    if is_named and (unlisted == "deny" or request.port not in WEB_PORTS):
        return Deny(Cause.OTHER_REQUESTS_ONLY, citation, layer.role)
    if unlisted == "deny":
        if request.host.text == dsh.MODEL_API.host.text and request.act.deed is Deed.PROVIDER_FETCH:
            return Deny(Cause.SENDS, citation, layer.role)
        on_other_ports = any(rule.applies(layer.client, layer.now) for _, rule in layer.file.allow.find(request.host))
        return Deny(Cause.PORT if on_other_ports else Cause.UNLISTED, citation, layer.role)
    if request.port not in WEB_PORTS:
        return Deny(Cause.PORT, citation, layer.role)
    if unlisted == "allow" or request.method is None:
        return Allow(citation, layer.role)
    if request.act.deed is Deed.READ:
        return Allow(citation, layer.role, is_charged=True)
    return Deny(Cause.SENDS, citation, layer.role)


def _for_dsh(policy: Policy, unlisted: str, request: Request, machine: Machine) -> Allow | None:
    """What DSH itself must be able to send to."""
    host, port = request.host, request.port
    if request.act.deed is Deed.PROVIDER_FETCH:
        return None
    if host.text == dsh.MODEL_API.host.text and port == dsh.MODEL_API.port:
        return _MODEL_API
    if unlisted != "read" or port not in WEB_PORTS:
        return None
    may_choose = policy.permits("endpoints")  # the user's environment and DSH's configuration name the machine's
    if policy.is_model_api(host, port, machine if may_choose else _NO_ENDPOINTS):
        return _MODEL_API
    if request.act.is_read:  # the others can be read like any host
        return None
    is_moved_here = may_choose and machine.collector and machine.collector.host == host
    is_dshs_collector = host.text in dsh.COLLECTOR_NAMES or is_moved_here
    if (is_dshs_collector and not policy.blocks_telemetry) or host in policy.collectors:
        return _COLLECTOR
    return MCP_SERVER if may_choose and (host.key, port, request.path) in machine.mcp_servers else None


def _refuses_foreign_login(policy: Policy, named: list[Named], request: Request, machine: Machine) -> bool:
    if not policy.limits_sends or any(one.rule.any_login and _covers(one.rule, request) for one in named):
        return False
    return not request.act.is_read or policy.is_model_api(request.host, request.port, machine)


def _denying(layer: Layer, request: Request, addresses: tuple[Address, ...]) -> list[tuple[int, DenyRule]]:
    """Those that hold under `mode: report` come first."""
    if not layer.file.document.deny:
        return []
    found = layer.file.deny.find(request.host)
    for address in addresses:
        found += layer.file.deny.find_address(address)
    if not found:
        return found
    on_port = [(number, rule) for number, rule in found if rule.ports is None or request.port in rule.ports]
    return sorted((x for x in on_port if x[1].applies(layer.client, layer.now)), key=lambda x: x[1].mode is None)


def _deny_matches(rule: Rule, request: Request) -> bool:
    if not rule.reads_requests:
        return True
    if request.method is None:  # its requests are judged as they come
        return False
    if rule.methods is not None and rule.methods.isdisjoint(request.methods):
        return False
    return rule.paths is None or paths.possibly_within(request.path, rule.paths)


def _covers(rule: AllowRule, request: Request) -> bool:
    """By method and path."""
    if request.method is None:
        return True
    if rule.methods is not None and not rule.methods.issuperset(request.methods):
        return False
    return rule.paths is None or paths.surely_within(request.path, rule.paths)


def _permits(rule: AllowRule, request: Request) -> bool:
    """By what the request does."""
    if request.method is None:
        return True
    if rule.access == "read":
        return request.act.is_read
    return not (rule.model and request.act.deed is Deed.PROVIDER_FETCH)
