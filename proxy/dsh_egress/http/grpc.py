"""What gRPC adds to HTTP/2: its status, and the frames around its messages."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from dsh_egress.http.messages import Fields
from dsh_egress.model.host import Malformed

PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAVAILABLE = 7, 8, 14
_PREFIX = 5


def is_grpc(headers: Mapping[bytes, bytes]) -> bool:
    """Not gRPC-Web, which any HTTP carries."""
    kind = headers.get(b"content-type", b"")
    return kind[:16].lower() == b"application/grpc" and kind[16:17] in (b"", b"+", b";")


def status_fields(code: int, message: str) -> Fields:
    return (b"grpc-status", b"%d" % code), (
        b"grpc-message",
        quote(message, safe=" !\"#$&'()*+,/:;<=>?@[]`{|}").encode(),
    )


class Piece(NamedTuple):
    prefix: bytes
    """Of the message that begins here, if one does."""
    data: bytes
    is_compressed: bool
    ends_message: bool


class MessageReader:
    def __init__(self) -> None:
        self._prefix = b""
        self._left, self._is_compressed = 0, False

    @property
    def is_between_messages(self) -> bool:
        return not (self._left or self._prefix)

    def feed(self, data: bytes) -> Iterator[Piece]:
        data, at = self._prefix + data, 0
        while at < len(data) and (self._left or len(data) - at >= _PREFIX):
            prefix = b"" if self._left else data[at : at + _PREFIX]
            if prefix:
                if prefix[0] > 1:
                    raise Malformed("the body is not made of gRPC messages")
                self._is_compressed, self._left = bool(prefix[0]), int.from_bytes(prefix[1:])
            part = data[at + len(prefix) : at + len(prefix) + self._left]
            at, self._left = at + len(prefix) + len(part), self._left - len(part)
            yield Piece(prefix, part, self._is_compressed, not self._left)
        self._prefix = data[at:]
