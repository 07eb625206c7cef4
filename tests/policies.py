"""Policies and verdicts from text, with no files and no network."""

from ipaddress import ip_address

from dsh_egress.policy.decide import Machine
from dsh_egress.policy.file import parse_policy
from dsh_egress.policy.layers import Layer, Policy, Role
from dsh_egress.tools.explain import assuming, explain_url


def file_of(text, name="policy.yaml"):
    return parse_policy(f"version: 1\n{text}".encode(), name)


def policy_of(base="", *tightening, role=Role.USER):
    return Policy(
        [Layer(role, file_of(base)), *(Layer(Role.PROJECT, file_of(text, "project.yaml")) for text in tightening)]
    )


def verdict_of(policy, url, method="GET", at=(), **machine):
    policy = policy_of(policy) if isinstance(policy, str) else policy
    return explain_url(policy, url, method, Machine(**machine), assuming(tuple(map(ip_address, at)))).verdict
