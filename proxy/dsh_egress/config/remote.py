"""A signed policy at a URL, and the last good copy of it in the state directory."""

import base64
import contextlib
import hashlib
import json
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from dsh_egress.config.download import Downloader, Unreachable
from dsh_egress.config.lists import with_lists
from dsh_egress.config.network import Network
from dsh_egress.config.settings import DEFAULT_STATE_DIR
from dsh_egress.config.signing import check_signable, is_signed, load_public_keys
from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import parse_url
from dsh_egress.policy.file import PolicyFile, parse_policy

type Networks = Callable[[PolicyFile | None], list[Network]]
"""Given the copy in use, the ways to reach the server, in the order to try them."""

_BEHIND_SECONDS = 600


@dataclass(frozen=True)
class _Copy:
    revision: int
    data: bytes
    signature: bytes
    etag: str | None = None


class RemotePolicy:
    def __init__(
        self,
        url: str,
        keys: Sequence[str],
        audience: str | None,
        state_dir: Path,
        networks: Networks,
        tell: Callable[[str], None],
    ) -> None:
        try:
            self._url = parse_url(url)
        except Malformed as error:
            raise UserError(f"the policy URL cannot be used: {error}") from None
        self._raw_url = url
        self.name = f"https://{self._url.host.authority(None if self._url.port == 443 else self._url.port)}"
        self.name += self._url.path  # a login or a query may be secret
        if not self._url.tls:
            raise UserError("a policy URL must start with https://")
        if not keys:
            raise UserError(f"{self.name} needs a key to verify it: give --policy-key PEM")
        self._keys = [key for text in keys for key in load_public_keys(text)]
        self._audience, self._state_dir, self._networks, self._tell = audience, state_dir, networks, tell
        self._store = state_dir / "policies" / f"{hashlib.sha256(self.name.encode()).hexdigest()}.json"
        self._behind = self._store.with_suffix(".behind")
        self._copy: _Copy | None = None
        self._download: Future[tuple[PolicyFile, _Copy] | None] | None = None
        self._downloader = Downloader(networks(None)[0])
        self._next_poll = 0.0
        self._trouble = ""
        self.file: PolicyFile | None = None
        self.has_rejected = False
        """What the server last sent was not taken."""
        self.confirmed_at = 0.0
        """When the server last vouched for the copy in use."""

    def start(self) -> str:
        """Returns what is wrong, if that leaves us with no policy.

        With a good copy it waits only a moment, unless starts have been too short to finish a download for some time.
        """
        self._load_stored()
        is_overdue = self._behind.exists() and time.time() - self._behind.stat().st_mtime > _BEHIND_SECONDS
        self.poll(limits.POLICY_START_SECONDS if self.file and not is_overdue else limits.DOWNLOAD_SECONDS)
        if self._download and not self._behind.exists():
            with contextlib.suppress(OSError):
                self._behind.touch()
        return "" if self.file else f"{self.name}: {self._trouble or 'the download took too long'}."

    def poll(self, seconds: float = 0) -> None:
        """Begin a download if one is due, or if we may wait for it, and take up a finished one."""
        if self._download is None:
            if not seconds and time.monotonic() < self._next_poll:
                return
            self._download = Future()
            threading.Thread(target=self._fetch_into, args=[self._download], daemon=True).start()
        download, deadline = self._download, time.monotonic() + seconds
        while not (download.done() or self._downloader.has_stalled):
            if time.monotonic() >= deadline:
                return
            wait([download], 0.1)
        self._download = None
        try:
            if not download.done():
                raise Unreachable(f"no answer within {limits.POLICY_FETCH_SECONDS} s")
            if result := download.result():
                self._accept(*result)
            self.confirmed_at, self._trouble, self.has_rejected = time.time(), "", False
        except (UserError, OSError) as error:
            if self.file and explain(error) != self._trouble:
                self._tell(f"{self.name}: {explain(error)}. Keeping revision {self.file.document.revision}.")
            self._trouble = explain(error)
            self.has_rejected = self.has_rejected or not isinstance(error, Unreachable)
        self._next_poll = time.monotonic() + self._networks(self.file)[0].policy_poll * random.uniform(0.8, 1.2)
        with contextlib.suppress(OSError):
            self._behind.unlink()

    def forget_download(self) -> None:
        self._download = None

    def _fetch_into(self, result: Future[tuple[PolicyFile, _Copy] | None]) -> None:
        try:
            *others, last = self._networks(self.file)
            for network in others:
                with contextlib.suppress(Unreachable):
                    return result.set_result(self._fetch(network))
            result.set_result(self._fetch(last))
        except Exception as error:
            result.set_exception(error)

    def _fetch(self, network: Network) -> tuple[PolicyFile, _Copy] | None:
        """None if the copy in use is current. Without an ETag, its signature tells."""
        web, copy = Downloader(network), self._copy
        self._downloader, (path, mark, query) = web, self._raw_url.partition("?")

        def signature() -> bytes:
            return web.get(f"{path}.sig{mark}{query}", "its signature", limits.MIB)[0] or b""

        if copy and not copy.etag and signature() == copy.signature:
            return None
        data, etag = web.get(self._raw_url, "the policy", limits.POLICY_BYTES, copy.etag if copy else None)
        if data is None:
            return None
        file = self._verified(data, signed := signature())
        return file, _Copy(check_signable(file), data, signed, etag)

    def _verified(self, data: bytes, signature: bytes) -> PolicyFile:
        if not is_signed(data, signature, self._keys):
            raise UserError("the signature does not match any trusted key")
        file = parse_policy(data, self.name)
        check_signable(file)
        self._check_audience(file.document.audience)
        self._networks(file)[0].require_roots()  # so a parent, name server or root that cannot be used is rejected
        return with_lists(file, self._state_dir, self._downloader.get_list)

    def _check_audience(self, audience: tuple[str, ...]) -> None:
        """Once a copy has named us, one that names nobody may be another team's too."""
        ours = self._audience or self.name
        is_needed = audience or self._audience or (self.file and self.file.document.audience)
        if is_needed and ours.casefold() not in map(str.casefold, audience):
            raise UserError(f"its `audience` is {', '.join(audience) or 'not named'}, and ours is {ours}")

    def _accept(self, file: PolicyFile, copy: _Copy) -> None:
        with locked(self._store.parent):
            # The stored mark counts even when its key has been retired: rotation must not open a rollback.
            stored = _read_store(self._store)
            usual = DEFAULT_STATE_DIR / "policies" / self._store.name  # nor must --state-dir
            for seen in filter(None, [stored, _read_store(usual) if os.access(usual, os.R_OK) else None, self._copy]):
                if copy.revision < seen.revision:
                    raise UserError(
                        f"revision {copy.revision} is lower than {seen.revision}, which was already in force"
                    )
                if copy.revision == seen.revision and copy.data != seen.data:
                    raise UserError(f"revision {copy.revision} was seen before with other contents")
            if stored != copy:
                texts = {"policy": base64.b64encode(copy.data).decode(), "signature": copy.signature.decode("latin-1")}
                document = {"format": 1, "revision": copy.revision, "etag": copy.etag} | texts
                write_atomically(self._store, json.dumps(document).encode())
        if not self.file or self.file.digest != file.digest:
            self.file = file
        self._copy = copy

    def _load_stored(self) -> None:
        try:
            if stored := _read_store(self._store):
                self.file, self._copy = self._verified(stored.data, stored.signature), stored
                self.confirmed_at = self._store.stat().st_mtime
        except UserError as error:
            self._tell(f"the stored copy of {self.name} is not used: {error}")


def _read_store(path: Path) -> _Copy | None:
    try:
        stored = json.loads(path.read_bytes())
        data, signature = base64.b64decode(stored["policy"]), stored["signature"].encode("latin-1")
        return _Copy(int(stored["revision"]), data, signature, stored.get("etag"))
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, so a rollback cannot be ruled out; delete it to start afresh") from None
