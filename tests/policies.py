"""Policies and verdicts from text, with no files and no network."""

from ipaddress import ip_address

from dsh_egress.policy.decide import Situation
from dsh_egress.policy.explain import assuming, explain_url
from dsh_egress.policy.file import parse_policy
from dsh_egress.policy.layers import Layer, Policy, Role


def file_of(text, name="policy.yaml"):
    return parse_policy(f"version: 1\n{text}".encode(), name)


def policy_of(base="", *tightening, role=Role.USER):
    return Policy(
        [Layer(role, file_of(base)), *(Layer(Role.PROJECT, file_of(text, "project.yaml")) for text in tightening)]
    )


def verdict_of(policy, url, method="GET", at=(), **situation):
    policy = policy_of(policy) if isinstance(policy, str) else policy
    return explain_url(policy, url, method, Situation(**situation), assuming(tuple(map(ip_address, at)))).verdict
