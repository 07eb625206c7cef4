"""From audit logs to the smallest allow list that would have passed the same work.

Reads become rules. So do sends that a rule or the user allowed, under a heading of their own. Whatever would widen the
policy is only proposed, in a comment: other sends, private hosts, and more of a host that a rule limits.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from ipaddress import ip_address
from pathlib import Path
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
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.otlp import has_otlp_path
from dsh_egress.policy.rule_text import rule_text
from dsh_egress.policy.schema import WEB_PORTS, is_method
from dsh_egress.tools.show import flow_text

_WANTS_A_RULE = (Reason.NOT_LISTED, Reason.PORT_NOT_ALLOWED, Reason.PROTOCOL_NOT_ALLOWED, Reason.NEEDS_CONSENT)
_MOST_NOTES = 1000
_MOST_SIBLINGS = 5
_MOST_KINDS = 50_000
_READS_ONLY = Grant(read=True)


class _Part(Enum):
    READS = "Reads"
    KEPT = "Rules in force that were used, with their limits"
    SENDS = "Sends and tunnels that were allowed. Review each."
    REFUSED = "Refused, or passed only by `mode: report`. Add one only if you meant it."
    PRIVATE = "Not public addresses. Add one only if you meant it."


class _Need(NamedTuple):
    part: _Part
    host: Host
    port: int | None = None
    grant: Grant = _READS_ONLY
    kept: str = ""

    @property
    def text(self) -> str:
        return self.kept or rule_text(self.host.text, [self.port] if self.port else [], self.grant)


@dataclass
class _Use:
    requests: int = 0
    users: set[str] = field(default_factory=set)
    machines: set[str] = field(default_factory=set)
    hosts: set[Host] = field(default_factory=set)

    def take_in(self, other: "_Use") -> None:
        self.requests += other.requests
        self.users |= other.users
        self.machines |= other.machines
        self.hosts |= other.hosts

    def __str__(self) -> str:
        counts = [(len(self.users), "user"), (len(self.machines), "machine")]
        counts += [(len(self.hosts), "host")] if len(self.hosts) > 1 else []
        return ", ".join([f"{self.requests}x", *(f"{n} {noun}{'s' * (n != 1)}" for n, noun in counts)])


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


def suggest(records: Iterable[Record], in_force: Policy, min_users: int = 1, fold: int = 0) -> str:
    uses: dict[_Need, _Use] = {}
    collectors: set[Host] = set()

    def uses_for(record: Record) -> list[_Use]:
        try:
            host = parse_host(record.host or "")
            needs = list(_needs_of(record, host, in_force))
        except ValueError:
            return []
        if _is_telemetry(record, host):
            collectors.add(host)
        return [uses.get(need) or uses.setdefault(need, _Use(hosts={need.host})) for need in needs]

    alike: dict[object, list[_Use]] = {}
    for record in records:
        if (found := alike.get(kind := _kind_of(record))) is None:
            if len(alike) >= _MOST_KINDS:
                alike.clear()
            found = alike[kind] = uses_for(record)
        for use in found:
            use.requests += 1
            use.users.add(sys.intern(record.user or record.client or ""))
            use.machines.add(sys.intern(record.machine or ""))
    private = {need.host for need in uses if need.part is _Part.PRIVATE}
    left_out = collectors | private
    uses = {x: use for x, use in uses.items() if x.host not in (collectors if x.part is _Part.PRIVATE else left_out)}
    uses = _folded(_with_merged_paths(uses), fold, min_users)
    common = {need: use for need, use in uses.items() if len(use.users) >= min_users}
    notes = [f"# Left out: {host.text} (telemetry)" for host in sorted(collectors, key=lambda host: host.text)]
    if rare := len(uses) - len(common):
        notes.append(f"# Left out: {rare} rule(s) that fewer than {min_users} users needed")
    return "\n".join(["version: 1", "unlisted: deny", "allow:", *_lines(common), *notes])


def _kind_of(x: Record) -> object:
    """All that the rules which it needs depend on. Most records are reads that differ only in their path."""
    detail = None if x.act == "read" and x.method == "GET" else (x.path, x.bytes_out)
    return x.host, x.port, x.method, x.act, x.verdict, x.reason, x.rule, x.address, x.redirect, detail


def _lines(uses: dict[_Need, _Use]) -> Iterator[str]:
    for part in _Part:
        is_proposal = part in (_Part.REFUSED, _Part.PRIVATE)
        needs = sorted((need for need in uses if need.part is part), key=lambda need: -len(uses[need].users))
        shown = needs[:_MOST_NOTES] if is_proposal else needs
        if needs:
            yield f"  # {part.value}"
        for need in sorted(shown, key=lambda need: (need.host.text.split(".")[::-1], need.text)):
            yield f"  {'# ' * is_proposal}- {need.text}  # {uses[need]}"
        if len(shown) < len(needs):
            yield f"  # And {len(needs) - len(shown):,} more, which fewer users needed."


def _needs_of(record: Record, host: Host, in_force: Policy) -> Iterator[_Need]:
    if not (record.is_request and record.port):
        return
    if record.redirect and record.act == "read" and _is_only_unlisted(record):
        target, port = parse_authority(record.redirect)
        yield from [_Need(_Part.READS, target)] if port in WEB_PORTS else []
    if not (need := _need_of(record, host, record.port)):
        return
    was_let = record.reason == Reason.REDIRECT_DENIED or (record.verdict == "allow" and not record.reason)
    if _is_private(record, host):
        if not any(kind is Kind.METADATA for _, kind in readings(host.address or ip_address(record.address or "::"))):
            yield need._replace(part=_Part.PRIVATE, grant=replace(need.grant, private=True))
    elif was_let and (kept := _limited_rules(in_force, record, host)):
        yield from (_Need(_Part.KEPT, Host(""), kept=text) for text in kept)
    elif was_let:
        yield need
    elif record.reason in _WANTS_A_RULE:
        is_plain_read = need.part is _Part.READS and record.verdict == "allow"
        was_limited = (record.rule or "").startswith("allow ")
        yield need if is_plain_read and not was_limited else need._replace(part=_Part.REFUSED)


def _limited_rules(in_force: Policy, record: Record, host: Host) -> list[str]:
    """If the base names this host only in rules with limits, a rule made from the traffic could be wider."""
    file = in_force.base.file
    if not (record.rule or "").startswith("allow "):
        return []
    rules = [(number, rule) for number, rule in file.allow.find(host) if record.port in rule.allowed_ports]
    if not all(rule.methods or rule.paths or rule.clients or rule.expires for _, rule in rules):
        return []
    return [flow_text(file.tree.value["allow"][number]) for number, _ in rules]


def _is_only_unlisted(redirect: Record) -> bool:
    """As opposed to a redirect to a private address, or to a host that a rule denies."""
    return (redirect.rule or "").startswith("unlisted: ")


def _need_of(record: Record, host: Host, port: int) -> _Need | None:
    if record.method == "CONNECT":
        is_opaque = record.verdict == "allow" or port not in WEB_PORTS or record.reason == Reason.PROTOCOL_NOT_ALLOWED
        return _Need(_Part.SENDS, host, port, Grant(opaque=True)) if is_opaque else _Need(_Part.READS, host)
    act, unusual_port = act_of(record, host), None if port in WEB_PORTS else port
    if (host, port) == (dsh.MODEL_API.host, dsh.MODEL_API.port) and act.deed is not Deed.PROVIDER_FETCH:
        return None
    if record.act == "model":
        return _Need(_Part.SENDS, host, unusual_port, Grant(model=True))
    if act.is_read:
        return _Need(_Part.READS, host, unusual_port)
    grant = acts.grant_for(Request(host, port, record.method, record.path or "/", act=act))
    is_narrow = grant.paths and all(map(is_method, grant.methods))
    return _Need(_Part.SENDS, host, unusual_port, grant) if is_narrow else None


def _with_merged_paths(uses: dict[_Need, _Use]) -> dict[_Need, _Use]:
    """Many paths with one method and parent, as with uploads by name, become one rule."""

    def with_any_name(need: _Need) -> _Need:
        paths = tuple(path.rpartition("/")[0] + "/*" for path in need.grant.paths)
        return need._replace(grant=replace(need.grant, paths=paths)) if need.grant.methods else need

    siblings = Counter(map(with_any_name, uses))
    return _merged(uses, {need: wide for need in uses if siblings[wide := with_any_name(need)] > _MOST_SIBLINGS})


def _folded(uses: dict[_Need, _Use], fold: int, min_users: int) -> dict[_Need, _Use]:
    """Reads of several subdomains become one rule. Never across a public suffix, under which anyone can have a name."""
    reads = [need for need in uses if need.part is _Part.READS and not need.host.address]
    if not fold or len(reads) < fold:
        return uses
    from publicsuffixlist import PSLFILE, PublicSuffixList

    suffixes, wide = PublicSuffixList(), {}
    shared = [line for line in Path(PSLFILE).read_text("utf-8").splitlines() if not line.startswith("//")]
    above_a_suffix = {
        ".".join(labels[at:]) for line in shared for labels in [line.split(".")] for at in range(len(labels))
    }
    for need in reads:
        domain = suffixes.privatesuffix(need.host.text)
        if domain and domain != need.host.text and domain not in above_a_suffix:  # as amazonaws.com is
            wide[need] = need._replace(host=Host(f"*.{domain}"))
    siblings = Counter(wide[need] for need in wide if len(uses[need].users) >= min_users)
    return _merged(uses, {need: rule for need, rule in wide.items() if siblings[rule] >= fold})


def _merged(uses: dict[_Need, _Use], into: dict[_Need, _Need]) -> dict[_Need, _Use]:
    merged: dict[_Need, _Use] = {}
    for need, use in uses.items():
        merged.setdefault(into.get(need, need), _Use()).take_in(use)
    return merged


def _is_telemetry(record: Record, host: Host) -> bool:
    is_export = record.method == "POST" and has_otlp_path(record.path or "")
    return record.reason == Reason.TELEMETRY or host in dsh.COLLECTORS or is_export


def _is_private(record: Record, host: Host) -> bool:
    if record.reason == Reason.REDIRECT_DENIED:
        return False  # the address on this record is that of the place it pointed to
    addresses = known_addresses(host) or ([ip_address(record.address)] if record.address else [])
    public = {Kind.PUBLIC} if host.address else {Kind.PUBLIC, Kind.FAKE_IP}
    is_private = any(kind not in public for address in addresses for _, kind in readings(address))
    return is_private or record.reason == Reason.NON_PUBLIC_ADDRESS
