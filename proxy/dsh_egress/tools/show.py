"""The effective policy as YAML, with the origin of each part."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dsh_egress.model.client import NOBODY
from dsh_egress.policy.layers import SWITCHES, Layer, Policy
from dsh_egress.policy.schema import Rule


def show(policy: Policy) -> Iterator[str]:
    yield f"# Policy {policy.digest}. A request must pass every layer."
    if policy.client:
        yield f"# For the client {policy.client.name}. What is only for others is left out."
    yield "effective:"
    yield f"  unlisted: {policy.unlisted_file.document.unlisted}  # {policy.unlisted_file.where('unlisted')}"
    yield f"  read_budget: {policy.read_budget}  # {policy.budget_file.where('read_budget')}"
    for key in SWITCHES:
        value, file = policy.switch(key)
        yield f"  {key}: {str(value).lower()}  # {file.where(*key.split('.'))}"
    yield "layers:"
    for layer in policy.layers:
        part = "the base" if layer is policy.base else "only tightens"
        yield f"  - file: {json.dumps(layer.file.name)}  # {layer.role}: {part}"
        for key, value in layer.file.tree.value.items():
            if key not in ("version", "tests") and value:
                yield from _entry(layer, key, value)
    if policy.grants:
        yield "granted:"
        yield from (f"  - {flow_text(rule)}" for rule in policy.grants.tree.value["allow"])
    yield from (f"# {notice}" for notice in policy.ignored_grants())


def _entry(layer: Layer, key: str, value: Any) -> Iterator[str]:
    if not isinstance(value, list | dict):
        yield f"    {key}: {flow_text(value)}  # line {layer.file.tree.line((key,))}"
        return
    yield f"    {key}:"
    for at, item in value.items() if isinstance(value, dict) else enumerate(value):
        lead, note = f"{at}:" if isinstance(value, dict) else "-", ""
        entry = getattr(layer.file.document, key)[at] if key in ("allow", "deny", "credentials") else None
        if entry and entry.clients and layer.client != NOBODY and layer.client not in entry.clients:
            continue
        if isinstance(entry, Rule):
            note = "; it has ended" if entry.expires and entry.expires.timestamp() <= layer.now else ""
            note += f"; {layer.file.lists[entry.list].size:,} lines" if entry.list else ""
        shown = re.sub(r"(?<=//).*@", "", item) if at == "parent_proxy" else item
        yield f"      {lead} {flow_text(shown)}  # line {layer.file.tree.line((key, at))}{note}"


def flow_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow_text, value)) + "]"
    return value if isinstance(value, str) and value.replace(".", "").isalnum() else json.dumps(value)
