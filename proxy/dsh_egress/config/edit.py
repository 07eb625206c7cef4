"""Adds a rule to the user's policy as text, so that comments and layout stay as they were."""

import json
import re
import stat
from pathlib import Path

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError
from dsh_egress.policy.file import PolicyError, PolicyFile, parse_policy, read_bytes
from dsh_egress.policy.layers import Policy, Role
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, Rule


def rule_text(host: str, ports: list[int], private: bool = False, opaque: bool = False) -> str:
    """One line of YAML. The host is quoted, so it stays text whatever it holds."""
    wanted = {f"ports: {sorted(ports)}": bool(ports), "private: true": private, "inspect: false": opaque}
    keys = [key for key, is_wanted in wanted.items() if is_wanted]
    return f"{{host: {json.dumps(host)}, {', '.join(keys)}}}" if keys else json.dumps(host)


def parse_rule(key: str, text: str) -> Rule | AllowRule:
    try:
        document = parse_policy(f"version: 1\n{key}: [{text}]".encode(), "").document
    except PolicyError as error:
        raise UserError(str(error).partition(": ")[2]) from None
    return (*document.allow, *document.deny)[0]


def rule_for(key: str, target: str, private: bool = False, opaque: bool = False) -> str:
    """From HOST[:PORT] as it was typed."""
    rule = parse_rule(key, json.dumps(target, ensure_ascii=False))
    return rule_text(str(rule.host), list(rule.ports or ()), private, opaque)


def allow_rule(policy: Policy, target: str, private: bool, opaque: bool, secrets: list[str]) -> str:
    """The rule for `dsh-egress allow`. One that could have no effect is an error, and is not written."""
    text = rule_for("allow", target, private, opaque)
    if secrets:
        text = (text[:-1] if text.startswith("{") else f"{{host: {text}") + f", secrets: {json.dumps(secrets)}}}"
    rule = parse_rule("allow", text)
    own = [layer for layer in policy.layers[1:] if layer.role is Role.USER and layer.file.document.unlisted == "deny"]
    if policy.base.role not in (Role.USER, Role.DEFAULT) and (private or opaque or not own):
        raise UserError(f"your policy can only tighten {policy.base.file.name}. Its owner can add the rule: {text}")
    ports = rule.ports or WEB_PORTS
    naming = [x for _, x in policy.base.file.allow.find(rule.host.samples()[0]) if ports & x.allowed_ports]
    if private and not opaque and naming and all(x.reads_requests for x in naming):
        # Opening an address must not lift the limits that the host already has.
        limits = {"methods": sorted(naming[0].methods or ()), "paths": list(naming[0].paths or ())}
        text = text[:-1] + "".join(f", {key}: {json.dumps(value)}" for key, value in limits.items() if value) + "}"
    return text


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
