"""Reads the lists that a policy names. Each is compiled once, and its table is kept in the state directory."""

import contextlib
import hashlib
import io
import mmap
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dsh_egress.files import fingerprint, locked, write_atomically
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.policy.file import PolicyFile
from dsh_egress.policy.host_list import HostList, compile_list
from dsh_egress.policy.schema import Rule
from dsh_egress.processes import in_child

type Fetch = Callable[[str], bytes]

_SMALL_BYTES = 256 * limits.KIB
_UNUSED_SECONDS = 14 * 86400


def list_files(file: PolicyFile) -> dict[str, Path]:
    """Those that are not at a URL, by what the rules call them."""
    return {x.list: file.beside(x.list).absolute() for x in file.unusual_rules if x.list and "://" not in x.list}


def has_changed_lists(file: PolicyFile) -> bool:
    return any(file.lists[name].source != _version_of(path) for name, path in list_files(file).items())


def with_lists(file: PolicyFile, state_dir: Path, fetch: Fetch) -> PolicyFile:
    lists = {}
    for rule in file.unusual_rules:
        if rule.list:
            try:
                lists[rule.list] = _read(rule, list_files(file).get(rule.list), state_dir / "lists", fetch)
            except (OSError, UserError) as error:
                raise UserError(f"{file.name}: cannot use the list {_shown(rule)}: {explain(error)}") from None
    return replace(file, lists=lists) if lists else file


def _shown(rule: Rule) -> str:
    return (rule.list or "").partition("?")[0]  # a query may be secret


def _version_of(path: Path) -> str:
    return str(fingerprint(path))


def _read(rule: Rule, path: Path | None, cache: Path, fetch: Fetch) -> HostList:
    name, version = _shown(rule), _version_of(path) if path else rule.sha256
    stored = cache / hashlib.sha256(f"{name} {path or version}".encode()).hexdigest()
    if not (found := _stored(stored, version)):
        data = _read_file(path) if path else fetch(rule.list or "")
        digest = _require_digest(rule, hashlib.sha256(data).hexdigest())
        lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace")

        def compiled() -> bytes:
            return b"".join(compile_list(lines, len(data), name, digest, version))

        table = in_child(compiled) if len(data) > _SMALL_BYTES else compiled()  # so that no stream waits for it
        with contextlib.suppress(OSError), locked(cache):  # inside `run` it is read-only
            _remove_unused(cache)
            write_atomically(stored, table)
        found = _stored(stored, version) or HostList(table)
    _require_digest(rule, found.digest)
    if found.problems and not found.size:
        raise UserError(f"no line of it names a host ({found.problems[0]})")
    return found


def _require_digest(rule: Rule, digest: str) -> str:
    if rule.sha256 not in (None, digest):
        raise UserError(f"its SHA-256 is {digest}, and not what the policy says")
    return digest


def _read_file(path: Path) -> bytes:
    if path.stat().st_size > limits.LIST_BYTES or not path.is_file():
        raise UserError(f"it must be a file of up to {limits.LIST_BYTES >> 20} MiB")
    return path.read_bytes()


def _stored(path: Path, version: object) -> HostList | None:
    try:
        with path.open("rb") as file:
            found = HostList(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    except (OSError, ValueError, LookupError, TypeError):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return found if found.source == version else None


def _remove_unused(cache: Path) -> None:
    """A feed at a URL gets a new table with each revision."""
    tables = sorted(cache.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)
    for number, path in enumerate(tables):
        if number >= limits.LIST_TABLES or time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
            path.unlink()
