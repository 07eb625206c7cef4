"""The roots that npm and pnpm are given.

They need a file of their own, to outrank a company's `cafile` or `ca` in .npmrc. They parse all of it for each
connection, which for the system's roots takes 4 ms. Those matter only in a tunnel, so they are added when the
policy has one.
"""

import os
import tempfile
from pathlib import Path

from dsh_egress.net.roots import certificates_in, system_bundle
from dsh_egress.policy.layers import Policy

VARIABLE = "npm_config_cafile"


class NpmRoots:
    def __init__(self, directory: Path, bundle: bytes) -> None:
        # It stays open, since its path could be made to lead elsewhere.
        self._file = tempfile.NamedTemporaryFile(prefix="run-", suffix=".pem", dir=directory.absolute())  # noqa: SIM115
        self.path = self._file.name
        system, every = system_bundle(), certificates_in(bundle)
        public = set(certificates_in(system.read_bytes()) if system and os.access(system, os.R_OK) else ())
        self._waiting = [pem for pem in every if pem in public]
        self._add([pem for pem in every if pem not in public])

    def follow(self, policy: Policy) -> None:
        if policy.tunnels_beyond_ssh:
            self._add(self._waiting)
            self._waiting = []

    def close(self) -> None:
        """Removes the file."""
        self._file.close()

    def _add(self, certificates: list[bytes]) -> None:
        self._file.write(b"".join(certificates))
        self._file.flush()
