"""Finds the layers, and keeps the effective policy current. A bad change never replaces a good policy."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dsh_egress.messages import UserError, explain, say
from dsh_egress.policy.file import SHIPPED_NAMES, PolicyFile, read_policy
from dsh_egress.policy.layers import Layer, Policy, Role
from dsh_egress.settings import Settings, flag_of, user_policy_path

if TYPE_CHECKING:
    from dsh_egress.policy.remote import RemotePolicy

ORGANISATION_POLICY = Path("/etc/dsh-egress/policy.yaml")
PROJECT_POLICY = ".dsh-egress.yaml"
EXPIRY_WARNING_SECONDS = 7 * 86400


class Slot:
    """One place that a layer may come from."""

    def __init__(self, role: Role, name: str, settings: Settings, tell: Callable[[str], None]) -> None:
        self.role, self._settings, self._tell = role, settings, tell
        self._name = name
        self.path = None if "://" in name or name in SHIPPED_NAMES else Path(name).absolute()
        self.watched = self.path is not None
        self.remote: RemotePolicy | None = None
        self._local: PolicyFile | None = None
        self._anchor: tuple[int, int] | None = None
        self._seen = self._loaded = self._fingerprint()
        if "://" in name:
            self._follow(name, [str(key) for key in settings.policy_key])
        elif role is Role.COMMAND_LINE or self._loaded is not None:
            self._load()

    @property
    def file(self) -> PolicyFile | None:
        return self.remote.file if self.remote else self._local

    def watch_only_within(self, directories: Sequence[Path]) -> None:
        """For `run`: a file that the command could write is read once."""
        if self.path and self.path.parent in directories:
            self._anchor = _identity(self.path)
        self.watched = self.watched and self._anchor is not None

    def moved(self) -> bool:
        """Whether the file now lies somewhere other than the directory that was protected."""
        return self.path is not None and self._anchor is not None and self._anchor != _identity(self.path)

    def refresh(self, force: bool) -> None:
        if self.watched and self.moved():
            self.watched = False
            raise UserError(f"{self._name} was moved or linked elsewhere, so it is not read again.")
        if self.watched:
            # A file must look the same twice running, so that half of a slow write is not taken for all of it.
            before, self._seen = self._seen, self._fingerprint()
            if (force and (self._seen or self.file)) or before == self._seen != self._loaded:
                self._loaded = self._seen
                self._load()
        if self.remote:
            self.remote.poll(wait=force)

    def _fingerprint(self) -> tuple[int, ...] | None:
        """None only when the file is surely absent. Links are followed, as a ConfigMap needs."""
        if self.path is None:
            return None
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return (0,) if self.path.is_symlink() else None
        except OSError as error:
            return (error.errno or 0,)
        self.watched = self.watched and self.path.is_file()  # a pipe can be read only once
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _load(self) -> None:
        if self.role is Role.ORGANISATION:
            _check_owner(Path(self._name))
        file = read_policy(self._name)
        if (source := file.document.source) and self.path:
            if self.role is Role.PROJECT:
                raise UserError(f"{file.where('source')}: a project's policy cannot have a `source`")
            keys = [key if "-----BEGIN" in key else str(self.path.parent / key) for key in source.keys]
            for key in keys:
                if self.role is Role.ORGANISATION and "-----BEGIN" not in key:
                    _check_owner(Path(key))
            self._follow(source.url, keys)
        else:
            self.remote, self._local = None, file

    def _follow(self, url: str, keys: list[str]) -> None:
        from dsh_egress.policy.remote import RemotePolicy

        remote = RemotePolicy(url, keys, self._settings, self._tell)
        remote.start()
        self.remote = remote


class Sources:
    def __init__(self, settings: Settings, tell: Callable[[str], None] = say) -> None:
        self.tell = tell
        self._settings = settings
        self._told: set[str] = set()
        places = [
            (Role.ORGANISATION, str(ORGANISATION_POLICY)),
            *((Role.COMMAND_LINE, name) for name in settings.policy),
            (Role.USER, str(user_policy_path())),
            (Role.PROJECT, PROJECT_POLICY),
        ]
        self.slots = [Slot(role, name, settings, lambda text: self.tell(text)) for role, name in places]
        self._layers = self._present()
        self.policy = self._combine()
        self._loaded_at = time.time()
        self._warn()

    @property
    def confirmed_at(self) -> float:
        """When a policy server last vouched for the policy, or else when it was loaded."""
        return min((slot.remote.confirmed_at for slot in self.slots if slot.remote), default=self._loaded_at)

    def refresh(self, force: bool = False) -> Policy:
        for slot in self.slots:
            try:
                slot.refresh(force)
            except UserError as error:
                self.tell(f"{error}\nThe last good policy stays in force.")
        layers = self._present()
        if [x.file.digest for x in layers] != [x.file.digest for x in self._layers]:
            self._layers = layers
            try:
                self.policy = self._combine()
            except UserError as error:
                # The new policy wins over a setting that it no longer permits; see `permits`.
                self.policy = Policy(layers)
                self.tell(str(error))
            self._loaded_at = time.time()
            revision = self.policy.base.file.document.revision
            self.tell(f"policy {self.policy.digest} is in force" + (f" (revision {revision})" if revision else ""))
        self._warn()
        return self.policy

    def settle(self) -> None:
        """Before a fork: a download's thread would not survive it."""
        for slot in self.slots:
            if slot.remote:
                slot.remote.forget_download()

    def _present(self) -> list[Layer]:
        return [Layer(slot.role, slot.file) for slot in self.slots if slot.file]

    def _combine(self) -> Policy:
        policy = Policy(self._layers)
        for name in ("fake_ip", "parent_resolves"):
            if getattr(self._settings, name):
                require_permit(policy, name)
        return policy

    def _warn(self) -> None:
        notices = list(self.policy.ignored_grants()) if self.policy.digest not in self._told else []
        self._told.add(self.policy.digest)
        if self.policy.expiry:
            moment, layer = self.policy.expiry
            left = moment.timestamp() - time.time()
            when = f"{moment:%Y-%m-%d %H:%M %Z}"
            if left <= 0:
                notices.append(f"{layer.file.name} expired on {when}: all traffic is refused until it is renewed")
            elif left < EXPIRY_WARNING_SECONDS:
                notices.append(f"{layer.file.name} expires on {when}; from then on all traffic is refused")
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                self.tell(notice)


def permits(policy: Policy, setting: str) -> bool:
    """A setting that weakens a check is the user's choice, unless there is an organisation's policy."""
    return policy.base.role is not Role.ORGANISATION or setting in policy.base.file.document.permit


def require_permit(policy: Policy, setting: str) -> None:
    if not permits(policy, setting):
        raise UserError(
            f"{flag_of(setting)} would loosen the organisation's policy. "
            f"Its owner can add `permit: [{setting}]` to {policy.base.file.name}."
        )


def _identity(path: Path) -> tuple[int, int] | None:
    """That of the file's directory, unless the file is a link that leads out of it."""
    try:
        status = path.parent.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if path.resolve().is_relative_to(path.parent.resolve()) else None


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
