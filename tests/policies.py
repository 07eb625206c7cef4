"""Policies and verdicts from text, with no files and no network."""

import asyncio
from ipaddress import ip_address

from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard.explain import Sample, explain_url
from dsh_egress.model.request import Machine
from dsh_egress.net.lookup import Assumed
from dsh_egress.policy.file import parse_policy
from dsh_egress.policy.layers import Layer, Policy, Role


def file_of(text, name="policy.yaml"):
    return parse_policy(f"version: 1\n{text}".encode(), name)


def policy_of(base="", *tightening, role=Role.USER):
    return Policy(
        [Layer(role, file_of(base)), *(Layer(Role.PROJECT, file_of(text, "project.yaml")) for text in tightening)]
    )


def verdict_of(policy, url, method="GET", at=(), headers=None, body=b"", **machine):
    policy = policy_of(policy) if isinstance(policy, str) else policy
    work = explain_url(
        Snapshot(policy, Machine(**machine)),
        url,
        Sample(method, headers or {}, body),
        Assumed(tuple(map(ip_address, at))),
    )
    return asyncio.run(work).verdict
