"""From an audit log to the smallest allow list that would have passed the same work."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

from dsh_egress.model import dsh
from dsh_egress.model.act import READ, Act, Deed
from dsh_egress.model.addresses import Kind, known_addresses, readings
from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Host, parse_authority, parse_host
from dsh_egress.model.record import Record
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason
from dsh_egress.policy import acts, read_shapes
from dsh_egress.policy.otlp import has_otlp_path
from dsh_egress.policy.rule_text import rule_text
from dsh_egress.policy.schema import WEB_PORTS, is_method

_WANTS_A_RULE = (Reason.NOT_LISTED, Reason.PORT_NOT_ALLOWED, Reason.PROTOCOL_NOT_ALLOWED, Reason.NEEDS_CONSENT)
_MOST_NOTES = 1000
_MOST_SIBLINGS = 5


class _Need(NamedTuple):
    host: Host
    port: int | None
    grant: Grant

    @property
    def text(self) -> str:
        return rule_text(self.host.text, [self.port] if self.port else [], self.grant)


def act_of(record: Record, host: Host) -> Act:
    """The first release recorded no act. There, a POST to the path of a read's shape is taken to have been one."""
    method, url = record.method or "GET", Url(True, host, record.port or 443, record.path or "/")
    if record.act in ("send", "model"):
        act = acts.from_head(method, url, {}, to_model=record.act == "send" and host == dsh.MODEL_API.host)
        return act if act.deed is Deed.PROVIDER_FETCH else acts.of_send(method, url.path, record.bytes_out)
    if record.act == "read":
        return Act(Deed.OVER_BUDGET) if record.reason == Reason.NEEDS_CONSENT else READ
    act = acts.from_head(method, url, {b"content-length": b"%d" % record.bytes_out})
    return READ if read_shapes.shape_for(method, url, act) else act


def suggest(records: Iterable[Record]) -> str:
    passed: Counter[_Need] = Counter()
    refused: dict[_Need, None] = {}
    left_out: dict[Host, str] = {}
    for record in records:
        try:
            host = parse_host(record.host or "")
            why = _objection(record, host)
            target, port = parse_authority(record.redirect) if record.redirect else (host, None)
        except ValueError:
            continue
        if why:
            left_out[host] = why
        elif record.port and (need := _need_of(record, host, record.port)):
            went_through = record.verdict == "allow" and record.reason != Reason.DENIED_BY_RULE
            if went_through or record.reason == Reason.REDIRECT_DENIED:
                passed[need] += 1
            elif record.reason in _WANTS_A_RULE and len(refused) < _MOST_NOTES:
                refused[need] = None
        if port in WEB_PORTS and record.act == "read" and _is_only_unlisted(record):
            passed[_Need(target, None, Grant(read=True))] += 1
    rules = [f"  - {need.text}  # {count}x" for need, count in _merged(passed) if need.host not in left_out]
    notes = [f"# Left out: {host.text} ({why})" for host, why in left_out.items()]
    notes += [f"# Refused, so add it only if you meant it: {x.text}" for x in refused if x.host not in left_out]
    return "\n".join(["version: 1", "unlisted: deny", "allow:" if rules else "allow: []", *rules, *notes])


def _is_only_unlisted(redirect: Record) -> bool:
    """As opposed to a redirect to a private address, or to a host that a rule denies."""
    return (redirect.rule or "").startswith("unlisted: ")


def _need_of(record: Record, host: Host, port: int) -> _Need | None:
    if record.method == "CONNECT":
        is_opaque = record.verdict == "allow" or port not in WEB_PORTS or record.reason == Reason.PROTOCOL_NOT_ALLOWED
        return _Need(host, port, Grant(opaque=True)) if is_opaque else _Need(host, None, Grant(read=True))
    act, unusual_port = act_of(record, host), None if port in WEB_PORTS else port
    if (host, port) == (dsh.MODEL_API.host, dsh.MODEL_API.port) and act.deed is not Deed.PROVIDER_FETCH:
        return None
    if record.act == "model":
        return _Need(host, unusual_port, Grant(model=True))
    grant = (
        Grant(read=True)
        if act.is_read
        else acts.grant_for(Request(host, port, record.method, record.path or "/", act=act))
    )
    return _Need(host, unusual_port, grant) if all(map(is_method, grant.methods)) else None


def _merged(needs: Counter[_Need]) -> list[tuple[_Need, int]]:
    """By host. Many paths with one method and parent, as with uploads by name, become one rule."""

    def with_any_name(need: _Need) -> _Need:
        paths = tuple(path.rpartition("/")[0] + "/*" for path in need.grant.paths)
        return need._replace(grant=replace(need.grant, paths=paths)) if need.grant.methods else need

    siblings, merged = Counter(map(with_any_name, needs)), Counter[_Need]()
    for need, count in needs.items():
        merged[with_any_name(need) if siblings[with_any_name(need)] > _MOST_SIBLINGS else need] += count
    return sorted(merged.items(), key=lambda item: (item[0].host.text.split(".")[::-1], item[0].text))


def _objection(record: Record, host: Host) -> str:
    if (
        record.reason == Reason.TELEMETRY
        or host in dsh.COLLECTORS
        or (record.method == "POST" and has_otlp_path(record.path or ""))
    ):
        return "telemetry"
    if record.reason == Reason.REDIRECT_DENIED:
        return ""  # the address on this record is that of the place it pointed to
    addresses = known_addresses(host) or ([ip_address(record.address)] if record.address else [])
    public = {Kind.PUBLIC} if host.address else {Kind.PUBLIC, Kind.FAKE_IP}
    private = any(kind not in public for address in addresses for _, kind in readings(address))
    return "not a public address" if private or record.reason == Reason.NON_PUBLIC_ADDRESS else ""
