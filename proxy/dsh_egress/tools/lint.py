"""Warnings about a valid policy: chiefly, rules that can never apply."""

import time
from collections.abc import Iterator
from http import HTTPMethod
from pathlib import Path

from dsh_egress.model import dsh
from dsh_egress.model.addresses import Kind, readings
from dsh_egress.model.host import Host
from dsh_egress.model.pattern import HostSet, Pattern
from dsh_egress.policy.file import PolicyFile
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, Rule

_WEBDAV = {"PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"}
_METHODS = {*HTTPMethod, *_WEBDAV, "QUERY", "PURGE"} - {"CONNECT"}


def warnings(file: PolicyFile) -> Iterator[str]:
    document = file.document
    for key, rules in (("allow", document.allow), ("deny", document.deny)):
        first: dict[Rule, int] = {}
        for number, rule in enumerate(rules):
            if first.setdefault(rule, number) != number:
                yield f"{file.where(key, number)}: this repeats line {file.tree.line((key, first[rule]))}"
            elif why := _why_unmatched(rule) or (isinstance(rule, AllowRule) and _why_idle(file, rule)):
                yield f"{file.where(key, number)}: this rule can never apply: {why}"
    yield from (problem for one in file.lists.values() for problem in one.problems)
    for key in document.source.keys if document.source else ():
        if "-----BEGIN" not in key and not (Path(file.name).parent / key).exists():
            yield f"{file.where('source', 'keys')}: {key} is not there, and without it nothing starts"
    if document.privacy.collectors and document.privacy.telemetry == "allow":
        yield f"{file.where('privacy', 'collectors')}: this can never apply, since all telemetry is allowed"
    if document.has_expired(time.time()):
        yield f"{file.where('expires')}: this date has passed, so all traffic is refused"


def _why_unmatched(rule: Rule) -> str:
    if rule.expires and rule.expires.timestamp() <= time.time():
        return f"it ended on {rule.expires:%Y-%m-%d %H:%M %Z}"
    if unknown := sorted((rule.methods or set()) - _METHODS):
        return f"no ordinary request has the method {unknown[0]}"
    if any({".", "..", ""} & set(path.split("/")[1:-1]) for path in rule.paths or ()):
        return "paths are matched without `.`, `..` or `//`"
    return ""


def _why_idle(file: PolicyFile, rule: AllowRule) -> str:
    if rule.list:
        return ""
    pattern = rule.host
    for number, wider in file.allow.find(pattern.samples()[0]) if rule.reads_requests and not rule.private else ():
        if (
            not (wider.reads_requests or wider.clients or wider.expires)
            and _covers(wider.host, pattern)
            and (rule.ports or WEB_PORTS) <= (wider.ports or WEB_PORTS)
        ):
            return f"the rule on line {file.tree.line(('allow', number))} allows every method and path"
    for number, deny in file.deny.find(pattern.samples()[0]):
        if deny.clients or deny.expires:
            continue
        if deny.reads_requests and not rule.inspect and (deny.ports is None or deny.ports & (rule.ports or WEB_PORTS)):
            return f"the deny rule on line {file.tree.line(('deny', number))} needs this host to be inspected"
        covers = (
            _covers(deny.host, pattern)
            and (deny.ports is None or (rule.ports or WEB_PORTS) <= deny.ports)
            and (deny.methods is None or (rule.methods is not None and rule.methods <= deny.methods))
            and (deny.paths is None or (rule.paths is not None and set(rule.paths) <= set(deny.paths)))
        )
        if covers:
            return f"the deny rule on line {file.tree.line(('deny', number))} covers it, and deny wins"
    privacy, host = file.document.privacy, Host(pattern.name)
    if (
        not pattern.stars
        and host in dsh.COLLECTORS
        and privacy.telemetry != "allow"
        and host not in HostSet(privacy.collectors)
    ):
        return "this is a telemetry collector, which only `privacy.collectors` exempts"
    ends = [pattern.network[0], pattern.network[-1]] if pattern.network else []
    kinds = {kind for address in ends for _, kind in readings(address)}
    if kinds == {Kind.METADATA}:
        return "nothing opens a cloud metadata address"
    if not rule.private and (pattern.name == "localhost" or (len(kinds) == 1 and Kind.PUBLIC not in kinds)):
        return "its address is not public, so it needs `private: true` as well"
    return ""


def _covers(wider: Pattern, pattern: Pattern) -> bool:
    return all(map(wider.matches, pattern.samples()))
