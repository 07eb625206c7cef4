"""Scans an upload as it streams, and lets go only of bytes that are known to hold no part of a secret."""

from collections.abc import Callable
from typing import Protocol

from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.secrets.encoding import Decoder
from dsh_egress.secrets.secret import Secret
from dsh_egress.secrets.tripwire import Exempt, Tripwire
from dsh_egress.turns import SLICE, Turn

_CODING_LAG = 256 * limits.KIB  # a decoder may say nothing until a block ends; zstd's are up to 128 KiB
_BULK = 16 * limits.KIB
_CHANCE = 4  # nearly any text ends in a character or three that some secret starts with


class Scanner(Protocol):
    holds_by_chance: bool

    async def scan(self, data: bytes) -> None: ...

    async def feed(self, data: bytes, last: bool) -> bytes: ...

    def release(self) -> bytes: ...


class UploadScanner:
    def __init__(
        self, tripwire: Tripwire, content_encoding: str, exempt: Exempt | None, refusal: Callable[[Secret], Exception]
    ) -> None:
        self._tripwire, self._exempt, self._refusal = tripwire, exempt, refusal
        self._decoder = Decoder(content_encoding, limits.EXPANSION)
        self._sent_tail = self._decoded_tail = self._held = b""
        self.holds_by_chance = False
        """Some of what is held back may mean nothing, and can go if the client pauses."""
        self._turn = Turn()

    def begin_part(self, content_encoding: str) -> None:
        """For a body whose parts are each coded by themselves. A secret is still found across two."""
        self._decoder = self._decoder.followed_by(content_encoding)

    async def scan(self, data: bytes) -> None:
        """Take the next bytes as sent. Raises the refusal if there is a secret so far."""
        self._sent_tail = await self._scan(self._sent_tail, data)  # a coding's own framing can carry text too
        try:
            for piece in self._decoder.feed(data) if self._decoder else ():
                self._decoded_tail = await self._scan(self._decoded_tail, piece)
        except Malformed:
            # Padding, or a label that is wrong. From here it is scanned as it would be with no label.
            self._decoder = self._decoder.followed_by("")

    async def feed(self, data: bytes, last: bool) -> bytes:
        """Scan the next bytes, and return those that may now leave."""
        await self.scan(data)
        self._held += data
        self.holds_by_chance = False
        if last:
            return self._all_but(0)
        if self._decoder:
            return self._all_but(_CODING_LAG)
        if len(data) >= _BULK:  # more is sure to follow, so a close look at its end can wait for a pause
            self.holds_by_chance = True
            return self._all_but(self._tripwire.reach)
        keep, characters = self._tripwire.unfinished(self._sent_tail)
        self.holds_by_chance = keep > 0 and characters < _CHANCE
        return self._all_but(keep)

    def release(self) -> bytes:
        """What may leave now that the client has paused."""
        keep, characters = self._tripwire.unfinished(self._sent_tail)
        self.holds_by_chance = False
        return self._all_but(keep if characters >= _CHANCE else 0)

    def _all_but(self, keep: int) -> bytes:
        cut = max(0, len(self._held) - keep)
        data, self._held = self._held[:cut], self._held[cut:]
        return data

    async def _scan(self, tail: bytes, data: bytes) -> bytes:
        """Returns the end of the text, to go before what comes next."""
        for at in range(0, max(1, len(data)), SLICE):
            await self._turn.before(len(data))
            text = tail + data[at : at + SLICE]
            if secret := self._tripwire.secret_in(text, self._exempt):
                raise self._refusal(secret)
            tail = text[-self._tripwire.reach :]
        return tail
