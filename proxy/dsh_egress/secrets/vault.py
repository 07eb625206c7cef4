"""The real values that a proxy knows at one moment, and where they come from."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dsh_egress.files import Fingerprint, fingerprint
from dsh_egress.messages import explain
from dsh_egress.model import dsh
from dsh_egress.model.client import NO_CLIENTS, Client
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets import project
from dsh_egress.secrets.environment import read_environment
from dsh_egress.secrets.findings import Context, Reader
from dsh_egress.secrets.formats.variables import named_file, project_dotenv
from dsh_egress.secrets.inventory import CredentialFile, Inventory, read_file
from dsh_egress.secrets.placeholders import FITS_A_HEADER, placeholder
from dsh_egress.secrets.secret import USER_ID_SOURCE, Secret, Service
from dsh_egress.secrets.services import services, vendor_hosts
from dsh_egress.secrets.stores import Store
from dsh_egress.secrets.tripwire import Tripwire

_SHORTEST_PART = 8
_MOST_REMEMBERED = 20_000


class Vault:
    """Immutable."""

    def __init__(self, current: Iterable[Secret] = (), former: Iterable[Secret] = (), armed: bool = False) -> None:
        """`former` values are still watched, so that emptying a file does not disarm the tripwire."""
        self.current, self._former, self.armed = tuple(current), tuple(former), armed
        self.by_placeholder: dict[bytes, list[Secret]] = {}
        """Several have one placeholder when each is for other clients."""
        for secret in self.current:
            if secret.placeholder:
                self.by_placeholder.setdefault(secret.placeholder.encode(), []).append(secret)
        self.logins = [*(x for x in self.current if x.placeholder), *(x for x in self._former if x.was_swapped)]
        """Those that we fill in, or did."""
        self.services_with_roots = [service for secret in self.current for service in secret.services if service.roots]

    def behind(self, placeholders: Iterable[bytes], client: Client) -> dict[bytes, Secret]:
        """For each that we know, the first secret that is this client's, or else the first."""
        known = {name: self.by_placeholder[name] for name in placeholders if name in self.by_placeholder}
        return {name: next((x for x in secrets if x.is_for(client)), secrets[0]) for name, secrets in known.items()}

    @cached_property
    def tripwire(self) -> Tripwire:
        """Built on first use, since `run` starts its command before the proxy needs it."""
        if not self.armed:
            return Tripwire([], shapes=False)
        return Tripwire(_with_keys_as_lines([*self.current, *self._former]), shapes=True)


class VaultLoader:
    """`serve` knows what the policy names. `run` also has an inventory of the user's stores, and a project."""

    def __init__(self, context: Context, inventory: Inventory | None = None, project_dirs: Iterable[Path] = ()) -> None:
        self._context, self.inventory, self._project = context, inventory, list(project_dirs)
        self._dotenv_files: dict[Path, None] = {}
        self._read: dict[Path, tuple[Fingerprint | None, list[Secret], str]] = {}
        self._remembered: dict[Secret, None] = {}
        self._user_id: list[Secret] = []
        self._vault = Vault()
        self._dsh_keys = context.setup.home / ".credentials.yaml"
        self._dsh_keys_seen: Fingerprint | None = None
        self._dsh_keys_in_force: Fingerprint | None = None
        self.hidden: dict[Path, Store] = {}
        self.files: dict[Path, CredentialFile] = {}
        self.variables: dict[str, str] = {}
        """Those whose values the command gets changed."""
        self.errors: list[str] = []
        """Credentials of the policy that cannot be used."""
        self.warnings: list[str] = []

    @property
    def setup(self) -> dsh.Setup:
        return self._context.setup

    def use_setup(self, setup: dsh.Setup) -> None:
        """The same files may now bind a secret to more places, so all are read again."""
        self._context = replace(self._context, setup=setup)
        self._read.clear()
        if self.inventory:
            self.inventory.use_context(self._context)

    def dsh_has_saved_a_key(self) -> bool:
        """Since the vault in force. DSH uses a new key at once, so this is asked for each request that needs one."""
        return self.inventory is not None and fingerprint(self._dsh_keys) != self._dsh_keys_in_force

    def note_in_force(self) -> None:
        """Requests now see what `load` last returned. It runs in a thread, so that is some time after it has read."""
        self._dsh_keys_in_force = self._dsh_keys_seen

    @property
    def dotenv_files(self) -> list[Path]:
        return list(self._dotenv_files)

    def search_project(self) -> None:
        """Look beneath the working directory too, which is too slow to do before the command starts."""
        self._dotenv_files |= dict.fromkeys(project.dotenv_files(self._project, deep=True))

    def learn_user_id(self, value: bytes) -> bool:
        """On its first run DSH makes its UUID after we have looked for the file. True if it is new to us."""
        if self.inventory is None or any(secret.source == USER_ID_SOURCE for secret in self._vault.current):
            return False
        self._user_id = [Secret(value, USER_ID_SOURCE)]
        return True

    def load(self, policy: Policy) -> Vault:
        """The same Vault as before, unless something has changed."""
        self.errors, self.warnings = [], []
        named = list(self._credentials(policy))
        found, variables = self._personal()
        current = _as_reserved(policy, named, [*_merged(named, found), *self._watched(policy), *self._user_id])
        self.variables = variables | {secret.name: secret.placeholder for secret in named}
        if tuple(current) != self._vault.current or policy.tripwire != self._vault.armed:
            values = {secret.value for secret in current}
            former = [
                replace(secret, placeholder="", was_swapped=bool(secret.placeholder))
                for secret in self._remembered
                if secret.value not in values
            ]
            self._vault = Vault(current, former, policy.tripwire)
            if len(self._remembered) < _MOST_REMEMBERED:
                self._remembered |= dict.fromkeys(current)
        return self._vault

    def _credentials(self, policy: Policy) -> Iterator[Secret]:
        """One with no value here is left out. One for other clients is still hidden and looked for."""
        for entry in sorted(policy.credentials, key=lambda entry: not policy.is_for_our_client(entry)):
            is_ours = policy.is_for_our_client(entry)
            clients = entry.clients if policy.client is None else None if is_ours else NO_CLIENTS
            name, value = entry.variable, self._context.environ.get(entry.variable, "")
            try:
                if entry.file:
                    value = Path(os.path.expanduser(entry.file)).read_text("utf-8-sig", "replace")
            except OSError as error:
                self.errors += [f"cannot read the credential for {name}: {explain(error)}"] if is_ours else []
                continue
            if FITS_A_HEADER.fullmatch(value := value.strip()):
                belongs = tuple(Service(pattern, port or 443) for pattern, port in entry.hosts)
                if self.inventory and name not in policy.reserved_secrets:
                    belongs += tuple(Service(url.pattern, url.port) for url in self._context.setup.endpoints_of(name))
                stand_in = placeholder(name, self._context.salt)
                headers = frozenset(header.lower().encode() for header in entry.headers)
                yield Secret(value.encode(), f"${name}", belongs, (), name, stand_in, headers, clients=clients)
            elif value and is_ours:
                self.errors.append(f"the value of {name} must be one line of ASCII, to fit in a header")

    def _personal(self) -> tuple[list[Secret], dict[str, str]]:
        if not self.inventory:
            return [], {}
        secrets: list[Secret] = []
        uses: dict[str, list[str]] = {}
        self._dsh_keys_seen = fingerprint(self._dsh_keys)
        self.hidden = self.inventory.hidden()
        self.files = self.inventory.files(self.hidden)
        for file in self.files.values():
            secrets += file.found.secrets
            self.warnings += [f"{file.problem}, and is hidden from the command"] if file.problem else []
            for name, places in file.found.variables.items():
                uses.setdefault(name, []).extend(places)
        from_environment, variables = read_environment(self._context, uses)
        self._dotenv_files |= dict.fromkeys(project.dotenv_files(self._project))
        for path in self._dotenv_files:
            secrets += self._file(path, project_dotenv)
        return [*from_environment, *secrets], variables

    def _watched(self, policy: Policy) -> Iterator[Secret]:
        for name in policy.secret_variables:
            yield Secret(self._context.environ.get(name, "").strip().encode(), f"${name}", name=name)
        for name in policy.secret_files:
            path = Path(os.path.expanduser(name))
            for file in sorted(path.glob("*")) if path.is_dir() else [path]:
                yield from self._file(file, named_file)

    def _file(self, path: Path, reader: Reader) -> list[Secret]:
        if not (current := fingerprint(path)):
            return []
        if path not in self._read or self._read[path][0] != current:
            file = read_file(path, reader, self._context, path.name)
            self._read[path] = current, file.found.secrets, file.problem
        _, secrets, problem = self._read[path]
        self.warnings += [f"{problem}: the tripwire may not know its secrets"] if problem else []
        return secrets


def _merged(named: list[Secret], found: list[Secret]) -> list[Secret]:
    """A policy that names a variable decides where it goes."""
    sources = {secret.source for secret in named}
    return [*named, *(secret for secret in found if secret.source not in sources)]


def _as_reserved(policy: Policy, named: list[Secret], secrets: list[Secret]) -> list[Secret]:
    """No name, file or setting of the user's leads a value that the organisation has listed to another host."""
    bound = {x.value: x for x in reversed(named) if x.name in policy.reserved_secrets}
    watched = {x.value: x for x in secrets if x.name in policy.reserved_secrets}

    def owner_among(owners: dict[bytes, Secret], secret: Secret) -> Secret | None:
        inside = (x for value, x in owners.items() if len(value) >= _SHORTEST_PART and value in secret.value)
        return owners.get(secret.value) or next(inside, None)

    def limited(secret: Secret) -> Secret:
        if secret in named and secret.name in policy.reserved_secrets:
            return secret
        if owner := owner_among(bound, secret):
            return replace(secret, services=owner.services, name=owner.name, clients=owner.clients, token_paths=())
        if owner := owner_among(watched, secret):
            return replace(secret, services=services(*vendor_hosts(owner.name)), name=owner.name, token_paths=())
        return secret

    return list(map(limited, secrets)) if watched else secrets


def _with_keys_as_lines(secrets: Iterable[Secret]) -> Iterator[Secret]:
    for secret in secrets:
        if b"PRIVATE KEY-----" in secret.value:
            from dsh_egress.secrets.key_lines import private_lines  # it needs cryptography, which is slow to load

            yield from (Secret(line, secret.source) for line in private_lines(secret.value))
        else:
            yield secret
