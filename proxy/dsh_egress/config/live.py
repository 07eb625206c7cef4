"""Keeps the snapshot current. Files are read in a thread, and the result takes effect in one assignment."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dsh_egress import diagnostics
from dsh_egress.config.clients import Clients, read_clients
from dsh_egress.config.network import Network
from dsh_egress.config.permits import require_permits
from dsh_egress.config.snapshot import Snapshot, describe_machine
from dsh_egress.config.startup import Startup
from dsh_egress.files import Fingerprint, fingerprint
from dsh_egress.messages import UserError, explain
from dsh_egress.model.request import Machine
from dsh_egress.net.lookup import NameResolver
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets.vault import Vault

_SECRETS_SECONDS = 1  # looking at all of a user's stores takes a few milliseconds


class LiveConfig:
    def __init__(self, startup: Startup, resolver: NameResolver, clock: Callable[[], float]) -> None:
        self._startup, self._resolver, self.clock = startup, resolver, clock
        self._own_ports: frozenset[int] = frozenset()
        self._reading = asyncio.Lock()
        self._secrets_at = clock()
        self._clients_file_seen: Fingerprint | None = None
        self._clients_file_read: Fingerprint | None = None
        self._told: set[str] = {*startup.secrets.warnings, *startup.settle_acceptances()}
        policy = startup.sources.policy
        self.snapshot = Snapshot(policy, self._machine(policy), self._read_secrets(policy), startup.clients)
        startup.secrets.note_in_force()

    @property
    def network(self) -> Network:
        return self._startup.sources.network

    def set_own_ports(self, ports: frozenset[int]) -> None:
        self._own_ports = ports
        self.snapshot = replace(self.snapshot, machine=self._machine(self.snapshot.policy))

    def current(self) -> Snapshot:
        """With this machine's addresses as they are now, for judging a lookup's answer."""
        if self.snapshot.machine.own_addresses != self._resolver.own_addresses():
            self.snapshot = replace(self.snapshot, machine=self._machine(self.snapshot.policy))
        return self.snapshot

    async def reload(self, force: bool = False) -> None:
        """What cannot be read stays as it was."""
        async with self._reading:
            policy, vault, clients = await asyncio.to_thread(self._read, force)
            self.snapshot = Snapshot(policy, self._machine(policy), vault, clients)
            self._startup.secrets.note_in_force()

    async def reload_secrets(self) -> None:
        async with self._reading:
            vault = await asyncio.to_thread(self._read_secrets, self.snapshot.policy)
            self.snapshot = replace(self.snapshot, vault=vault, machine=self._machine(self.snapshot.policy))
            self._startup.secrets.note_in_force()

    def _machine(self, policy: Policy) -> Machine:
        settings, setup = self._startup.settings, self._startup.secrets.setup
        own, command = self._resolver.own_addresses(), "run" if self._startup.run_id else "serve"
        return describe_machine(policy, settings, setup, self.clock(), own, self._own_ports, command)

    def _read(self, force: bool) -> tuple[Policy, Vault, Clients]:
        policy = self._startup.sources.refresh(force, self.clock())
        vault, clients, path = self.snapshot.vault, self.snapshot.clients, self._startup.settings.clients_file
        changed = force or [x.file for x in policy.layers] != [x.file for x in self.snapshot.policy.layers]
        if changed or self.clock() - self._secrets_at >= _SECRETS_SECONDS:
            vault = self._read_secrets(policy)
        if path and not self._startup.run_id and (force or self._has_settled_anew(path)):
            try:
                require_permits(self._startup.settings, policy)  # the file may now be another, of another owner
                clients = replace(read_clients([], path), ranges=clients.ranges)
            except (UserError, OSError) as error:
                diagnostics.warning(f"{explain(error)}. The last good logins stay in force.")
        return policy, vault, clients

    def _has_settled_anew(self, path: Path) -> bool:
        """It must look the same twice running, so that half of a slow write revokes no login."""
        before, self._clients_file_seen = self._clients_file_seen, fingerprint(path)
        if self._clients_file_seen != before or before == self._clients_file_read:
            return False
        self._clients_file_read = before
        return True

    def _read_secrets(self, policy: Policy) -> Vault:
        loader = self._startup.secrets
        self._secrets_at = self.clock()
        self._startup.follow_dsh()
        vault = loader.load(policy)
        vault.tripwire.secret_in(b" ")  # builds its automata here, and not in the first request
        problems = {*loader.errors, *loader.warnings, *self._startup.settle_acceptances()}
        for problem in problems - self._told:
            diagnostics.warning(problem)
        self._told = problems
        return vault
