"""Adds rules to the user's policy, and removes them, as text, so that comments and layout stay as they were."""

import json
import re
import shlex
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError
from dsh_egress.model.grant import Grant
from dsh_egress.policy.file import PolicyError, PolicyFile, parse_policy, read_bytes
from dsh_egress.policy.layers import Policy, Role, is_local_model
from dsh_egress.policy.rule_text import parse_rule, rule_for
from dsh_egress.policy.schema import WEB_PORTS, AllowRule


def allow_rule(policy: Policy, target: str, grant: Grant) -> str:
    """The rule for `dsh-egress allow`. One that could have no effect is an error, and is not written."""
    text = rule_for("allow", target, grant)
    rule = parse_rule("allow", text)
    own = [x for x in policy.layers[1:] if x.role is Role.USER and policy.unlisted_in(x) != "allow"]
    is_for_base = grant.private or grant.opaque or grant.model or grant.any_login or grant.secrets
    is_permitted = (
        policy.is_governed and policy.permits("local_model") and isinstance(rule, AllowRule) and is_local_model(rule)
    )
    if not (policy.base.is_users or is_permitted) and (is_for_base or not own):
        way = f"Give it to one run with: --allow {shlex.quote(text)}" if policy.base.takes_grants else ""
        way = way or f"Its owner can add the rule: {text}"
        raise UserError(f"your policy can only tighten {policy.base.file.name}. {way}")
    ports = rule.ports or WEB_PORTS
    naming = [x for _, x in policy.base.file.allow.find(rule.host.samples()[0]) if ports & x.allowed_ports]
    if grant == Grant(private=True) and naming and all(x.reads_requests for x in naming):
        # Opening an address must not lift the limits that the host already has.
        first = naming[0]
        limits = {
            "access": first.access,
            "methods": sorted(first.methods or ()),
            "paths": first.paths,
            "model": first.model,
        }
        text = text[:-1] + "".join(f", {key}: {json.dumps(value)}" for key, value in limits.items() if value) + "}"
    return text


def remove_rules(path: Path, is_unwanted: Callable[[AllowRule], bool]) -> list[str]:
    """Returns the text of each allow rule that was taken out."""
    real = path.resolve()
    if not real.exists():
        return []
    with locked(real.parent):
        file = parse_policy(read_bytes(real), str(path))
        numbers = [number for number, rule in enumerate(file.document.allow) if is_unwanted(rule)]
        if not numbers:
            return []
        removed: list[str] = []
        try:
            source = file.data.decode()
            for number in reversed(numbers):
                source, text = _without(source, number)
                removed.insert(0, text)
            after = parse_policy(source.encode(), str(path)).document
        except (UnicodeError, PolicyError, yaml.YAMLError, AttributeError):
            after = None
        kept = tuple(rule for rule in file.document.allow if not is_unwanted(rule))
        if not after or dict(after) != dict(file.document) | {"allow": kept}:
            raise UserError(f"{path} is left as it was, since its layout is unusual. Remove the rule by hand.")
        write_atomically(real, source.encode(), stat.S_IMODE(real.stat().st_mode))
    return removed


def _without(source: str, number: int) -> tuple[str, str]:
    document: Any = yaml.compose(source, yaml.SafeLoader)
    rules = next(value for key, value in document.value if key.value == "allow")
    last = node = rules.value[number]
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:  # a block ends only where the next begins
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    before, after = source[: node.start_mark.index], source[last.end_mark.index :]
    text = " ".join(source[len(before) : last.end_mark.index].split())
    if rules.flow_style:
        return before + re.sub(r"\A\s*, ?", "", after), text
    return before[: before.rfind("\n", 0, before.rindex("-")) + 1] + after.partition("\n")[2], text


def add_rule(path: Path, key: str, text: str) -> bool:
    """False if the rule is already there."""
    rule = parse_rule(key, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    real = path.resolve()  # it may be a link into someone's dotfiles
    with locked(real.parent):
        data = read_bytes(real) if real.exists() else b"version: 1\n"
        file = parse_policy(data, str(path))
        before = getattr(file.document, key)
        if rule in before:
            return False
        try:
            edited = _inserted(data.decode(), file, key, text).encode()
            after = getattr(parse_policy(edited, str(path)).document, key)
        except (UnicodeError, PolicyError):
            after = ()
        if after not in ((*before, rule), (rule, *before)):
            raise UserError(f"{path} is left as it was, since its layout is unusual. Add this under `{key}`: {text}")
        write_atomically(real, edited, stat.S_IMODE(real.stat().st_mode) if real.exists() else 0o644)
    return True


def _inserted(source: str, file: PolicyFile, key: str, text: str) -> str:
    newline = "\r\n" if "\r\n" in source else "\n"
    lines = (source if source.endswith("\n") else source + newline).split("\n")[:-1]
    end_of_line = newline.removesuffix("\n")
    start = file.tree.lines.get((key,))
    if start is None:
        lines += [f"{key}:{end_of_line}", f"  - {text}{end_of_line}"]
    elif flow := re.match(r"([^#\[]*\[)(\s*\])?", lines[start - 1]):
        lines[start - 1] = flow[1] + text + ("" if flow[2] else ", ") + lines[start - 1][len(flow[1]) :]
    else:
        later = [line for at, line in file.tree.lines.items() if len(at) == 1 and line > start]
        end = min(later, default=len(lines) + 1) - 1
        while end > start and re.fullmatch(r"\s*(#.*)?", lines[end - 1]):
            end -= 1
        indent = next((match[1] for line in lines[start:end] if (match := re.match(r"( *)-", line))), "  ")
        lines.insert(end, f"{indent}- {text}{end_of_line}")
    return "\n".join(lines) + "\n"
