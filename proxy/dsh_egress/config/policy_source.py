"""One place that a layer may come from: a file, a shipped name or a signed URL."""

import contextlib
import os
import stat
from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from dsh_egress.config.lists import has_changed_lists, list_files, with_lists
from dsh_egress.config.network import Network, network_for
from dsh_egress.config.settings import Settings
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.policy.file import SHIPPED_NAMES, PolicyFile, read_policy
from dsh_egress.policy.layers import Layer, Role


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
    has_rejected: bool

    def poll(self, seconds: float = 0) -> None: ...

    def forget_download(self) -> None: ...


def read_lists(file: PolicyFile, settings: Settings, role: Role = Role.COMMAND_LINE) -> PolicyFile:
    def fetch(url: str) -> bytes:
        from dsh_egress.config.download import Downloader

        return Downloader(network_for(settings, Layer(role, file))).get_list(url)

    if role is Role.PROJECT and any(rule.list for rule in file.unusual_rules):
        raise UserError(f"{file.name}: a project's policy cannot name a `list`, since the command could change that")
    return with_lists(file, settings.state_dir, fetch)


class PolicySource:
    def __init__(self, role: Role, name: str, settings: Settings, tell: Callable[[str], None]) -> None:
        self.role, self._name, self._settings, self._tell = role, name, settings, tell
        self.path = None if "://" in name or name in SHIPPED_NAMES else Path(name).absolute()
        self.remote: Remote | None = None
        self._kept: PolicyFile | None = None
        self._keys: list[str] = []
        self._protected: dict[Path, tuple[int, int] | None] | None = None
        self._started = self._is_broken = False
        self._pointer: PolicyFile | None = None
        self._lists_seen: list[Fingerprint] = []
        self._lists_tried: list[Fingerprint] = []
        self._loaded = self._seen = self._fingerprints()
        if role is Role.COMMAND_LINE or self._seen != [_Unusual.ABSENT]:
            self._load()
        self._started = True

    @property
    def file(self) -> PolicyFile | None:
        return (self.remote and self.remote.file) or self._kept

    @property
    def layer(self) -> Layer | None:
        return Layer(self.role, self.file, pointer=self._pointer) if self.file else None

    @property
    def has_rejected(self) -> bool:
        """Its newest version is not the one in force."""
        return self._is_broken or (self.remote is not None and self.remote.has_rejected)

    def follow_only_within(self, directories: Sequence[Path]) -> None:
        """For `run`: a file that the command could write is read once."""
        self._protected = {directory: _identity(directory) for directory in directories}

    def refresh(self, force: bool) -> None:
        # A file must look the same twice running, so that half of a slow write is not taken for all of it.
        before, self._seen = self._seen, self._fingerprints()
        changed = self._seen != self._loaded and (force or self._seen == before)
        if changed or (force and self.file and self._seen != [_Unusual.PIPE]):
            self._loaded = self._seen
            if self._may_reload(self._files()):
                self._is_broken = True
                self._load()
                self._is_broken = False
            elif changed:
                self._tell(f"{self._name} has changed, but the command could have done that, so it is not read again")
        if self.remote:
            self.remote.poll(limits.POLICY_FETCH_SECONDS if force else 0)
        if self.file and has_changed_lists(self.file):
            self._reload_lists(self.file, force)

    def _reload_lists(self, file: PolicyFile, force: bool) -> None:
        paths = list(list_files(file).values())
        before, self._lists_seen = self._lists_seen, list(map(_fingerprint, paths))
        if self._lists_seen == self._lists_tried or not (force or self._lists_seen == before):
            return
        self._lists_tried = self._lists_seen
        if not self._may_reload(paths):
            self._tell(
                f"a list of {self._name} has changed, but the command could have done that, so it is not read again"
            )
            return
        self._is_broken = True
        self._kept = self._checked(read_lists(file, self._settings, self.role))
        if self.remote:
            self.remote.file = self._kept
        self._is_broken = False

    def _checked(self, file: PolicyFile) -> PolicyFile:
        for path in list_files(file).values() if self.role is Role.ORGANISATION else ():
            _check_owner(path)
        return file

    def _files(self) -> list[Path]:
        return [*filter(None, [self.path]), *(Path(key) for key in self._keys if "-----BEGIN" not in key)]

    def _fingerprints(self) -> list[Fingerprint]:
        return list(map(_fingerprint, self._files()))

    def _may_reload(self, files: list[Path]) -> bool:
        if self._protected is None:
            return True
        intact = [d.resolve() for d, identity in self._protected.items() if identity and identity == _identity(d)]
        return all(file.parent in self._protected and any(map(file.resolve().is_relative_to, intact)) for file in files)

    def _load(self) -> None:
        if "://" in self._name:
            self._follow(self._name, [str(key) for key in self._settings.policy_key])
            return
        if self.role is Role.ORGANISATION:
            _check_owner(Path(self._name))
        file = read_policy(self._name)
        if not (self.path and (source := file.document.source)):
            network_for(self._settings, Layer(self.role, file))
            self._kept = self._checked(read_lists(file, self._settings, self.role))
            self.remote = self._pointer = None
        elif self.role is Role.PROJECT:
            raise UserError(f"{file.where('source')}: a project's policy cannot have a `source`")
        else:
            self._pointer = file
            keys = [key if "-----BEGIN" in key else str(self.path.parent / key) for key in source.keys]
            self._follow(source.url, keys, source.audience)

    def _networks(self, signed: PolicyFile | None) -> list[Network]:
        """A revision that names a dead parent must not keep the next from arriving. So the user's own network is the
        last resort where no pointer names one, and before there is any revision, which may well permit it."""
        layers = [Layer(self.role, file, pointer=self._pointer) for file in (signed, self._pointer) if file]
        networks = [network_for(self._settings, layer) for layer in layers] or [network_for(self._settings, None)]
        if layers and not (signed and self._pointer):
            with contextlib.suppress(UserError):
                networks.append(network_for(self._settings, None))
        by_parent: dict[object, Network] = {}
        for network in networks:
            by_parent.setdefault((network.parent and network.parent.raw, network.more_roots), network)
        return list(by_parent.values())

    def _follow(self, url: str, keys: list[str], audience: str | None = None) -> None:
        """The new keys hold from now on, even if nothing is signed with them yet: the old ones may have leaked."""
        from dsh_egress.config.remote import RemotePolicy

        self._kept, self.remote, self._keys = self.file, None, keys
        own = self._loaded[:1] if self.path else []  # the file that names the URL counts as it was when read
        self._loaded = self._seen = own + self._fingerprints()[len(own) :]
        for key in self._files()[1:] if self.role is Role.ORGANISATION else ():
            _check_owner(key)
        self.remote = remote = RemotePolicy(url, keys, audience, self._settings.state_dir, self._networks, self._tell)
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
