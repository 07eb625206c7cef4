"""Checks hashed passwords. A hash takes a tenth of a second, so it is made in a thread, and addresses take turns."""

import asyncio
import hashlib
import hmac
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import bcrypt

from dsh_egress.model.host import Address

_LONGEST_PASSWORD = 72  # bcrypt reads no more
_HASHING = ThreadPoolExecutor(1, "password")

_verified: dict[bytes, bytes] = {}
"""For each hash, the digest of the password that it was seen to accept."""
_turns: WeakValueDictionary[Address | None, asyncio.Lock] = WeakValueDictionary()


async def matches(password: bytes, hashed: bytes, address: Address | None) -> bool:
    digest = hashlib.sha256(hashed + password).digest()
    if hashed not in _verified and len(password) <= _LONGEST_PASSWORD:
        async with _turns.setdefault(address, asyncio.Lock()):
            loop = asyncio.get_running_loop()
            if hashed not in _verified and await loop.run_in_executor(_HASHING, bcrypt.checkpw, password, hashed):
                _verified[hashed] = digest
    return hmac.compare_digest(digest, _verified.get(hashed, b""))
