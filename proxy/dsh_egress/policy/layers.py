"""The effective policy: a base, and layers that can only tighten it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from operator import attrgetter
from pathlib import Path

from dsh_egress.model.host import Host
from dsh_egress.model.pattern import HostSet
from dsh_egress.policy.file import PolicyFile, shipped
from dsh_egress.policy.schema import Credential, Document, Launch


class Role(StrEnum):
    ORGANISATION = "organisation"
    COMMAND_LINE = "--policy"
    USER = "user"
    DEFAULT = "default"
    PROJECT = "project"


@dataclass(frozen=True, slots=True)
class Layer:
    role: Role
    file: PolicyFile

    @property
    def is_users(self) -> bool:
        """Whether `dsh-egress allow` edits it, or would replace it."""
        return self.role in (Role.USER, Role.DEFAULT)


# Each switch, with its tighter value. Any layer can choose that one; only the base can choose the other.
SWITCHES: dict[str, object] = {
    "unlisted": "deny",
    "mode": "enforce",
    "privacy.telemetry": "block",
    "privacy.identity_headers": "strip",
    "privacy.body_extensions": "strip",
    "secrets.tripwire": True,
}


class Policy:
    def __init__(self, layers: Sequence[Layer]) -> None:
        if not layers or layers[0].role is Role.PROJECT:
            layers = [Layer(Role.DEFAULT, shipped("default")), *layers]
        self.layers = tuple(layers)
        self.base = self.layers[0]
        documents = [layer.file.document for layer in self.layers]
        self.digest = hashlib.sha256("".join(x.file.digest for x in self.layers).encode()).hexdigest()[:12]

        tight = {key: self.switch(key)[0] == value for key, value in SWITCHES.items()}
        self.enforces_base = tight["mode"]
        self.blocks_telemetry = tight["privacy.telemetry"]
        self.strips_headers = tight["privacy.identity_headers"]
        self.strips_body = tight["privacy.body_extensions"]
        self.tripwire = tight["secrets.tripwire"]
        self.base_unlisted = documents[0].unlisted or shipped("default").document.unlisted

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

    def enforces(self, layer: Layer) -> bool:
        return self.enforces_base if layer is self.base else layer.file.document.mode != "report"

    def unlisted_in(self, layer: Layer) -> str:
        """In a tightening layer, an omitted key changes nothing."""
        return (self.base_unlisted if layer is self.base else layer.file.document.unlisted) or "allow"

    def has_expired(self, now: float) -> bool:
        return self.expiry is not None and self.expiry[1].file.document.has_expired(now)

    def secrets_bound_to(self, host: Host, port: int) -> frozenset[str]:
        """The names of the secrets that the base says belong to this host."""
        rules = [rule for _, rule in self.base.file.allow.find(host) if port in rule.allowed_ports]
        return frozenset(name for rule in rules for name in rule.secrets)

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
                "allow": document.allow and document.unlisted != "deny",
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


def only_tightens(old: Document, new: Document) -> bool:
    """Whether, as a tightening layer, `new` refuses all that `old` does. When in doubt, it does not."""
    for key, tighter in SWITCHES.items():
        if attrgetter(key)(old) == tighter and attrgetter(key)(new) != tighter:
            return False
    if new.mode == "report" and old.mode != "report":
        return False
    if old.unlisted == "deny" and not set(new.allow) <= set(old.allow):
        return False
    if old.expires and not (new.expires and new.expires <= old.expires):
        return False
    lists = ("deny", "secrets.files", "secrets.variables", "secrets.hide")
    kept = all(set(attrgetter(key)(old)) <= set(attrgetter(key)(new)) for key in lists)
    return kept and old.launch in (new.launch, Launch())
