"""The parent proxy, name servers, roots and poll interval: from the base policy, and from the settings it permits."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dsh_egress.config.settings import OUR_PROXY_VARIABLE, Settings
from dsh_egress.messages import UserError
from dsh_egress.net.parent import Parent, parse_parent
from dsh_egress.net.roots import read_roots
from dsh_egress.policy.file import PolicyFile
from dsh_egress.policy.layers import Layer, Role
from dsh_egress.policy.schema import Permit

USUAL_POLL_SECONDS = 60


@dataclass(frozen=True)
class Network:
    parent: Parent | None
    dns: tuple[str, ...]
    policy_poll: float
    more_roots: tuple[Path | bytes, ...]
    reads_cert_file: bool
    """Whether SSL_CERT_FILE may stand in for the system's roots."""
    is_parent_required: bool = False
    """A policy names it."""

    @cached_property
    def roots(self) -> bytes:
        return read_roots(self.more_roots, self.reads_cert_file)

    def require_roots(self) -> bytes:
        """Read them now, so that a fault in them shows at once."""
        return self.roots


def naming(base: Layer | None, key: str) -> PolicyFile | None:
    """The file that sets this key of `network`. A signed policy comes before the file that points to it."""
    files = filter(None, (base.file, base.pointer) if base else ())
    return next((file for file in files if key in file.document.network.model_fields_set), None)


def network_for(settings: Settings, base: Layer | None) -> Network:
    def permits(what: Permit) -> bool:
        return base is None or base.role is not Role.ORGANISATION or what in base.permitted

    parent, is_required = None, False
    if (file := naming(base, "parent_proxy")) and not (settings.parent_proxy and permits("parent_proxy")):
        named, is_required = file.document.network, True
        parent = parse_parent(named.parent_proxy or "", ",".join(named.no_proxy), settings.parent_resolves)
    elif permits("parent_proxy"):
        no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        parent = parse_parent(settings.parent_proxy or inherited_proxy(), no_proxy, settings.parent_resolves)

    dns = tuple(settings.dns) if permits("dns") else ()
    if not dns and (file := naming(base, "dns")):
        dns = file.document.network.dns
    if dns:
        from dsh_egress.net.nameservers import parse_servers

        parse_servers(dns)

    poll = longest_poll(base)
    if settings.policy_poll is not None:
        poll = settings.policy_poll if permits("policy_poll") else min(poll, settings.policy_poll)

    roots: list[Path | bytes] = list(settings.trust) if permits("trust") else []
    if file := naming(base, "roots"):
        roots += [x.encode() if "-----BEGIN" in x else file.beside(x) for x in file.document.network.roots]
    return Network(parent, dns, poll, tuple(roots), not file or permits("trust"), is_required)


def longest_poll(base: Layer | None) -> float:
    file = naming(base, "policy_poll")
    return (file and file.document.network.policy_poll) or USUAL_POLL_SECONDS


def inherited_proxy() -> str:
    inherited = os.environ.get("https_proxy") or os.environ.get("HTTPS_PROXY") or ""
    return "" if inherited == os.environ.get(OUR_PROXY_VARIABLE) else inherited  # a shell that `env` points at us


def require_parent_to_resolve(settings: Settings, network: Network) -> None:
    if settings.parent_resolves and not network.parent:
        raise UserError("--parent-resolves needs a parent proxy: give --parent-proxy or set HTTPS_PROXY")
