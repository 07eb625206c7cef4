"""An allow rule as YAML, and as the words of `dsh-egress allow`. Whatever it holds stays text in both."""

import json
import shlex
from collections.abc import Collection

from dsh_egress.messages import UserError
from dsh_egress.model.grant import EVERYTHING, Grant
from dsh_egress.model.ports import ports_text
from dsh_egress.policy.file import PolicyError, PolicyFile, parse_policy
from dsh_egress.policy.schema import AllowRule, Rule

GRANTED = "your grants"


def rule_text(host: str, ports: Collection[int], grant: Grant = EVERYTHING) -> str:
    """One line."""
    access = "read" if grant.read else "send" if grant.methods or grant.paths else None
    members = {
        "ports": ports and ports_text(ports),
        "private": grant.private and "true",
        "inspect": grant.opaque and "false",
        "access": access,
        "methods": grant.methods and _quoted(grant.methods),
        "paths": grant.paths and _quoted(grant.paths),
        "model": grant.model and "true",
        "any_login": grant.any_login and "true",
        "secrets": grant.secrets and _quoted(grant.secrets),
    }
    given = [f"{key}: {value}" for key, value in members.items() if value]
    return f"{{host: {_quoted(host)}, {', '.join(given)}}}" if given else _quoted(host)


def allow_command(target: str, grant: Grant) -> str:
    """`target` is HOST[:PORT]."""
    switches = {
        "--private": grant.private,
        "--no-inspect": grant.opaque,
        "--read": grant.read,
        "--model": grant.model,
        "--any-login": grant.any_login,
    }
    flags = [flag for flag, is_wanted in switches.items() if is_wanted]
    for flag, values in (("--method", grant.methods), ("--path", grant.paths), ("--secret", grant.secrets)):
        for value in values:
            flags += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    return shlex.join(
        ["dsh-egress", "allow", *([*flags, "--", target] if target.startswith("-") else [target, *flags])]
    )


def parse_rule(key: str, text: str) -> Rule | AllowRule:
    try:
        document = parse_policy(f"version: 1\n{key}: [{text}]".encode(), "").document
    except PolicyError as error:
        raise UserError(str(error).partition(": ")[2]) from None
    rules = (*document.allow, *document.deny)
    if len(rules) != 1:
        raise UserError("give one rule at a time")
    if rules[0].list:
        raise UserError("a rule with a `list` belongs in a policy file")
    return rules[0]


def rule_for(key: str, target: str, grant: Grant = EVERYTHING) -> str:
    """From HOST[:PORT] as it was typed."""
    rule = parse_rule(key, _quoted(target))
    return rule_text(str(rule.host), rule.ports or (), grant)


def file_of_rules(name: str, texts: Collection[str]) -> PolicyFile | None:
    lines = "".join(f"\n- {text}" for text in texts)
    return parse_policy(f"version: 1\nallow:{lines}".encode(), name) if texts else None


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
