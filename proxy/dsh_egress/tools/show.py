"""The effective policy as YAML, with the origin of each part."""

import json
from collections.abc import Iterator
from typing import Any

from dsh_egress.policy.layers import SWITCHES, Layer, Policy


def show(policy: Policy) -> Iterator[str]:
    yield f"# Policy {policy.digest}. A request must pass every layer."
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
        yield from (f"  - {_flow(rule)}" for rule in policy.grants.tree.value["allow"])
    yield from (f"# {notice}" for notice in policy.ignored_grants())


def _entry(layer: Layer, key: str, value: Any) -> Iterator[str]:
    if not isinstance(value, list | dict):
        yield f"    {key}: {_flow(value)}  # line {layer.file.tree.line((key,))}"
        return
    yield f"    {key}:"
    for at, item in value.items() if isinstance(value, dict) else enumerate(value):
        lead = f"{at}:" if isinstance(value, dict) else "-"
        yield f"      {lead} {_flow(item)}  # line {layer.file.tree.line((key, at))}"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return value if isinstance(value, str) and value.replace(".", "").isalnum() else json.dumps(value)
