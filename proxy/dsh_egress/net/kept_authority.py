"""The CA of a long-running proxy, which follows its files."""

from pathlib import Path

from dsh_egress import diagnostics
from dsh_egress.files import fingerprint
from dsh_egress.messages import UserError, explain
from dsh_egress.net.authority import Authority
from dsh_egress.net.roots import KEY_FILE


class KeptAuthority:
    def __init__(self, state_dir: Path, certificate: Path | None, key: Path | None) -> None:
        self._places = state_dir, certificate, key
        self._files = [certificate, key] if certificate and key else [state_dir / KEY_FILE]
        self._seen = list(map(fingerprint, self._files))
        self._authority = Authority.kept_in(*self._places)

    def current(self) -> Authority:
        """A certificate and key that do not yet belong together change nothing."""
        before, self._seen = self._seen, list(map(fingerprint, self._files))
        if self._seen != before and all(self._seen):
            try:
                renewed = Authority.kept_in(*self._places)
            except (UserError, OSError) as error:
                diagnostics.warning(f"{explain(error)}. The last good CA stays in use.")
            else:
                if renewed.pem != self._authority.pem:
                    self._authority = renewed
                    diagnostics.info(f"a new CA is in use, until {renewed.expires:%Y-%m-%d}")
        return self._authority
