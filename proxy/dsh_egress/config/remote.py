"""A signed policy at a URL, and the last good copy of it in the state directory."""

import base64
import hashlib
import json
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import httpx

from dsh_egress.config.settings import DEFAULT_STATE_DIR, Settings
from dsh_egress.config.signing import check_signable, is_signed, load_public_keys
from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import parse_url
from dsh_egress.net.roots import read_roots
from dsh_egress.net.tls import client_context
from dsh_egress.policy.file import PolicyFile, parse_policy

type Download = tuple[bytes, bytes, str | None]  # policy, signature, ETag


class RemotePolicy:
    def __init__(self, url: str, keys: Sequence[str], settings: Settings, tell: Callable[[str], None]) -> None:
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
        self._settings = settings
        self._tell = tell
        self._store = settings.state_dir / "policies" / f"{hashlib.sha256(self.name.encode()).hexdigest()}.json"
        self._etag: str | None = None
        self._download: Future[Download | None] | None = None
        self._next_poll = 0.0
        self._trouble = ""
        self.file: PolicyFile | None = None
        self.confirmed_at = 0.0
        """When the server last vouched for the copy in use."""

    def start(self) -> str:
        """Returns what is wrong, if that leaves us with no policy."""
        self._load_stored()
        self.poll(wait=True)
        return "" if self.file else f"{self.name}: {self._trouble}."

    def poll(self, wait: bool = False) -> None:
        """Begin a download if one is due, and take up a finished one. Without `wait` it never blocks."""
        if self._download is None:
            if not wait and time.monotonic() < self._next_poll:
                return
            self._download = Future()
            # A thread, since neither a name lookup nor a trickling server honours httpx's timeout.
            threading.Thread(target=self._fetch_into, args=[self._download], daemon=True).start()
            self._deadline = time.monotonic() + limits.POLICY_FETCH_SECONDS
        if not (wait or self._download.done() or time.monotonic() > self._deadline):
            return
        download, self._download = self._download, None
        self._next_poll = time.monotonic() + self._settings.policy_poll * random.uniform(0.8, 1.2)
        try:
            if result := download.result(max(0, self._deadline - time.monotonic())):
                self._accept(*result)
            self.confirmed_at, self._trouble = time.time(), ""
        except (UserError, OSError, httpx.HTTPError) as error:
            slow = isinstance(error, TimeoutError | httpx.TimeoutException)
            trouble = f"no answer within {limits.POLICY_FETCH_SECONDS} s" if slow else explain(error)
            if self.file and trouble != self._trouble:
                self._tell(f"{self.name}: {trouble}. Keeping revision {self.file.document.revision}.")
            self._trouble = trouble

    def forget_download(self) -> None:
        self._download = None

    def _fetch_into(self, result: Future[Download | None]) -> None:
        try:
            result.set_result(self._fetch())
        except Exception as error:
            result.set_exception(error)

    def _fetch(self) -> Download | None:
        parent = self._settings.parent()
        proxy = parent.raw if parent and parent.carries(self._url.host, self._url.port) else None
        tls = client_context(read_roots(self._settings.trust))
        seconds = limits.POLICY_FETCH_SECONDS
        with httpx.Client(verify=tls, proxy=proxy, trust_env=False, timeout=seconds, follow_redirects=True) as web:
            body, etag = _get(web, self._raw_url, self._etag, "the policy")
            if body is None:
                return None
            path, mark, query = self._raw_url.partition("?")
            return body, _get(web, f"{path}.sig{mark}{query}", None, "its signature")[0] or b"", etag

    def _verified(self, data: bytes, signature: bytes) -> PolicyFile:
        if not is_signed(data, signature, self._keys):
            raise UserError("the signature does not match any trusted key")
        file = parse_policy(data, self.name)
        check_signable(file)
        return file

    def _accept(self, data: bytes, signature: bytes, etag: str | None) -> None:
        file = self._verified(data, signature)
        revision = check_signable(file)
        with locked(self._store.parent):
            # The stored mark counts even when its key has been retired: rotation must not open a rollback.
            stored = _read_store(self._store)
            usual = DEFAULT_STATE_DIR / "policies" / self._store.name  # nor must --state-dir
            copies = [stored, _read_store(usual) if os.access(usual, os.R_OK) else None]
            marks = [(copy[0], hashlib.sha256(copy[1]).hexdigest()) for copy in copies if copy]
            marks += [(check_signable(self.file), self.file.digest)] if self.file else []
            for seen, digest in marks:
                if revision < seen:
                    raise UserError(f"revision {revision} is lower than {seen}, which was already in force")
                if revision == seen and digest != file.digest:
                    raise UserError(f"revision {revision} was seen before with other contents")
            if stored != (revision, data, signature):
                texts = {"policy": base64.b64encode(data).decode(), "signature": signature.decode("latin-1")}
                write_atomically(self._store, json.dumps({"format": 1, "revision": revision} | texts).encode())
        if not self.file or self.file.digest != file.digest:
            self.file = file
        self._etag = etag

    def _load_stored(self) -> None:
        try:
            if stored := _read_store(self._store):
                self.file = self._verified(*stored[1:])
                self.confirmed_at = self._store.stat().st_mtime
        except UserError as error:
            self._tell(f"the stored copy of {self.name} is not used: {error}")


def _read_store(path: Path) -> tuple[int, bytes, bytes] | None:
    try:
        stored = json.loads(path.read_bytes())
        return (int(stored["revision"]), base64.b64decode(stored["policy"]), stored["signature"].encode("latin-1"))
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, so a rollback cannot be ruled out; delete it to start afresh") from None


def _get(web: httpx.Client, url: str, etag: str | None, what: str) -> tuple[bytes | None, str | None]:
    headers = {"Accept-Encoding": "identity"} | ({"If-None-Match": etag} if etag else {})
    deadline = time.monotonic() + limits.POLICY_FETCH_SECONDS
    with web.stream("GET", url, headers=headers) as response:
        if etag and response.status_code == 304:
            return None, etag
        if response.status_code != 200:
            raise UserError(f"the server answered {response.status_code} for {what}")
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > limits.POLICY_BYTES:
                raise UserError(f"{what} is larger than {limits.POLICY_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise TimeoutError
        return bytes(body), response.headers.get("ETag")
