"""Tokens that an origin itself handed out, as in a signed redirect. Sending one back is no leak."""

import hashlib

from dsh_egress.model.host import Host

_MOST = 4096


class Issued:
    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, Host], None] = {}

    def add(self, token: bytes, host: Host) -> None:
        if len(self._seen) >= _MOST:
            del self._seen[next(iter(self._seen))]
        self._seen[hashlib.sha256(token).digest(), host] = None

    def was_for(self, token: bytes, host: Host) -> bool:
        return (hashlib.sha256(token).digest(), host) in self._seen
