"""One policy file, read and checked. Every error names the file, the line and the fix."""

import difflib
import hashlib
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dsh_egress.messages import UserError, explain
from dsh_egress.model import dsh, limits
from dsh_egress.policy import schema
from dsh_egress.policy.host_list import HostList
from dsh_egress.policy.rule_index import RuleIndex
from dsh_egress.policy.schema import AllowRule, DenyRule, Document, Rule
from dsh_egress.policy.syntax import Location, Problem, Tree, Unreadable, read_tree

SHIPPED = Path(__file__).parent.parent / "policies"
SHIPPED_NAMES = ("default", "open", "strict")

_SECTIONS: dict[str, type[schema.Section]] = {
    "allow": AllowRule,
    "deny": DenyRule,
    "network": schema.NetworkSettings,
    "audit": schema.Audit,
    "sinks": schema.Sink,
    "privacy": schema.Privacy,
    "credentials": schema.Credential,
    "secrets": schema.Secrets,
    "launch": schema.Launch,
    "source": schema.Source,
    "tests": schema.Test,
}
_MAY_BE_BLANK = {*_SECTIONS, "collectors", "files", "variables", "show", "hide", "permit", "addons"} - {"source"}


class PolicyError(UserError):
    def __init__(self, name: str, problems: list[Problem]) -> None:
        super().__init__("\n".join(f"{name}:{line}: {text}" for line, text in sorted(problems)))


@dataclass(frozen=True, eq=False)
class PolicyFile:
    name: str
    document: Document
    tree: Tree
    digest: str
    data: bytes
    lists: Mapping[str, HostList] = field(default_factory=dict)
    """By what its rules call them. config/lists.py reads them."""

    @cached_property
    def allow(self) -> RuleIndex[AllowRule]:
        return RuleIndex(self.document.allow, self.lists)

    @cached_property
    def deny(self) -> RuleIndex[DenyRule]:
        return RuleIndex(self.document.deny, self.lists)

    @cached_property
    def unusual_rules(self) -> list[Rule]:
        """Those with a list, clients or an end."""
        return [x for x in (*self.document.allow, *self.document.deny) if x.list or x.clients or x.expires]

    @property
    def version(self) -> str:
        """It changes with the file, and with its lists."""
        return self.digest + "".join(one.digest for one in self.lists.values())

    @property
    def is_signed(self) -> bool:
        return self.name.startswith("https://")

    def beside(self, name: str) -> Path:
        """A file that this one names."""
        return Path("/" if self.is_signed else self.name).parent / Path(name).expanduser()

    def cite(self, text: str, *location: str | int) -> str:
        return f"{text} ({self.where(*location)})"

    def where(self, *location: str | int) -> str:
        return f"{self.name}:{self.tree.line(location)}" if location in self.tree.lines else self.name


def parse_policy(data: bytes, name: str) -> PolicyFile:
    try:
        tree = read_tree(data)
    except Unreadable as error:
        raise PolicyError(name, list(error.problems)) from None
    if not isinstance(tree.value, dict):
        raise PolicyError(name, [(1, "a policy starts with `version: 1`, and this file has no keys")])
    blanks: list[Location] = []
    value = _without_blanks(tree.value, (), blanks)
    problems = tree.problems + [(tree.line(at), f"`{at[-1]}` is empty: fill it, or remove the key") for at in blanks]
    try:
        document = Document.model_validate(value)
    except ValidationError as error:
        details = [d for d in error.errors() if d["type"] != "too_short" or not d["input"]]
        problems += [(tree.line(detail["loc"]), _describe(detail)) for detail in details]
        raise PolicyError(name, problems) from None
    file = PolicyFile(name, document, tree, hashlib.sha256(data).hexdigest(), data)
    problems += [(tree.line(at), text) for at, text in _contradictions(file)]
    if problems:
        raise PolicyError(name, problems)
    return file


def read_bytes(path: Path) -> bytes:
    try:
        if stat.S_ISCHR(path.stat().st_mode):  # a cloned repository can link to a terminal
            raise UserError(f"cannot read the policy {path}: it is a device")
        with path.open("rb") as file:
            return file.read(limits.POLICY_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the policy {explain(error)}") from None


def read_policy(name: str) -> PolicyFile:
    """A shipped name or a path."""
    return shipped(name) if name in SHIPPED_NAMES else parse_policy(read_bytes(Path(name)), name)


@cache
def shipped(name: str) -> PolicyFile:
    return parse_policy(read_bytes(SHIPPED / f"{name}.yaml"), name)


def _without_blanks(value: Any, at: Location, blanks: list[Location]) -> Any:
    """`allow:` with every entry commented out is an empty list. A blank `unlisted:` or `paths:` is noted in
    `blanks`, since reading it as omitted would widen the policy."""
    if isinstance(value, list):
        return [_without_blanks(item, (*at, number), blanks) for number, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    blanks += [(*at, key) for key, item in value.items() if item is None and key not in _MAY_BE_BLANK]
    return {key: _without_blanks(item, (*at, key), blanks) for key, item in value.items() if item is not None}


def _describe(detail: ErrorDetails) -> str:
    keys = [part for part in detail["loc"] if isinstance(part, str)]
    key, value = keys[-1] if keys else "", detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            known = list((_SECTIONS.get(keys[-2], Document) if len(keys) > 1 else Document).model_fields)
            nearest = difflib.get_close_matches(key, known, 1, 0.5)
            fix = f"did you mean `{nearest[0]}`?" if nearest else f"the keys here are {', '.join(known)}"
            return f"unknown key `{key}`: {fix}"
        case "missing":
            return "add `version: 1` at the top" if key == "version" else f"`{key}` is missing: add it"
        case "tuple_type" | "frozen_set_type":
            return f"`{key}` takes a list: write [{value if isinstance(value, str) else '...'}]"
        case "too_short":
            return f"`{key}` is empty: list something, or remove the key"
        case "model_type":
            return f"`{key}` takes keys and values here" + (", and this is empty" if value is None else "")
    shown = f" {value[:80]!r}" if isinstance(value, str) else ""
    return f"`{key}`{shown}: {detail['msg'].removeprefix('Value error, ').replace('Input should', 'it should')}"


def _contradictions(file: PolicyFile) -> list[tuple[Location, str]]:
    document = file.document
    found: list[tuple[Location, str]] = []
    if not document.privacy.identity_headers == document.privacy.body_extensions == "keep":
        found += [
            (("allow", number), "`inspect: false` on the model API would let DSH's identity through: remove it")
            for number, rule in enumerate(document.allow)
            if not rule.inspect and dsh.MODEL_API.port in rule.allowed_ports and rule.host.matches(dsh.MODEL_API.host)
        ]
    if document.source:
        others = document.model_fields_set - {"version", "source", "network", "permit"}
        found += [((key,), f"`{key}` cannot stand beside `source`: move it to the signed policy") for key in others]
    return found
