"""Scans a gRPC upload. A whole message is never held back, since its sender may be waiting for the answer."""

from collections.abc import Callable

from dsh_egress.http.grpc import MessageReader
from dsh_egress.model.host import Malformed
from dsh_egress.secrets.encoding import Decoder
from dsh_egress.secrets.upload import UploadScanner


class GrpcScanner:
    holds_by_chance = False

    def __init__(self, scanner_for: Callable[[str], UploadScanner], coding: str) -> None:
        self._messages, self._scanner, self._coding = MessageReader(), scanner_for(""), coding
        self._with_prefixes = scanner_for("")

    async def scan(self, data: bytes) -> None:
        await self.feed(data, False)

    async def feed(self, data: bytes, last: bool) -> bytes:
        await self._with_prefixes.scan(data)  # a secret could begin in a message's length
        parts: list[bytes] = []
        for piece in self._messages.feed(data):
            if piece.prefix:
                if piece.is_compressed and not Decoder(self._coding):
                    raise Malformed("a gRPC message is compressed in a way that cannot be checked: use gzip")
                self._scanner.begin_part(self._coding if piece.is_compressed else "")
            parts += piece.prefix, await self._scanner.feed(piece.data, piece.ends_message)
        if last and not self._messages.is_between_messages:
            raise Malformed("the last gRPC message is cut short")
        return b"".join(parts)

    def release(self) -> bytes:
        return b""
