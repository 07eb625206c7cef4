"""Turns a decision into the sentence that explains it and the command that would change it."""

import shlex

from dsh_egress.config.snapshot import Snapshot
from dsh_egress.model.act import Deed
from dsh_egress.model.decision import Allow, Ask, Cause, Decision, Deny
from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Host, Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import UnknownScheme, Url
from dsh_egress.model.verdict import Reason, Verdict, Wish, refusal
from dsh_egress.policy.layers import Policy, Role
from dsh_egress.policy.rule_text import allow_command, rule_text
from dsh_egress.policy.schema import WEB_PORTS, is_method
from dsh_egress.secrets.secret import Secret

_SENTENCES = {
    Cause.EXPIRED: "The policy expired on {expiry}, so nothing passes until its owner renews it.",
    Cause.COLLECTOR: "{host} collects DSH's telemetry.",
    Cause.EXPORT: "This is a telemetry export to {host}.",
    Cause.METADATA: "{host} {leads_to} a cloud metadata address.",
    Cause.THIS_PROXY: "{host} {leads_to} this proxy itself.",
    Cause.THIS_MACHINE: "{host} {leads_to} an address of this machine.",
    Cause.FAKE_IP: "{host} {leads_to} a fake-IP address. "
    "If this machine uses fake-IP DNS (Clash, Surge, sing-box), start with --fake-ip.",
    Cause.NOT_PUBLIC: "{host} {leads_to} a {detail} address.",
    Cause.DENIED_HOST: "{host} is denied by a rule. {detail}",
    Cause.DENIED_REQUEST: "This {method} request to {host} is denied by a rule. {detail}",
    Cause.OTHER_REQUESTS_ONLY: "{host} is allowed only for other methods or paths.",
    Cause.UNLISTED: "{host} is not on the allow list.",
    Cause.PORT: "Port {port} is not allowed on {host}.",
    Cause.NOT_HTTP: "{protocol}",
    Cause.SENDS: "It needs the user's consent to {action}.",
    Cause.FOREIGN_LOGIN: "This would {action} under a login or key that is not the user's. "
    "If the user has just stored that key in DSH, they can run `dsh-egress accept`.",
}
_ACTIONS = {
    Deed.READ: "read from {host}",
    Deed.ENCODED_NAME: "read from {host}, whose name looks like encoded data",
    Deed.OVER_BUDGET: "read from {host}, since reads of unlisted hosts have used up this hour's budget",
    Deed.UPLOAD: "upload {size} to {host}",
    Deed.CHANGE: "send a {method} request to {host}",
    Deed.WEBSOCKET: "open a WebSocket to {host}",
    Deed.PUSH: "push to {host}{subject}",
    Deed.PUSH_IMAGE: "push an image to {host}{subject}",
    Deed.PUBLISH: "publish a package to {host}",
    Deed.CREATE_REPOSITORY: "create a repository on {host}",
    Deed.COMMENT: "post a comment on {host}",
    Deed.OPEN_ISSUE: "open an issue on {host}",
    Deed.OPEN_PULL_REQUEST: "open a pull request on {host}",
    Deed.GRAPHQL: "change data on {host} through GraphQL",
    Deed.PROVIDER_FETCH: "have the model provider {host} fetch a URL",
}
_LONGEST_PATHS = 400  # a command that is longer could not be checked by eye


def verdict_of(decision: Decision, snapshot: Snapshot, request: Request, protocol: str = "") -> Verdict:
    """`protocol` is the sentence that says what a connection spoke, if that was not HTTP."""
    if isinstance(decision, Allow):
        reported = decision.reported
        reason, why = (
            (reported.reason, _explain(reported, snapshot.policy, request, protocol)) if reported else (None, "")
        )
        return Verdict(
            True, reason, why, decision.rule, decision.layer, opaque=decision.opaque, is_charged=decision.is_charged
        )
    denial, remedy, wish = decision.refusal if isinstance(decision, Ask) else decision, "", None
    if isinstance(decision, Ask) and _can_be_written(grant := decision.grant):
        remedy = _remedy(snapshot, request.host, request.port, grant, decision.needs_flag)
        wish = Wish(_wished_action(request, grant), _rule(request.host, request.port, grant), grant)
    why = _explain(denial, snapshot.policy, request, protocol) + _contact(snapshot.policy, denial.layer)
    return Verdict(False, denial.reason, why, denial.rule, denial.layer, remedy, denial.address, wish=wish)


def action_of(request: Request) -> str:
    act = request.act
    host = request.host.authority(None if request.port in WEB_PORTS else request.port)
    method = " or ".join(request.methods)[:80]
    return _ACTIONS[act.deed].format(
        host=host, subject=act.subject[:_LONGEST_PATHS], method=method, size=size_text(act.size)
    )


def size_text(size: int | None) -> str:
    if size is None:
        return "data"
    for unit, bytes_in_it in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= bytes_in_it:
            return f"{size / bytes_in_it:.1f}".removesuffix(".0") + f" {unit}"
    return "1 byte" if size == 1 else f"{size} bytes"


def is_about_this_machine(why: str) -> bool:
    """Whether a refusal rested on the proxy's own ports or addresses."""
    causes = (Cause.THIS_PROXY, Cause.THIS_MACHINE)
    return any(_SENTENCES[cause].rpartition("}")[2] in why for cause in causes)


def secret_found(secret: Secret, place: str, snapshot: Snapshot, url: Url | None = None) -> Verdict:
    """Given the `url`, the remedy says that the secret belongs there."""
    remedy, base = "", snapshot.policy.base
    if url and secret.name and base.takes_grants and secret.name not in snapshot.policy.reserved_secrets:
        remedy = _remedy(snapshot, url.host, url.port, Grant(secrets=(secret.name,)), not base.is_users)
    why = f"The {place} holds {secret.description}.{_contact(snapshot.policy, base.role)}"
    return Verdict(False, Reason.SECRET_DETECTED, why, remedy=remedy)


def unreadable(error: Malformed) -> Verdict:
    reason = Reason.PROTOCOL_NOT_ALLOWED if isinstance(error, UnknownScheme) else Reason.MALFORMED
    return refusal(reason, f"{str(error)[0].upper()}{str(error)[1:]}.")


def _contact(policy: Policy, role: str) -> str:
    """Of the layer that refused. What is built in is the base's to explain."""
    layer = next((layer for layer in policy.layers if layer.role == role), policy.base)
    return f" Contact: {layer.file.document.contact}" if layer.file.document.contact else ""


def _can_be_written(grant: Grant) -> bool:
    """A send whose path no pattern can stand for gets no command, since that would be far wider than the request."""
    if grant.methods and not (grant.paths and all(is_method(name) and name.isupper() for name in grant.methods)):
        return False
    return sum(map(len, grant.paths)) <= _LONGEST_PATHS


def _wished_action(request: Request, grant: Grant) -> str:
    place = request.host.authority(request.port)
    if grant.opaque:
        return f"open a tunnel to {place} that is not inspected"
    if grant.private:
        return f"connect to {place}, which is not a public address"
    if grant == Grant():
        return f"connect to {place}"
    return action_of(request) + (" under a login that is not yours" if grant.any_login else "")


def _port_of(port: int, grant: Grant) -> int | None:
    return None if port in WEB_PORTS and not grant.opaque else port


def _rule(host: Host, port: int, grant: Grant) -> str:
    return rule_text(host.text, [port] if _port_of(port, grant) else [], grant)


def _remedy(snapshot: Snapshot, host: Host, port: int, grant: Grant, needs_flag: bool) -> str:
    target = host.authority(_port_of(port, grant))
    if not needs_flag:
        return allow_command(target, grant)
    words = ["dsh-egress", snapshot.machine.command]
    for layer in snapshot.policy.layers:
        words += ["--policy", layer.file.name] if layer.role is Role.COMMAND_LINE else []
    for earlier in snapshot.machine.allow_flags:
        words += ["--allow", earlier]
    words += ["--allow", target if grant == Grant() and not target.startswith("-") else _rule(host, port, grant)]
    return shlex.join(words) + (" -- COMMAND" if snapshot.machine.command == "run" else "")


def _explain(denial: Deny, policy: Policy, request: Request, protocol: str) -> str:
    why = _SENTENCES[denial.cause].format(
        host=request.host.text,
        port=request.port,
        method=request.method,
        leads_to="resolves to" if request.host.address is None else "is",
        detail=denial.detail,
        expiry=f"{policy.expiry[0]:%Y-%m-%d %H:%M %Z}" if policy.expiry else "",
        protocol=protocol,
        action=action_of(request),
    )
    grant, base = denial.owners_grant, policy.base.file.name
    if grant and grant.opaque:
        why += f' It needs the rule {{host: "{request.host.text}", ports: [{request.port}], inspect: false}} in {base}.'
    elif grant and request.host.is_localhost and policy.is_governed and policy.permits("local_model"):
        command = allow_command(f"localhost:{request.port}", Grant(private=True, model=True))
        why += f" Only {base} can open it, but for a model the user can run `{command}`."
    elif grant and not policy.base.is_users:
        why += f" Only {base} can open it."
    return why.strip()
