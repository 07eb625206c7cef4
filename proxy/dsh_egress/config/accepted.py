"""What the user has accepted of the files that a command can write. It is kept in the state directory.

The first run takes what it finds. After that, a change that would loosen anything waits for `dsh-egress accept`.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError
from dsh_egress.model import dsh

FILE = "accepted.json"
_FORMAT = 1
_SECTIONS = ("places", "projects", "moved", "changed")


class Accepted:
    """Sections of the file:

    places    a secret's name, or DSH's configuration -> the places that it may go to
    projects  a working directory -> the path of each project policy -> the texts that still stand
    moved     paths that a credential store was moved to while a command ran
    changed   --policy files that changed while a command ran
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE
        self._stored = self._read()
        self.first_seen: dict[str, list[str]] = {}
        self.pending: dict[str, list[str]] = {}
        self._has_started = False
        self.started_with_no_key = False
        """The user has yet to type a first key, and to choose its provider."""

    def reload(self) -> bool:
        """Whether anything has changed."""
        before, self._stored = self._stored, self._read()
        if self._stored["places"] == before["places"]:
            return False
        self.pending.clear()
        return True

    def among(self, subject: str, found: list[str]) -> list[str]:
        """Those of `found` that are accepted. The others are noted as pending."""
        if subject not in self._stored["places"] and not (self._has_started and subject in self.first_seen):
            self.take(subject, found)
        known = [*self._stored["places"].get(subject, []), *self.first_seen.get(subject, [])]
        if others := [place for place in found if place not in known]:
            self.pending[subject] = list(dict.fromkeys([*self.pending.get(subject, []), *others]))
        return [place for place in found if place in known]

    def take(self, subject: str, found: list[str]) -> None:
        """Accept these without asking."""
        self.first_seen[subject] = list(dict.fromkeys([*self.first_seen.get(subject, []), *found]))

    def notices(self) -> list[str]:
        return [
            f"new for {subject}, and not used: {', '.join(places)}. If you added that, run: dsh-egress accept"
            for subject, places in self.pending.items()
        ]

    def keep_first_seen(self) -> None:
        if self._with_first_seen() != self._stored["places"]:
            with self._editing() as stored:
                stored["places"] = self._with_first_seen()

    def _with_first_seen(self) -> dict[str, list[str]]:
        places: dict[str, list[str]] = self._stored["places"]
        return places | {key: list(dict.fromkeys([*places.get(key, []), *new])) for key, new in self.first_seen.items()}

    def standing_policies(self, directory: Path, paths: list[Path]) -> dict[str, list[str]]:
        """The project policies that earlier runs saw: in this directory, or at these paths from anywhere."""
        standing: dict[str, list[str]] = {}
        for place, policies in self._stored["projects"].items():
            for path, texts in policies.items():
                if place == str(directory) or Path(path) in paths:
                    standing[path] = list(dict.fromkeys([*standing.get(path, []), *texts]))
        return standing

    @property
    def moved(self) -> list[Path]:
        return [Path(name) for name in self._stored["moved"]]

    @property
    def changed(self) -> list[str]:
        return list(self._stored["changed"])

    def remember(self, directory: Path, policies: dict[str, list[str]]) -> None:
        """At the start of a run: what was seen for the first time, and the project policies in force."""
        self._has_started, self.started_with_no_key = True, dsh.STORED_KEYS not in self._with_first_seen()
        if not self.first_seen and policies == self._stored["projects"].get(str(directory), {}):
            return
        with self._editing() as stored:
            stored["places"] = self._with_first_seen()
            _set_policies(stored, directory, policies)

    def note(self, section: str, path: Path) -> None:
        """Add a path to `moved` or `changed`."""
        with self._editing() as stored:
            stored[section][str(path)] = True

    def accept(self, directory: Path, policies: dict[str, list[str]]) -> None:
        """Take all that is pending, and let only these texts of the project's policies stand."""
        with self._editing() as stored:
            stored["places"] = self._with_first_seen()
            for subject, places in self.pending.items():
                stored["places"][subject] = list(dict.fromkeys([*stored["places"].get(subject, []), *places]))
            stored["changed"] = {}
            _set_policies(stored, directory, policies)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        with locked(self.path.parent):
            self._stored = self._read()
            yield self._stored
            write_atomically(self.path, json.dumps({"format": _FORMAT} | self._stored, indent=1).encode())

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] != _FORMAT:
                raise UserError(f"{self.path} is from a later release: upgrade dsh-egress")
            return {section: dict(stored[section]) for section in _SECTIONS}
        except (FileNotFoundError, NotADirectoryError):
            return {section: {} for section in _SECTIONS}
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.path} is damaged. Delete it, and the next run accepts what it finds.") from None


def _set_policies(stored: dict[str, Any], directory: Path, policies: dict[str, list[str]]) -> None:
    """A path has the same texts for every directory that it applies to. No texts means that it is forgotten."""
    stored["projects"][str(directory)] = dict(policies)
    for place, known in list(stored["projects"].items()):
        updated = {path: policies.get(path, texts) for path, texts in known.items()}
        stored["projects"][place] = {path: texts for path, texts in updated.items() if texts}
        if not stored["projects"][place]:
            del stored["projects"][place]
