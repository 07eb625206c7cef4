"""What a reader finds in one credential file."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from dsh_egress.model import dsh
from dsh_egress.secrets.placeholders import FITS_A_HEADER, is_placeholder, placeholder
from dsh_egress.secrets.secret import Secret, Service
from dsh_egress.secrets.services import services

type Consent = Callable[[str, list[str]], list[str]]
"""Given a secret's name and places that a writable file would send it, returns those that the user has accepted."""
type Reader = Callable[[str, "Findings"], str]
"""Given a file's text, reports its secrets and returns the text that the command may see."""


@dataclass(frozen=True)
class Context:
    environ: Mapping[str, str]
    setup: dsh.Setup
    salt: str
    consent: Consent


@dataclass
class Findings:
    context: Context
    store: str
    path: Path
    secrets: list[Secret] = field(default_factory=list)
    other_files: list[tuple[Path, Reader]] = field(default_factory=list)
    """Credential files that this one names."""
    variables: dict[str, list[str]] = field(default_factory=dict)
    """Variables that this file sends somewhere, each with those places."""
    _swapped: Counter[str] = field(default_factory=Counter)

    @property
    def source(self) -> str:
        return shown_path(self.path)

    def swap(self, value: str, belongs: Iterable[Service], name: str = "", token_paths: tuple[str, ...] = ()) -> str:
        """Returns the value's placeholder, which stays the same when the value is refreshed."""
        if not value or is_placeholder(value):
            return value
        belongs = tuple(belongs)
        name = name or self._name_for(belongs)
        self._swapped[name] += 1
        label = hashlib.sha256(f"{self.path} {name} {self._swapped[name]}".encode(errors="replace")).hexdigest()[:8]
        stand_in = placeholder(f"{self.store}-{label}", self.context.salt)
        fillable = stand_in if FITS_A_HEADER.fullmatch(value) else ""
        self.secrets.append(Secret(value.encode(), self.source, belongs, token_paths, name, fillable))
        return stand_in

    def swap_key(self, value: str, belongs: tuple[Service, ...], name: str) -> str:
        """For a key in one of DSH's files, which the command can write. Only the first is taken without asking."""
        stand_in = self.swap(value, belongs, name)
        if stand_in != value and (belongs or name in self.context.setup.awaited.values()):
            entry = f"{name} (SHA-256 {hashlib.sha256(value.encode()).hexdigest()[:16]})"
            if not self.context.consent(dsh.STORED_KEYS, [entry]):
                self.secrets[-1] = replace(self.secrets[-1], awaits_consent=True)
        return stand_in

    def watch(self, value: str, belongs: Iterable[Service] = (), token_paths: tuple[str, ...] = ()) -> None:
        """For a secret that gets no placeholder."""
        belongs = tuple(belongs)
        if value := value.strip():
            name = "" if "PRIVATE KEY-----" in value else self._name_for(belongs)
            self.secrets.append(Secret(value.encode(), self.source, belongs, token_paths, name))

    def accepted(self, name: str, places: Iterable[str]) -> tuple[Service, ...]:
        """For places that come from a file which the command can write."""
        return services(*self.context.consent(name, list(places)))

    def also_read(self, name: str, reader: Reader) -> None:
        """`name` is a path as the tool would read it here."""
        name = re.sub(r"^(?:~|%d)(?=/)", lambda _: str(Path.home()), name.strip("\"'"))
        self.other_files.append((self.path.parent / name, reader))

    def _name_for(self, belongs: tuple[Service, ...]) -> str:
        return f"{self.store}:{str(belongs[0].hosts).lstrip('*.')}" if belongs else self.store


def shown_path(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)
