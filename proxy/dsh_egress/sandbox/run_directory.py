"""One run's private directory, under `runs` in the state directory. The command cannot see into it."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from dsh_egress.files import locked
from dsh_egress.messages import explain, say
from dsh_egress.sandbox.mirror import Mirror
from dsh_egress.secrets.inventory import Inventory

RUNS = "runs"
_DSH_DIRECTORIES = ("profiles", "sessions", "storages", "attachments")


class RunDirectory:
    def __init__(self, state_dir: Path) -> None:
        """It stays locked while any process of this run lives. One that is not locked was left by a crash."""
        runs = state_dir.resolve() / RUNS
        with locked(runs):
            for left in runs.iterdir():
                _recover(left)
            self.path = Path(tempfile.mkdtemp(prefix="", dir=runs))
            self.descriptor = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)

    def mirrors(self, inventory: Inventory) -> list[Mirror]:
        """One for each credential directory that exists. DSH's is made first, since DSH saves keys into it."""
        found: dict[Path, Mirror] = {}
        for store in inventory.guarded:
            for directory, visible in store.directories.items():
                if store.name == "dsh":
                    _make_dsh_home(directory)
                real = directory.resolve()
                if real.is_dir() and real not in found and not Path.home().resolve().is_relative_to(real):
                    secret = [path.name for path in store.swapped if path.parent == directory]
                    found[real] = Mirror(real, self.path / f"mirror-{len(found)}", visible, secret)
        return list(found.values())

    def remove(self) -> None:
        _finish(self.path)


def _make_dsh_home(home: Path) -> None:
    """Sessions then go straight to the real directory, and not by way of the copy."""
    try:
        for directory in (home, *(home / name for name in _DSH_DIRECTORIES)):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # DSH cannot write there either


def _recover(left: Path) -> None:
    try:
        descriptor = os.open(left, os.O_RDONLY)
    except FileNotFoundError:
        return  # its run has just ended
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _finish(left)
    except BlockingIOError:
        return
    finally:
        os.close(descriptor)


def _finish(directory: Path) -> None:
    try:
        for work in directory.glob("mirror-*/real"):
            Mirror.left_in(work.parent).save(final=True)
    except OSError as error:
        say(f"what a command saved is kept in {directory}, since it cannot be moved to its place: {explain(error)}")
        return
    shutil.rmtree(directory, ignore_errors=True)
