"""What the user has allowed for a project, or always. It is kept in the state directory, which no command can write."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError

FILE = "grants.json"
_FORMAT = 1


@dataclass(frozen=True)
class StandingGrant:
    id: str
    scope: str
    host: str
    action: str
    rule: str
    project: str
    policies: list[str]
    """The `--policy` flags of the run that asked. It extends those, and no others."""

    def applies(self, project: Path, policies: Sequence[str]) -> bool:
        return (self.scope == "always" or self.project == str(project)) and set(policies) <= set(self.policies)


class GrantStore:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE

    def read(self) -> list[StandingGrant]:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] != _FORMAT:
                raise UserError(f"{self._path} is from a later release: upgrade dsh-egress")
            return [StandingGrant(**grant) for grant in stored["grants"]]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self._path} is damaged. Delete it, and you will be asked again.") from None

    def add(self, grant: StandingGrant) -> None:
        self._edit(lambda grants: [*grants, grant])

    def remove(self, grant_id: str) -> bool:
        if not any(grant.id == grant_id for grant in self.read()):
            return False
        self._edit(lambda grants: [grant for grant in grants if grant.id != grant_id])
        return True

    def _edit(self, change: Callable[[list[StandingGrant]], list[StandingGrant]]) -> None:
        with locked(self._path.parent):
            document = {"format": _FORMAT, "grants": list(map(asdict, change(self.read())))}
            write_atomically(self._path, json.dumps(document, indent=1).encode())
