"""All that must be settled before a proxy starts. Loading it does not import mitmproxy, which is slow."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex

from dsh_egress.audit.log import AuditLog
from dsh_egress.config.accepted import Accepted
from dsh_egress.config.clients import Clients, read_clients, this_user
from dsh_egress.config.dsh_setup import read_setup, setup_files
from dsh_egress.config.origin import origin_of_run, origin_of_server
from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import Sources, project_directories
from dsh_egress.files import Fingerprint, fingerprint
from dsh_egress.messages import UserError, explain, say
from dsh_egress.model import dsh
from dsh_egress.model.record import RecordOrigin
from dsh_egress.net.parent import Parent
from dsh_egress.net.roots import KEY_FILE
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets.findings import Context
from dsh_egress.secrets.inventory import Inventory
from dsh_egress.secrets.vault import Vault, VaultLoader


@dataclass(frozen=True)
class Startup:
    settings: Settings
    sources: Sources
    clients: Clients
    accepted: Accepted | None
    secrets: VaultLoader
    vault: Vault
    audit_log: AuditLog
    addon_files: dict[Path, bytes]
    """The text of each. The organisation's come first."""
    origin: RecordOrigin
    _dsh_files: list[Fingerprint | None] = field(default_factory=list)

    @property
    def run_id(self) -> str | None:
        return self.origin.run

    @property
    def roots(self) -> bytes:
        return self.sources.network.roots

    @property
    def parent(self) -> Parent | None:
        return self.sources.network.parent

    @property
    def setup(self) -> dsh.Setup:
        return self.secrets.setup

    def follow_dsh(self) -> None:
        """Take up what DSH's settings now say, as far as it is accepted, and any `dsh-egress accept`."""
        with contextlib.suppress(UserError, OSError):
            if not self.accepted:
                return
            has_accepted, files = self.accepted.reload(), [fingerprint(path) for path in setup_files(self.setup.home)]
            if has_accepted or files != self._dsh_files:
                self._dsh_files[:] = files
                setup = read_setup(os.environ, self.accepted, self.setup.agents)
                if has_accepted or setup != self.setup:
                    self.secrets.use_setup(setup)

    def settle_acceptances(self) -> list[str]:
        """Store what was seen for the first time, and say what waits for the user."""
        if not self.accepted:
            return []
        with contextlib.suppress(UserError, OSError):
            self.accepted.keep_first_seen()
        return self.accepted.notices()

    @property
    def inventory(self) -> Inventory:
        if self.secrets.inventory is None:
            raise ValueError("only `run` reads the user's credential stores")
        return self.secrets.inventory


def load_startup(
    settings: Settings, personal: bool = False, agents: Sequence[str] = (), tell: Callable[[str], None] = say
) -> Startup:
    """`personal` is for `run`, where the proxy serves the one user who started it, and knows their secrets."""
    accepted = Accepted(settings.state_dir) if personal else None
    user = this_user() if personal else None
    sources = Sources(settings, tell, accepted, user)
    setup = read_setup(os.environ, accepted, agents)
    if accepted:
        context = Context(dict(os.environ), setup, f"{token_hex(8)}-", accepted.among)
        inventory = _inventory(context, sources.policy, settings, accepted, also_shown=agents)
        secrets = VaultLoader(context, inventory, project_directories())
    else:
        secrets = VaultLoader(Context(dict(os.environ), setup, "", lambda _, places: places))
    vault = secrets.load(sources.policy)
    if secrets.errors:
        raise UserError("\n".join(secrets.errors))
    for warning in secrets.warnings:
        tell(warning)
    clients = Clients() if personal else read_clients(settings.allow_client, settings.clients_file)
    if clients.logins == {}:
        raise UserError(f"{settings.clients_file} names no client: write name:password, one to a line")
    addon_files = {path.absolute(): path.read_bytes() for path in (*sources.policy.addon_files, *settings.addon)}
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the state directory ({explain(error)}). Give another with --state-dir.") from None
    # `run` can protect a file outside the state directory, but not the file that rotation would put in its place.
    rotates = not personal or settings.audit_path.resolve().is_relative_to(settings.state_dir.resolve())
    log = AuditLog(settings.audit_path, settings.audit_max_bytes if rotates else None, settings.state_dir)
    sources.network.require_roots()
    origin = origin_of_run(user.name, sources.project) if user else origin_of_server()
    return Startup(settings, sources, clients, accepted, secrets, vault, log, addon_files, origin)


def _inventory(
    context: Context, policy: Policy, settings: Settings, accepted: Accepted, also_shown: Sequence[str]
) -> Inventory:
    named = [*policy.hidden_paths, *(entry.file for entry in policy.credentials if entry.file)]
    hidden = [Path(os.path.expanduser(name)).absolute() for name in named]
    hidden += [
        file.beside(name).absolute() for x, file in policy.sinks for name in (x.token_file, x.certificate) if name
    ]
    hidden += [*accepted.moved, settings.state_dir.absolute() / KEY_FILE]
    return Inventory(context, {*policy.shown_stores, *map(str.lower, settings.show_secret), *also_shown}, hidden)
