"""From an audit log to the smallest allow list that would have passed the same work."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from ipaddress import ip_address

from dsh_egress.config.edit import rule_text
from dsh_egress.model import dsh
from dsh_egress.model.addresses import Kind, known_addresses, readings
from dsh_egress.model.host import Host, parse_host
from dsh_egress.model.record import Record
from dsh_egress.model.verdict import Reason
from dsh_egress.policy.otlp import has_otlp_path
from dsh_egress.policy.schema import WEB_PORTS

_WANTS_A_RULE = (Reason.NOT_LISTED, Reason.PORT_NOT_ALLOWED, Reason.PROTOCOL_NOT_ALLOWED)
_MOST_NOTES = 1000


def suggest(records: Iterable[Record]) -> str:
    ports: defaultdict[tuple[Host, bool], set[int]] = defaultdict(set)  # by host, and whether it was a tunnel
    counts: Counter[tuple[Host, bool]] = Counter()
    left_out: dict[Host, str] = {}
    refused: dict[str, Host] = {}
    for record in records:
        try:
            host = parse_host(record.host or "")
            why = _objection(record, host)
        except ValueError:
            continue
        if (host, record.port) == (dsh.MODEL_API.host, dsh.MODEL_API.port):
            continue
        if why:
            left_out[host] = why
        elif record.verdict == "deny" and record.reason in _WANTS_A_RULE and len(refused) < _MOST_NOTES:
            opaque = (
                record.method == "CONNECT" and record.port not in WEB_PORTS
            ) or record.reason == Reason.PROTOCOL_NOT_ALLOWED
            refused[rule_text(host.text, [record.port or 443], opaque=opaque)] = host
        elif record.verdict == "allow" and record.reason != Reason.DENIED_BY_RULE and record.port:
            ports[host, record.method == "CONNECT"].add(record.port)
            counts[host, record.method == "CONNECT"] += 1
    rules = [
        f"  - {rule_text(host.text, [] if used <= WEB_PORTS and not opaque else list(used), opaque=opaque)}"
        f"  # {counts[host, opaque]}x"
        for (host, opaque), used in sorted(ports.items(), key=lambda item: item[0][0].text.split(".")[::-1])
        if host not in left_out
    ]
    notes = [f"# Left out: {host.text} ({why})" for host, why in left_out.items()]
    notes += [f"# Refused, so its address is unknown: {text}" for text, host in refused.items() if host not in left_out]
    if rules:
        notes.append("# These rules have no `methods` or `paths`. Keep any that you have for the same hosts.")
    return "\n".join(["version: 1", "unlisted: deny", "allow:" if rules else "allow: []", *rules, *notes])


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
