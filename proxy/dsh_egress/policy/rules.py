"""What one layer's `deny`, `allow` and `unlisted` say of a request. Order never matters, and deny wins."""

from dsh_egress.model import dsh
from dsh_egress.model.decision import Allow, Cause, Deny
from dsh_egress.model.host import Address
from dsh_egress.model.request import Request
from dsh_egress.policy import paths
from dsh_egress.policy.layers import Layer, Policy
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, Rule

BY_DENY_RULE = (Cause.DENIED_HOST, Cause.DENIED_REQUEST)
_NO_OBJECTION = Allow()
_MODEL_API = Allow("the model API")


def apply(policy: Policy, layer: Layer, request: Request, addresses: tuple[Address, ...]) -> Allow | Deny:
    file = layer.file
    for number, denying in _denying(layer, request, addresses):
        if _deny_matches(denying, request):
            # A range is left out of the citation: it would tell the client what the name resolves to.
            text = "deny range" if denying.host.network and not request.host.address else f"deny {denying.host}"
            cause = Cause.DENIED_REQUEST if denying.reads_requests else Cause.DENIED_HOST
            return Deny(cause, file.cite(text, "deny", number), layer.role, denying.reason or "")

    unlisted = policy.unlisted_in(layer)
    if layer is not policy.base and unlisted == "allow":
        return _NO_OBJECTION
    named = naming(layer, request)
    for number, rule in named:
        if _allow_matches(rule, request):
            return Allow(file.cite(f"allow {rule.host}", "allow", number), layer.role)
    if named:
        number, rule = named[0]
        return Deny(Cause.OTHER_REQUESTS_ONLY, file.cite(f"allow {rule.host}", "allow", number), layer.role)
    if request.host.text == dsh.MODEL_API.host.text and request.port == dsh.MODEL_API.port:
        return _MODEL_API
    citation = file.cite(f"unlisted: {unlisted}", "unlisted")
    if unlisted == "deny" and not file.allow.find(request.host):
        return Deny(Cause.UNLISTED, citation, layer.role)
    if unlisted == "allow" and request.port in WEB_PORTS:
        return Allow(citation, layer.role)
    return Deny(Cause.PORT, citation, layer.role)


def naming(layer: Layer, request: Request) -> list[tuple[int, AllowRule]]:
    """The allow rules that name this host and port, each with its place in the file."""
    return [
        (number, rule) for number, rule in layer.file.allow.find(request.host) if request.port in rule.allowed_ports
    ]


def needs_requests(policy: Policy, layer: Layer, request: Request) -> bool:
    """Whether this layer can judge the host only by seeing each request's method or path."""
    if any(rule.reads_requests for _, rule in _denying(layer, request, request.addresses)):
        return True
    if layer is policy.base or policy.unlisted_in(layer) == "allow":
        return False
    named = naming(layer, request)
    return bool(named) and all(rule.reads_requests for _, rule in named)


def _denying(layer: Layer, request: Request, addresses: tuple[Address, ...]) -> list[tuple[int, Rule]]:
    if not layer.file.document.deny:
        return []
    found = layer.file.deny.find(request.host)
    for address in addresses:
        found += layer.file.deny.find_address(address)
    return [(number, rule) for number, rule in found if rule.ports is None or request.port in rule.ports]


def _deny_matches(rule: Rule, request: Request) -> bool:
    if not rule.reads_requests:
        return True
    if request.method is None:  # its requests are judged as they come
        return False
    if rule.methods is not None and request.method not in rule.methods:
        return False
    return rule.paths is None or paths.possibly_within(request.path, rule.paths)


def _allow_matches(rule: AllowRule, request: Request) -> bool:
    if request.method is None:
        return True
    if rule.methods is not None and request.method not in rule.methods:
        return False
    return rule.paths is None or paths.surely_within(request.path, rule.paths)
