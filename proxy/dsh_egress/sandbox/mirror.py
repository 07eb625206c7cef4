"""A private copy of a directory that holds credential files, kept in step with the real one in both directions.

A mount that masks one file is lost when that file is replaced by rename, and it stops tools from saving by
rename. So the command gets this copy in place of the whole directory. Subdirectories are passed through.

- A real value is never replaced by a placeholder or a marker, and a credential file is never deleted.
- The command owns the copy, so no link in it is ever followed.
- All state is on disk, so the next run can finish what a crash left undone.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import explain, say
from dsh_egress.model import limits
from dsh_egress.secrets import dsh_credentials
from dsh_egress.secrets.findings import shown_path
from dsh_egress.secrets.inventory import CredentialFile, Treatment
from dsh_egress.secrets.placeholders import is_placeholder
from dsh_egress.secrets.redaction import MARKER

_TEMPORARY = (".tmp", ".lock", ".new")
_SHARED_IN_PLACE = (".db", ".sqlite", ".sqlite3", "-wal", "-shm")


class Mirror:
    def __init__(self, real: Path, work: Path, visible: Collection[str] = (), secret: Collection[str] = ()) -> None:
        """`visible` are globs of the ordinary files to show, and `secret` those of the credential files."""
        self.real, self._visible, self._secret = real, visible, secret
        self.copy = work / "copy"
        self._base = work / "base"  # each file as both sides last agreed on it
        self._read_only = work / "read-only"  # has an entry for each file that holds placeholders
        self._inodes: dict[str, int] = {}
        self.passed_through: set[str] = set()
        if not work.exists():
            for directory in (self.copy, self._base, self._read_only):
                directory.mkdir(mode=0o700, parents=True)
            (work / "real").symlink_to(real)

    @classmethod
    def left_in(cls, work: Path) -> "Mirror":
        return cls(Path(os.readlink(work / "real")), work)

    def to_pass_through(self, sockets: Collection[Path]) -> list[os.DirEntry[str]]:
        """Entries that are too large or too live to copy, and that are not passed through yet."""
        with os.scandir(self.real) as entries:
            new = [entry for entry in entries if entry.name not in self.passed_through and not entry.is_symlink()]
        return [entry for entry in new if entry.is_dir() or Path(entry) in sockets or self._is_shared_in_place(entry)]

    def save(self, final: bool = False) -> None:
        """Carry the command's changes to the real directory."""
        for name in {*os.listdir(self.copy), *os.listdir(self._base)} - self.passed_through:
            try:
                self._save(name, final)
            except OSError as error:
                say(f"a change to {shown_path(self.real / name)} could not be saved: {explain(error)}")
                if final:
                    raise

    def show(self, files: Mapping[Path, CredentialFile], hidden: Collection[Path]) -> None:
        """Carry the host's changes to the copy. `files` are by real directory and name."""
        names = set(os.listdir(self.real)) if self.real.is_dir() else set()
        for name in (names | set(os.listdir(self._base))) - self.passed_through:
            path, file = self.real / name, files.get(self.real / name)
            with contextlib.suppress(OSError):  # the command may have put anything in its way
                if path in hidden or (file and file.treatment is Treatment.HIDDEN):
                    self._show(name, None)
                elif file and file.treatment is Treatment.SWAPPED:
                    self._show(name, file.copy, holds_placeholders=True)
                elif path.is_symlink():
                    (self.copy / name).symlink_to(os.readlink(path))
                elif not self._is_visible(name):
                    self._show(name, file.copy if file else None)
                else:
                    self._show(name, _read(path))

    def _is_visible(self, name: str) -> bool:
        """Not a credential file, nor a draft or backup of one."""
        if name.endswith(_TEMPORARY) or any(fnmatchcase(name, f"*{glob}*") for glob in self._secret):
            return False
        return any(fnmatchcase(name, glob) for glob in self._visible)

    def _is_shared_in_place(self, entry: os.DirEntry[str]) -> bool:
        if not (entry.is_file() and self._is_visible(entry.name)):
            return False
        return entry.name.endswith(_SHARED_IN_PLACE) or entry.stat().st_size > limits.CREDENTIAL_FILE_BYTES

    def _show(self, name: str, data: bytes | None, holds_placeholders: bool = False) -> None:
        base = _read(self._base / name)
        if data == base or _read(self.copy / name) != base:  # the second is a change that is yet to be saved
            return
        (self._read_only / name).touch() if holds_placeholders else (self._read_only / name).unlink(missing_ok=True)
        if data is None:
            (self.copy / name).unlink()
            (self._base / name).unlink()
            return
        mode = stat.S_IMODE((self.real / name).stat().st_mode)
        if holds_placeholders:
            mode = 0o600 if name == dsh_credentials.NAME else 0o400
        (self._base / name).write_bytes(data)
        self._replace_copy(name, data, mode)

    def _replace_copy(self, name: str, data: bytes, mode: int) -> None:
        draft = self.copy.with_name("draft")  # where the command cannot reach it
        draft.write_bytes(data)
        draft.chmod(mode)
        self._inodes[name] = draft.stat().st_ino
        draft.replace(self.copy / name)

    def _save(self, name: str, final: bool) -> None:
        copy, real = self.copy / name, self.real / name
        data, base = _read(copy), _read(self._base / name)
        if name.endswith(_TEMPORARY):
            return
        if data is None and base is None:
            if final:
                _move_new(copy, real)
        elif data == base:
            return
        elif name == dsh_credentials.NAME and data is not None:
            # A file that is rewritten in place may be half written, which would look like the removal of keys.
            if final or copy.lstat().st_ino != self._inodes.get(name):
                with locked(self.real):
                    dsh_credentials.save_changes(real, base or b"", data)
                (self._base / name).write_bytes(data)
        elif base is not None and ((self._read_only / name).exists() or _holds_a_stand_in(data)):
            say(f"{shown_path(real)} holds or would lose a secret, so the command's change to it is not kept")
            self._replace_copy(name, base, 0o600 if name == dsh_credentials.NAME else 0o400)
        elif data is None:
            real.unlink(missing_ok=True)
            (self._base / name).unlink()
        else:
            with locked(self.real):
                if base is None and os.path.lexists(real):  # a file that the command was not shown
                    real = _unused_name(real)
                    copy.unlink()
                else:
                    (self._base / name).write_bytes(data)
                write_atomically(real, data, stat.S_IMODE(copy.lstat().st_mode) if copy.exists() else 0o600)


def _read(path: Path) -> bytes | None:
    """None unless it is a regular file of a size that we copy."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size <= limits.CREDENTIAL_FILE_BYTES:
            return os.read(descriptor, status.st_size)
        return None
    finally:
        os.close(descriptor)


def _holds_a_stand_in(data: bytes | None) -> bool:
    text = (data or b"").decode(errors="replace")
    return is_placeholder(text) or MARKER.search(text) is not None


def _move_new(copy: Path, real: Path) -> None:
    """A directory, link or large file that the command made. Nothing is overwritten."""
    if copy.is_symlink():
        if not os.path.lexists(real):
            real.symlink_to(os.readlink(copy))
    elif copy.is_dir() and real.is_dir() and not real.is_symlink():
        for entry in copy.iterdir():
            _move_new(entry, real / entry.name)
    elif copy.is_dir() or (copy.is_file() and copy.stat().st_size):  # an empty file was a mount point
        shutil.move(copy, _unused_name(real))


def _unused_name(path: Path) -> Path:
    unused = path
    while os.path.lexists(unused):
        unused = unused.with_name(f"{unused.name}.from-run")
    if unused != path:
        say(f"{shown_path(path)} exists already, so the command's own is saved as {unused.name}")
    return unused
