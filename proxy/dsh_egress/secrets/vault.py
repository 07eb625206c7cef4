"""The real values that this proxy knows, for a given policy."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from dsh_egress.messages import UserError
from dsh_egress.model import dsh
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets import formats, harvest
from dsh_egress.secrets.credentials import bind
from dsh_egress.secrets.secret import Secret

if TYPE_CHECKING:
    from dsh_egress.secrets.tripwire import Tripwire


class Vault:
    def __init__(self, policy: Policy, environ: Mapping[str, str], setup: dsh.Setup, personal: bool) -> None:
        """`personal` is for `run`: the user's own files and model key count too.

        They are read now, before the command can change them.
        """
        self._environ, self._setup = dict(environ), setup if personal else None
        self._salt = f"{token_hex(8)}-" if personal else ""
        self._found: list[Secret] | None = None
        self._named: dict[Secret, None] = {}
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        """A value once learned stays known, so emptying a file does not disarm the tripwire.

        A credential that cannot be read raises, but only once the rest is in force without it.
        """
        self.credentials, problems = bind(policy, self._environ, self._setup, self._salt)
        self._armed = policy.tripwire
        if self._armed:
            if self._found is None:
                self._found = harvest.from_home(self._environ, self._setup) if self._setup else []
            self._named |= dict.fromkeys(self._named_by(policy))
        self.__dict__.pop("tripwire", None)
        if problems:
            raise UserError("\n".join(problems))

    def learn_user_id(self, value: bytes) -> None:
        """On its first run DSH makes its UUID after we have looked for the file."""
        if self._setup and self._found and self._found[-1] == Secret(b"", harvest.USER_ID_SOURCE):
            self._found[-1] = Secret(value, harvest.USER_ID_SOURCE)
            self.__dict__.pop("tripwire", None)

    @cached_property
    def tripwire(self) -> "Tripwire":
        from dsh_egress.secrets.tripwire import Tripwire

        return Tripwire(_key_lines([*self._named, *(self._found or [])]) if self._armed else [])

    def _named_by(self, policy: Policy) -> Iterator[Secret]:
        yield from (credential.secret for credential in self.credentials)
        for name in policy.secret_variables:
            yield Secret(self._environ.get(name, "").strip().encode(), f"${name}")
        for name in policy.secret_files:
            path = Path(os.path.expanduser(name))
            for file in sorted(path.glob("*")) if path.is_dir() else [path]:
                yield from harvest.from_file(file, formats.any_file)


def _key_lines(secrets: Sequence[Secret]) -> Iterator[Secret]:
    from dsh_egress.secrets.keys import private_lines

    for secret in secrets:
        if b"PRIVATE KEY-----" in secret.value:
            yield from (Secret(line, secret.source) for line in private_lines(secret.value))
        else:
            yield secret
