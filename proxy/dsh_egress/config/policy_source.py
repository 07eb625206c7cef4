"""One place that a layer may come from: a file, a shipped name or a signed URL."""

import os
import stat
from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from dsh_egress.config.settings import Settings
from dsh_egress.messages import UserError, explain
from dsh_egress.policy.file import SHIPPED_NAMES, PolicyFile, read_policy
from dsh_egress.policy.layers import Role


class _Unusual(Enum):
    ABSENT = auto()
    UNREADABLE = auto()
    PIPE = auto()
    """It can be read only once."""


type Fingerprint = tuple[int, int, int] | _Unusual


class Remote(Protocol):
    """A signed policy at a URL. The real one, which is slow to load, is in remote.py."""

    file: PolicyFile | None
    confirmed_at: float

    def poll(self, wait: bool = False) -> None: ...

    def forget_download(self) -> None: ...


class PolicySource:
    def __init__(self, role: Role, name: str, settings: Settings, tell: Callable[[str], None]) -> None:
        self.role, self._name, self._settings, self._tell = role, name, settings, tell
        self.path = None if "://" in name or name in SHIPPED_NAMES else Path(name).absolute()
        self.remote: Remote | None = None
        self._kept: PolicyFile | None = None
        self._keys: list[str] = []
        self._protected: dict[Path, tuple[int, int] | None] | None = None
        self._started = False
        self._loaded = self._seen = self._fingerprints()
        if role is Role.COMMAND_LINE or self._seen != [_Unusual.ABSENT]:
            self._load()
        self._started = True

    @property
    def file(self) -> PolicyFile | None:
        return (self.remote and self.remote.file) or self._kept

    def follow_only_within(self, directories: Sequence[Path]) -> None:
        """For `run`: a file that the command could write is read once."""
        self._protected = {directory: _identity(directory) for directory in directories}

    def refresh(self, force: bool) -> None:
        # A file must look the same twice running, so that half of a slow write is not taken for all of it.
        before, self._seen = self._seen, self._fingerprints()
        changed = self._seen != self._loaded and (force or self._seen == before)
        if changed or (force and self.file and self._seen != [_Unusual.PIPE]):
            self._loaded = self._seen
            if self._may_reload():
                self._load()
            elif changed:
                self._tell(f"{self._name} has changed, but the command could have done that, so it is not read again")
        if self.remote:
            self.remote.poll(wait=force)

    def _files(self) -> list[Path]:
        return [*filter(None, [self.path]), *(Path(key) for key in self._keys if "-----BEGIN" not in key)]

    def _fingerprints(self) -> list[Fingerprint]:
        return list(map(_fingerprint, self._files()))

    def _may_reload(self) -> bool:
        if self._protected is None:
            return True
        intact = [d.resolve() for d, identity in self._protected.items() if identity and identity == _identity(d)]
        return all(
            file.parent in self._protected and any(map(file.resolve().is_relative_to, intact)) for file in self._files()
        )

    def _load(self) -> None:
        if "://" in self._name:
            self._follow(self._name, [str(key) for key in self._settings.policy_key])
            return
        if self.role is Role.ORGANISATION:
            _check_owner(Path(self._name))
        file = read_policy(self._name)
        if not (self.path and (source := file.document.source)):
            self.remote, self._kept = None, file
        elif self.role is Role.PROJECT:
            raise UserError(f"{file.where('source')}: a project's policy cannot have a `source`")
        else:
            self._follow(
                source.url, [key if "-----BEGIN" in key else str(self.path.parent / key) for key in source.keys]
            )

    def _follow(self, url: str, keys: list[str]) -> None:
        """The new keys hold from now on, even if nothing is signed with them yet: the old ones may have leaked."""
        from dsh_egress.config.remote import RemotePolicy

        self._kept, self.remote, self._keys = self.file, None, keys
        own = self._loaded[:1] if self.path else []  # the file that names the URL counts as it was when read
        self._loaded = self._seen = own + self._fingerprints()[len(own) :]
        for key in self._files()[1:] if self.role is Role.ORGANISATION else ():
            _check_owner(key)
        self.remote = remote = RemotePolicy(url, keys, self._settings, self._tell)
        if trouble := remote.start():
            raise UserError(
                trouble if self._started else f"{trouble} There is no earlier good copy, so nothing starts."
            )


def _fingerprint(path: Path) -> Fingerprint:
    """Links are followed, as a ConfigMap needs."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return _Unusual.UNREADABLE if path.is_symlink() else _Unusual.ABSENT
    except OSError:
        return _Unusual.UNREADABLE
    if stat.S_ISFIFO(status.st_mode):
        return _Unusual.PIPE
    return status.st_ino, status.st_size, status.st_ctime_ns


def _identity(directory: Path) -> tuple[int, int] | None:
    try:
        status = directory.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _check_owner(path: Path) -> None:
    try:
        for place in {path, path.parent, path.resolve().parent}:
            status = place.stat()
            if os.statvfs(place).f_flag & os.ST_RDONLY:
                continue  # a ConfigMap's directory has mode 777, on a read-only mount
            if status.st_mode & 0o022 or status.st_uid not in (0, os.geteuid()):
                raise UserError(
                    f"the organisation's policy cannot be trusted, because others can write to {place}. "
                    f"Run: sudo chown root {place} && sudo chmod go-w {place}"
                )
    except OSError as error:
        raise UserError(f"cannot read the organisation's policy: {explain(error)}") from None
