"""Flags that several commands share."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from dsh_egress.audit.reader import Reader
from dsh_egress.config.clients import read_clients
from dsh_egress.config.settings import Settings
from dsh_egress.messages import UserError
from dsh_egress.model.client import Client, described_client
from dsh_egress.model.host import Malformed


def reader_of(arguments: Namespace, settings: Settings) -> Reader:
    return Reader(*map(Path, [*arguments.logs, *getattr(arguments, "more_logs", [])] or [settings.audit_path]))


def client_of(arguments: Namespace, settings: Settings) -> Client | None:
    """From `--client`. A login gets its groups from `--clients-file`."""
    try:
        client = described_client(arguments.client)
    except Malformed as error:
        raise UserError(f"--client: {error}") from None
    if not arguments.client:
        return None
    logins = read_clients([], settings.clients_file)
    return replace(client, names=client.names.union(*map(logins.groups_of, arguments.client)))
