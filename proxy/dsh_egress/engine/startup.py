"""All that must be settled before a proxy starts. Loading it does not import mitmproxy, which is slow."""

import os
from dataclasses import dataclass

from dsh_egress.audit.file import AuditFile
from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import Sources
from dsh_egress.messages import UserError, explain
from dsh_egress.model import dsh
from dsh_egress.net.parent import Parent
from dsh_egress.net.roots import read_roots
from dsh_egress.secrets.vault import Vault


@dataclass(frozen=True)
class Startup:
    settings: Settings
    sources: Sources
    setup: dsh.Setup
    vault: Vault
    roots: bytes
    parent: Parent | None
    audit_file: AuditFile


def load_startup(settings: Settings, personal: bool = False) -> Startup:
    """`personal` is for `run`, where the proxy serves the one user who started it."""
    sources = Sources(settings)
    setup = dsh.read_setup(os.environ)
    vault = Vault(sources.policy, os.environ, setup, personal)
    if settings.dns:
        from dsh_egress.net.nameservers import parse_servers

        parse_servers(settings.dns)
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the state directory ({explain(error)}). Give another with --state-dir.") from None
    # `run` can protect a file outside the state directory, but not the file that rotation would put in its place.
    rotates = not personal or settings.audit_path.resolve().is_relative_to(settings.state_dir.resolve())
    audit_file = AuditFile(settings.audit_path, settings.audit_max_bytes if rotates else None)
    return Startup(settings, sources, setup, vault, read_roots(settings.trust), settings.parent(), audit_file)
