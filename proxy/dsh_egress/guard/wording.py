"""Turns a decision into the sentence that explains it and the command that would change it."""

import shlex

from dsh_egress.model.decision import Allow, Ask, Cause, Decision, Deny, Grant
from dsh_egress.model.host import Host, Malformed
from dsh_egress.model.request import Request
from dsh_egress.model.url import UnknownScheme, Url
from dsh_egress.model.verdict import Reason, Verdict, refusal
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.schema import WEB_PORTS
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
}


def verdict_of(decision: Decision, policy: Policy, request: Request, protocol: str = "") -> Verdict:
    """`protocol` is the sentence that says what a connection spoke, if that was not HTTP."""
    if isinstance(decision, Allow):
        if not (reported := decision.reported):
            return Verdict(True, None, "", decision.rule, decision.layer, opaque=decision.opaque)
        why = _explain(reported, policy, request, protocol)
        return Verdict(True, reported.reason, why, decision.rule, decision.layer, opaque=decision.opaque)
    denial = decision.refusal if isinstance(decision, Ask) else decision
    remedy = allow_command(request, decision.grant) if isinstance(decision, Ask) else ""
    why = _explain(denial, policy, request, protocol)
    return Verdict(False, denial.reason, why, denial.rule, denial.layer, remedy, denial.address)


def is_about_this_machine(why: str) -> bool:
    """Whether a refusal rested on the proxy's own ports or addresses."""
    causes = (Cause.THIS_PROXY, Cause.THIS_MACHINE)
    return any(_SENTENCES[cause].rpartition("}")[2] in why for cause in causes)


def allow_command(request: Request, grant: Grant) -> str:
    flags = [flag for flag, wanted in (("--private", grant.private), ("--no-inspect", grant.opaque)) if wanted]
    return _allow(request.host, None if request.port in WEB_PORTS and not grant.opaque else request.port, flags)


def secret_found(secret: Secret, place: str, policy: Policy, url: Url | None = None) -> Verdict:
    """Given the `url`, the remedy says that the secret belongs there."""
    remedy = ""
    if url and secret.name and policy.base.is_users:
        remedy = _allow(url.host, None if url.port in WEB_PORTS else url.port, ["--secret", secret.name])
    return Verdict(False, Reason.SECRET_DETECTED, f"The {place} holds {secret.description}.", remedy=remedy)


def unreadable(error: Malformed) -> Verdict:
    reason = Reason.PROTOCOL_NOT_ALLOWED if isinstance(error, UnknownScheme) else Reason.MALFORMED
    return refusal(reason, f"{str(error)[0].upper()}{str(error)[1:]}.")


def _allow(host: Host, port: int | None, flags: list[str]) -> str:
    target = host.authority(port)
    words = [*flags, "--", target] if target.startswith("-") else [target, *flags]
    return shlex.join(["dsh-egress", "allow", *words])


def _explain(denial: Deny, policy: Policy, request: Request, protocol: str) -> str:
    why = _SENTENCES[denial.cause].format(
        host=request.host.text,
        port=request.port,
        method=request.method,
        leads_to="resolves to" if request.host.address is None else "is",
        detail=denial.detail,
        expiry=f"{policy.expiry[0]:%Y-%m-%d %H:%M %Z}" if policy.expiry else "",
        protocol=protocol,
    )
    grant, base = denial.owners_grant, policy.base.file.name
    if grant and grant.opaque:
        why += f' It needs the rule {{host: "{request.host.text}", ports: [{request.port}], inspect: false}} in {base}.'
    elif grant and not policy.base.is_users:
        why += f" Only {base} can open it."
    return why.strip()
