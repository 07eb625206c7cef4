"""The effective policy: a base, and layers that can only tighten it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from dsh_egress.model.host import Host
from dsh_egress.model.pattern import HostSet
from dsh_egress.model.request import Machine
from dsh_egress.policy.file import PolicyFile, shipped
from dsh_egress.policy.schema import AllowRule, Credential, Document, Launch


class Role(StrEnum):
    ORGANISATION = "organisation"
    COMMAND_LINE = "--policy"
    USER = "user"
    DEFAULT = "default"
    PROJECT = "project"


class Named(NamedTuple):
    rule: AllowRule
    file: PolicyFile
    number: int

    @property
    def citation(self) -> str:
        return self.file.cite(f"allow {self.rule.host}", "allow", self.number)


@dataclass(frozen=True, slots=True)
class Layer:
    role: Role
    file: PolicyFile
    grants: PolicyFile | None = None
    """Allow rules that the user has given beside this file."""

    @property
    def takes_grants(self) -> bool:
        """A project's policy does not. An organisation's or a signed one does only if it says so."""
        if self.role is Role.ORGANISATION or self.file.name.startswith("https://"):
            return "approvals" in self.file.document.permit
        return self.role is not Role.PROJECT

    @property
    def allow_rules(self) -> tuple[AllowRule, ...]:
        return self.file.document.allow + (self.grants.document.allow if self.grants else ())

    def naming(self, host: Host, port: int) -> list[Named]:
        """The allow rules for this host and port."""
        return [
            Named(rule, file, number)
            for file in ((self.file, self.grants) if self.grants else (self.file,))
            if file.document.allow
            for number, rule in file.allow.find(host)
            if port in rule.allowed_ports
        ]

    @property
    def is_users(self) -> bool:
        """Whether `dsh-egress allow` edits it, or would replace it."""
        return self.role in (Role.USER, Role.DEFAULT)


# Each switch, with its tighter value. Any layer can choose that one; only the base can choose the other.
SWITCHES: dict[str, object] = {
    "mode": "enforce",
    "privacy.telemetry": "block",
    "privacy.identity_headers": "strip",
    "privacy.body_extensions": "strip",
    "secrets.tripwire": True,
}


_LOOSEST_FIRST = (None, "allow", "read", "deny")


class Policy:
    def __init__(self, layers: Sequence[Layer], grants: PolicyFile | None = None) -> None:
        if not layers or layers[0].role is Role.PROJECT:
            layers = [Layer(Role.DEFAULT, shipped("default")), *layers]
        self.grants = grants
        self.layers = tuple(replace(layer, grants=grants) if layer.takes_grants else layer for layer in layers)
        self.base = self.layers[0]
        files = [layer.file for layer in self.layers]
        documents = [file.document for file in files]
        self.digest = hashlib.sha256("".join(file.digest for file in (*files, grants) if file).encode()).hexdigest()[
            :12
        ]

        tight = {key: self.switch(key)[0] == value for key, value in SWITCHES.items()}
        self.enforces_base = tight["mode"]
        self.blocks_telemetry = tight["privacy.telemetry"]
        self.strips_headers = tight["privacy.identity_headers"]
        self.strips_body = tight["privacy.body_extensions"]
        self.tripwire = tight["secrets.tripwire"]
        self.base_unlisted = documents[0].unlisted or shipped("default").document.unlisted
        self._has_model_rules = any(rule.model for rule in self.base.allow_rules)
        self.limits_sends = any(self.unlisted_in(layer) != "allow" for layer in self.layers)
        self.budget_file = min(self._files_with("read_budget"), key=lambda file: file.document.read_budget or 0)
        self.read_budget = int(self.budget_file.document.read_budget or 0)
        self.unlisted_file = max(self._files_with("unlisted"), key=lambda file: _strictness(file.document))

        self.collectors = HostSet(documents[0].privacy.collectors)
        # Binding one takes a real value away from the agent, so the user's own layers may do it too.
        self.credentials: list[Credential] = []
        for layer in self.layers:
            bound = {entry.variable for entry in self.credentials}
            if layer.role is not Role.PROJECT:
                self.credentials += [x for x in layer.file.document.credentials if x.variable not in bound]
        self.secret_files = tuple(name for document in documents for name in document.secrets.files)
        self.secret_variables = tuple(name for document in documents for name in document.secrets.variables)
        self.addon_files = [
            Path(layer.file.name).parent / Path(name).expanduser()
            for layer in self.layers
            if layer.role is not Role.PROJECT
            for name in layer.file.document.addons
        ]
        self.shown_stores = documents[0].secrets.show
        self.hidden_paths = tuple(name for document in documents for name in document.secrets.hide)
        dated = [(x.file.document.expires, x) for x in self.layers if x.file.document.expires]
        self.expiry = min(dated, key=lambda pair: pair[0], default=None)

    @property
    def tunnels_beyond_ssh(self) -> list[AllowRule]:
        return [rule for rule in self.base.allow_rules if not rule.inspect and set(rule.allowed_ports) != {22}]

    def enforces(self, layer: Layer) -> bool:
        return self.enforces_base if layer is self.base else layer.file.document.mode != "report"

    def unlisted_in(self, layer: Layer) -> str:
        """In a tightening layer, an omitted key changes nothing."""
        return (self.base_unlisted if layer is self.base else layer.file.document.unlisted) or "allow"

    def has_expired(self, now: float) -> bool:
        return self.expiry is not None and self.expiry[1].file.document.has_expired(now)

    def secrets_bound_to(self, host: Host, port: int) -> frozenset[str]:
        """The names of the secrets that the base says belong to this host."""
        return frozenset(name for named in self.base.naming(host, port) for name in named.rule.secrets)

    def is_model_api(self, host: Host, port: int, machine: Machine) -> bool:
        if (host.key, port) in machine.model_apis:
            return True
        return self._has_model_rules and any(named.rule.model for named in self.base.naming(host, port))

    def _files_with(self, key: str) -> list[PolicyFile]:
        """Those that set this key, with the default in place of a base that does not."""
        base = self.base.file if getattr(self.base.file.document, key) is not None else shipped("default")
        return [base, *(x.file for x in self.layers[1:] if getattr(x.file.document, key) is not None)]

    def switch(self, key: str) -> tuple[object, PolicyFile]:
        """A switch's effective value, and the file that it comes from."""
        read = attrgetter(key)
        base = self.base.file if read(self.base.file.document) is not None else shipped("default")
        files = (base, *(layer.file for layer in self.layers[1:]))
        file = next((file for file in files if read(file.document) == SWITCHES[key]), base)
        return read(file.document), file

    def ignored_grants(self) -> Iterator[str]:
        """One line for each tightening layer that tries to loosen."""
        for layer in self.layers[1:]:
            document = layer.file.document
            tried = {
                "allow": document.allow and document.unlisted not in ("read", "deny"),
                "unlisted": document.unlisted == "allow" and self.base_unlisted != "allow",
                "read_budget": (document.read_budget or 0) > self.read_budget,
                "model": any(rule.model for rule in document.allow),
                "any_login": any(rule.any_login for rule in document.allow),
                "private": any(rule.private for rule in document.allow),
                "inspect: false": any(not rule.inspect for rule in document.allow),
                "privacy.collectors": document.privacy.collectors,
                "credentials": any(entry not in self.credentials for entry in document.credentials),
                "secrets": any(rule.secrets for rule in document.allow),
                "secrets.show": set(document.secrets.show) - set(self.shown_stores),
                "addons": layer.role is Role.PROJECT and document.addons,
                "permit": document.permit,
            }
            for key, tighter in SWITCHES.items():
                tried[key] = attrgetter(key)(document) not in (None, tighter) and self.switch(key)[0] == tighter
            tried["mode"] = False  # it still decides whether the layer's own rules are enforced
            if names := [f"`{name}`" for name, present in tried.items() if present]:
                yield (
                    f"{layer.file.name} can only tighten {self.base.file.name}, "
                    f"so these grant nothing: {', '.join(names)}"
                )


def _strictness(document: Document) -> int:
    return _LOOSEST_FIRST.index(document.unlisted)


def only_tightens(old: Document, new: Document) -> bool:
    """Whether, as a tightening layer, `new` refuses all that `old` does. When in doubt, it does not."""
    for key, tighter in SWITCHES.items():
        if attrgetter(key)(old) == tighter and attrgetter(key)(new) != tighter:
            return False
    if new.mode == "report" and old.mode != "report":
        return False
    if old.unlisted in ("read", "deny") and (_strictness(new) < _strictness(old) or set(new.allow) - set(old.allow)):
        return False
    if new.unlisted == "read" and set(old.allow) - set(new.allow):  # a host that was limited could now be read
        return False
    if old.read_budget is not None and (new.read_budget is None or new.read_budget > old.read_budget):
        return False
    if old.expires and not (new.expires and new.expires <= old.expires):
        return False
    lists = ("deny", "secrets.files", "secrets.variables", "secrets.hide")
    kept = all(set(attrgetter(key)(old)) <= set(attrgetter(key)(new)) for key in lists)
    return kept and old.launch in (new.launch, Launch())
