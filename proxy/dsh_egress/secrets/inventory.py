"""Reads the user's credential stores, and settles what the command sees of each file."""

import configparser
import glob
import io
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import yaml

from dsh_egress.files import Fingerprint, fingerprint, open_without_links
from dsh_egress.messages import UserError
from dsh_egress.model import limits
from dsh_egress.secrets.findings import Context, Findings, Reader, shown_path
from dsh_egress.secrets.stores import Store, stores

OTHER = "other"
"""The store of what `secrets.hide` names, and of stores that were moved while a command ran."""
_BACKUP_SUFFIXES = ("~", ".bak", ".old", ".orig", ".backup", ".save", ".lock", ".tmp", ".new")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, yaml.YAMLError, configparser.Error)


class Treatment(Enum):
    UNTOUCHED = auto()
    SWAPPED = auto()
    HIDDEN = auto()


@dataclass(frozen=True)
class CredentialFile:
    found: Findings
    real: Path
    """Where it lies, with links followed."""
    treatment: Treatment
    copy: bytes = b""
    """What the command may see."""
    problem: str = ""
    """Why a file that would be swapped is hidden. It never quotes the file."""


def read_file(path: Path, reader: Reader, context: Context, store: str) -> CredentialFile:
    found, real = Findings(context, store, path), Path(os.path.realpath(path))
    try:
        with open(real, "rb", opener=open_without_links) as file:
            size = os.fstat(file.fileno()).st_size  # 0 for files in /proc, which hold our own secrets
            data = file.read(size) if size <= limits.CREDENTIAL_FILE_BYTES else None
    except OSError:
        return CredentialFile(found, real, Treatment.HIDDEN)  # its owner could make it readable
    if data is None:
        problem = f"{found.source} is over {limits.CREDENTIAL_FILE_BYTES >> 20} MiB, so it is not read"
        return CredentialFile(found, real, Treatment.HIDDEN, problem=problem)
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()  # with any kind of line end
    try:
        copy = reader(text, found) if text.strip() else text
    except (*_UNREADABLE, OSError):
        return CredentialFile(found, real, Treatment.HIDDEN, problem=f"{found.source} is not in its usual format")
    # A file that names a key is read-only too, or the command could unlist that key for the next run.
    if found.secrets or found.other_files:
        return CredentialFile(found, real, Treatment.SWAPPED, copy.encode())
    return CredentialFile(found, real, Treatment.UNTOUCHED, data)


class Inventory:
    def __init__(self, context: Context, shown: Collection[str], also_hidden: Iterable[Path]) -> None:
        self.context = context
        self.stores = [*stores(context.environ, context.setup.home), Store(OTHER, hidden=tuple(also_hidden))]
        names = [store.name for store in self.stores]
        for name in shown:
            if name not in names:
                raise UserError(f"there is no secret store named {name!r} to show. There are: {', '.join(names)}")
        self.guarded = [store for store in self.stores if store.name not in shown]
        self._shown = frozenset(shown)
        self._read: dict[tuple[Path, Reader], tuple[Fingerprint, CredentialFile]] = {}

    def hidden(self) -> dict[Path, Store]:
        """By real path, all that exists and that the command must not see."""
        found: dict[Path, Store] = {}
        for store in self.guarded:
            backups = [f"{path}{suffix}" for path in _existing(store.swapped) for suffix in _BACKUP_SUFFIXES]
            for path in _existing([*store.hidden, *map(Path, backups)]):
                for real in (os.path.realpath(path), *_link_targets(path)):
                    if _may_hide(Path(real)):
                        found.setdefault(Path(real), store)
        return found

    def files(self, hidden: Collection[Path]) -> dict[Path, CredentialFile]:
        """By the path that its tool uses. A file is read again only once it has changed."""
        readings = list(self._readings())
        claims: dict[Path, dict[Reader, CredentialFile]] = {}
        for reader, file in readings:
            if file.treatment is not Treatment.UNTOUCHED:
                claims.setdefault(file.real, {})[reader] = file
        prefixes = tuple(f"{place}/" for place in hidden)
        files: dict[Path, CredentialFile] = {}
        for _, file in readings:
            if claimed := list(claims.get(file.real, {}).values()):
                # A planted link could make one tool's reader copy out, or send off, a file that is not its own.
                is_contested = len(claimed) > 1 or f"{file.real}/".startswith(prefixes)
                files[file.found.path] = _without_placeholders(claimed) if is_contested else claimed[0]
            elif file.found.secrets or file.found.path not in files:
                files[file.found.path] = file
        return files

    def _readings(self) -> Iterator[tuple[Reader, CredentialFile]]:
        for store in self.stores:
            waiting = deque(_expand([*store.swapped.items(), *store.watched.items()]))
            watchers, done = set(store.watched.values()), set()
            while waiting:
                path, reader = entry = waiting.popleft()
                if (os.path.normpath(path), reader) in done or not (file := self._file(*entry, store.name)):
                    continue
                done.add((os.path.normpath(path), reader))
                waiting += file.found.other_files
                if reader in watchers or store.name in self._shown:
                    file = CredentialFile(file.found, file.real, Treatment.UNTOUCHED)
                yield reader, file

    def use_context(self, context: Context) -> None:
        self.context = context
        self._read.clear()

    def describe(self) -> dict[str, list[str]]:
        """For `doctor`: what is swapped, hidden and shown."""
        hidden = self.hidden()
        files = self.files(hidden).values()
        shown = [store for store in self.stores if store.name in self._shown]
        return {
            "swapped": [file.found.source for file in files if file.treatment is Treatment.SWAPPED],
            "hidden": [f"{shown_path(path)} ({store.name})" for path, store in hidden.items()]
            + [f"{file.found.source} ({file.found.store})" for file in files if file.treatment is Treatment.HIDDEN],
            "shown": [store.name for store in shown],
        }

    def _file(self, path: Path, reader: Reader, store: str) -> CredentialFile | None:
        if not (current := fingerprint(path)):
            return None
        known = self._read.get((path, reader))
        if not known or known[0] != current:
            known = self._read[path, reader] = current, read_file(path, reader, self.context, store)
        return known[1]


def _without_placeholders(claims: list[CredentialFile]) -> CredentialFile:
    secrets = [replace(secret, placeholder="") for file in claims for secret in file.found.secrets]
    return CredentialFile(replace(claims[0].found, secrets=secrets), claims[0].real, Treatment.HIDDEN)


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if os.path.exists(path)]


def _expand(entries: Iterable[tuple[Path, Reader]]) -> Iterator[tuple[Path, Reader]]:
    for path, reader in entries:
        if "*" not in str(path):
            yield path, reader
            continue
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        for name in sorted(glob.glob(pattern, include_hidden=True)):
            yield Path(name), reader


def _link_targets(directory: str | Path) -> list[str]:
    """Dotfile managers link each file of a directory into a repository."""
    try:
        with os.scandir(directory) as entries:
            return [os.path.realpath(entry) for entry in entries if entry.is_symlink() and entry.is_file()]
    except OSError:
        return []


def _may_hide(real: Path) -> bool:
    """Not /dev/null, which a history often links to, nor a directory that holds the home or the project."""
    if real.is_dir():
        return not (Path.home().resolve().is_relative_to(real) or Path.cwd().is_relative_to(real))
    return real.is_file()
