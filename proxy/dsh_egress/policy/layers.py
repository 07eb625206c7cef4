"""The effective policy: a base, and layers that can only tighten it."""

import copy
import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from operator import attrgetter
from typing import NamedTuple

from dsh_egress.model.client import NOBODY, Client
from dsh_egress.model.host import Host
from dsh_egress.model.pattern import HostSet, Pattern
from dsh_egress.model.request import Machine
from dsh_egress.policy.file import PolicyFile, shipped
from dsh_egress.policy.schema import AllowRule, Credential, Document, Launch, Permit, Sink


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
        return self.file.cite(f"allow {self.rule.list or self.rule.host}", "allow", self.number)


@dataclass(frozen=True, slots=True)
class Layer:
    role: Role
    file: PolicyFile
    grants: PolicyFile | None = None
    """Allow rules that the user has given beside this file."""
    pointer: PolicyFile | None = None
    """The file whose `source` led to this one."""
    local_models: tuple[Named, ...] = ()
    """Rules of the user's that the organisation lets count as its own."""
    client: Client = NOBODY
    now: float = 0
    """These two say which rules apply."""

    @property
    def permitted(self) -> frozenset[Permit]:
        return self.file.document.permit | (self.pointer.document.permit if self.pointer else frozenset())

    @property
    def takes_grants(self) -> bool:
        """A project's policy does not. An organisation's or a signed one does only if it says so."""
        if self.role is Role.ORGANISATION or self.file.is_signed:
            return "approvals" in self.permitted
        return self.role is not Role.PROJECT

    @property
    def allow_rules(self) -> tuple[AllowRule, ...]:
        granted = self.grants.document.allow if self.grants else ()
        return self.file.document.allow + granted + tuple(named.rule for named in self.local_models)

    def naming(self, host: Host, port: int) -> list[Named]:
        """The allow rules for this host and port."""
        found = [
            Named(rule, file, number)
            for file in ((self.file, self.grants) if self.grants else (self.file,))
            if file.document.allow
            for number, rule in file.allow.find(host)
        ]
        found += self.local_models if host.is_localhost else ()
        return [x for x in found if port in x.rule.allowed_ports and x.rule.applies(self.client, self.now)]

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


_MOST_VIEWS = 10_000
_LOOSEST_FIRST = (None, "allow", "read", "deny")


class Policy:
    def __init__(
        self,
        layers: Sequence[Layer],
        grants: PolicyFile | None = None,
        client: Client | None = None,
        now: float | None = None,
    ) -> None:
        """With a `client`, it is for that one alone. `now` says which rules have ended."""
        if not layers or layers[0].role is Role.PROJECT:
            layers = [Layer(Role.DEFAULT, shipped("default")), *layers]
        self.grants, self.client, self.now = grants, client, time.time() if now is None else now
        layers = [
            replace(layer, grants=grants if layer.takes_grants else None, client=client or NOBODY, now=self.now)
            for layer in layers
        ]
        if layers[0].role is Role.ORGANISATION and "local_model" in layers[0].permitted:
            layers[0] = replace(layers[0], local_models=tuple(_local_models(layers[1:], grants)))
        self.layers, self.base = tuple(layers), layers[0]
        files = [layer.file for layer in self.layers]
        documents = [file.document for file in files]
        versions = "".join(file.version for file in (*files, grants) if file)
        self.digest = hashlib.sha256(versions.encode()).hexdigest()[:12]
        unusual = [rule for file in (*files, grants) if file for rule in file.unusual_rules]
        self.tells_clients_apart = client is None and any(rule.clients for rule in unusual)
        ends = [rule.expires.timestamp() for rule in unusual if rule.expires]
        self.next_rule_ends = min((end for end in ends if end > self.now), default=math.inf)
        self._views: dict[Client, Policy] = {}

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
        organisation = documents[0] if self.is_governed else shipped("default").document
        self.reserved_secrets = {*organisation.secrets.variables, *(x.variable for x in organisation.credentials)}
        """By name, those whose places only the organisation chooses."""
        for layer in self.layers:
            bound = {entry.variable for entry in self.credentials}
            bound |= set() if layer is self.base else self.reserved_secrets
            entries = () if layer.role is Role.PROJECT else layer.file.document.credentials
            self.credentials += [x for x in entries if x.variable not in bound]
        self.secret_files = tuple(name for document in documents for name in document.secrets.files)
        self.secret_variables = tuple(name for document in documents for name in document.secrets.variables)
        self.addon_files = [
            file.beside(name) for file in self._files_trusted_with("addons") for name in file.document.addons
        ]
        self.sinks: list[tuple[Sink, PolicyFile]] = [
            (sink, file) for file in self._files_trusted_with("sinks") for sink in file.document.audit.sinks
        ]
        self.shown_stores = documents[0].secrets.show
        self.hidden_paths = tuple(name for document in documents for name in document.secrets.hide)
        dated = [(x.file.document.expires, x) for x in self.layers if x.file.document.expires]
        self.expiry = min(dated, key=lambda pair: pair[0], default=None)

    @property
    def is_governed(self) -> bool:
        return self.base.role is Role.ORGANISATION

    def permits(self, what: Permit) -> bool:
        """What weakens a check is the user's choice, unless there is an organisation's policy."""
        return not self.is_governed or what in self.base.permitted

    def for_client(self, client: Client) -> "Policy":
        if not self.tells_clients_apart:
            return self
        if client not in self._views:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            view = self._views[client] = copy.copy(self)
            view.layers = tuple(replace(layer, client=client) for layer in self.layers)
            view.base, view.client, view.tells_clients_apart = view.layers[0], client, False
        return self._views[client]

    def is_for_our_client(self, entry: Credential) -> bool:
        return self.client is None or entry.clients is None or self.client in entry.clients

    def _files_trusted_with(self, what: Permit) -> list[PolicyFile]:
        layers = self.layers if self.permits(what) else self.layers[:1]
        return [layer.file for layer in layers if layer.role is not Role.PROJECT]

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
        return frozenset(
            name
            for named in self.base.naming(host, port)
            for name in named.rule.secrets
            if named.file is self.base.file or name not in self.reserved_secrets
        )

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
            taken = [named.rule for named in self.base.local_models]
            rules = [rule for rule in document.allow if rule not in taken]
            tried = {
                "allow": rules and document.unlisted not in ("read", "deny"),
                "unlisted": document.unlisted == "allow" and self.base_unlisted != "allow",
                "read_budget": (document.read_budget or 0) > self.read_budget,
                "model": any(rule.model for rule in rules),
                "any_login": any(rule.any_login for rule in document.allow),
                "private": any(rule.private for rule in rules),
                "inspect: false": any(not rule.inspect for rule in document.allow),
                "privacy.collectors": document.privacy.collectors,
                "credentials": any(x not in self.credentials for x in document.credentials),
                "secrets": any(rule.secrets for rule in document.allow),
                "secrets.show": set(document.secrets.show) - set(self.shown_stores),
                "addons": document.addons and layer.file not in self._files_trusted_with("addons"),
                "audit.sinks": document.audit.sinks and layer.file not in self._files_trusted_with("sinks"),
                "network": document.network.model_fields_set,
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


def is_local_model(rule: AllowRule) -> bool:
    return rule.model and rule.host == Pattern("localhost") and rule.ports is not None and not rule.secrets


def _local_models(layers: Sequence[Layer], grants: PolicyFile | None) -> Iterator[Named]:
    for file in filter(None, [*(layer.file for layer in layers if layer.role is not Role.PROJECT), grants]):
        yield from (Named(rule, file, at) for at, rule in enumerate(file.document.allow) if is_local_model(rule))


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
