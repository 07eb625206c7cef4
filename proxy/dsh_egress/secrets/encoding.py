"""Content-Encoding, undone in bounded pieces so that a decompression bomb costs no memory."""

import re
import zlib
from collections.abc import Callable, Iterator
from itertools import takewhile

import brotli
import zstandard

from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused

_PIECE = 1 << 17
_ZSTD_INPUT = 256  # zstandard cannot cap its output, and 4 bytes can stand for 128 KiB
_GZIP_OR_ZLIB = 47
_AWS_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9A-Fa-f]{1,12})(?:;[^\r\n]{0,400})?\r\n")
_LONGEST_AWS_LINE = 512
_MOST_CODINGS = 3
_MEMBER_COST = 4096  # starting a member is work even if it is empty, so it counts as this many bytes


class _Stage:
    finished = False
    members = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        raise NotImplementedError


class _Zlib(_Stage):
    def __init__(self, window_bits: int = _GZIP_OR_ZLIB) -> None:
        self._window_bits = window_bits
        self._stream = zlib.decompressobj(window_bits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == _PIECE and not self.finished):
            if self.finished:  # gzip allows several members, and zeros after the last
                if not (data := data.lstrip(b"\0")):
                    return
                self._stream = zlib.decompressobj(self._window_bits)
                self.members += 1
            piece = self._stream.decompress(data, _PIECE)
            self.finished = self._stream.eof
            data = self._stream.unused_data if self.finished else self._stream.unconsumed_tail
            yield piece


class _Deflate(_Zlib):
    """Some clients leave out zlib's header (RFC 9110, section 8.4.1.2)."""

    _begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        if not self._begun and data[0] & 0x0F not in (0x08, 0x0F):  # as in zlib's first byte, and in gzip's
            super().__init__(-zlib.MAX_WBITS)
        self._begun = True
        yield from super().feed(data)


class _AwsChunked(_Stage):
    """S3's own framing: a line with the size in hex, that many bytes, and after the last chunk some trailers."""

    def __init__(self) -> None:
        self._line = b""
        self._left = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, at, pieces = self._line + data, 0, []
        while at < len(data) and not self.finished:
            if self._left:
                pieces.append(data[at : at + self._left])
                at += len(pieces[-1])
                self._left -= len(pieces[-1])
            elif size := _AWS_CHUNK_SIZE.match(data, at):
                at, self._left = size.end(), int(size[1], 16)
                self.finished = not self._left
            elif len(data) - at > _LONGEST_AWS_LINE:
                raise Malformed("the body does not match its Content-Encoding")
            else:
                break
        self._line = b"" if self.finished else data[at:]
        yield b"".join(pieces)


class _Brotli(_Stage):
    def __init__(self) -> None:
        self._stream = brotli.Decompressor()

    def feed(self, data: bytes) -> Iterator[bytes]:
        while (piece := self._stream.process(data, output_buffer_limit=_PIECE)) or (
            not self._stream.can_accept_more_data()
        ):
            data = b""
            yield piece
        self.finished = self._stream.is_finished()


class _Zstd(_Stage):
    def __init__(self) -> None:
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=8 << 20)  # RFC 9659
        self._stream = self._decompressor.decompressobj()

    def feed(self, data: bytes) -> Iterator[bytes]:
        gathered = bytearray()
        for start in range(0, len(data), _ZSTD_INPUT):
            rest = data[start : start + _ZSTD_INPUT]
            while rest:
                if self.finished:
                    self._stream = self._decompressor.decompressobj()
                    self.members += 1
                gathered += self._stream.decompress(rest)
                self.finished = self._stream.eof
                rest = self._stream.unused_data
            if len(gathered) >= _PIECE:
                yield bytes(gathered)
                gathered.clear()
        yield bytes(gathered)


_STAGES: dict[str, Callable[[], _Stage]] = {
    "gzip": _Zlib,
    "x-gzip": _Zlib,
    "deflate": _Deflate,
    "aws-chunked": _AwsChunked,
    "br": _Brotli,
    "zstd": _Zstd,
}


class Decoder:
    """Decoding stops at a coding that we do not know."""

    def __init__(self, content_encoding: str, expansion: int = 0) -> None:
        """All stages together may make HELD_BODY_BYTES, and `expansion` more for each byte that is fed."""
        names = [name for name in map(str.strip, content_encoding.lower().split(",")) if name not in ("", "identity")]
        if len(names) > _MOST_CODINGS:
            raise Malformed("the body has too many content codings")
        names.sort(key=lambda name: name == "aws-chunked")  # it is outermost wherever it is listed
        self._stages = [_STAGES[name]() for name in takewhile(_STAGES.__contains__, reversed(names))]
        self._expansion, self._allowance = expansion, limits.HELD_BODY_BYTES

    def followed_by(self, content_encoding: str) -> "Decoder":
        """For the next part of the same body, which has only what is left of the allowance."""
        following = Decoder(content_encoding, self._expansion)
        following._allowance = self._allowance
        return following

    def __bool__(self) -> bool:
        return bool(self._stages)

    def feed(self, data: bytes | bytearray) -> Iterator[bytes]:
        """A piece may be empty, which lets the caller breathe."""
        self._allowance += self._expansion * len(data)
        try:
            yield from self._through(data, 0)
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise Malformed("the body does not match its Content-Encoding") from None

    def _through(self, data: bytes | bytearray, depth: int) -> Iterator[bytes]:
        for at in range(0, max(1, len(data)), _PIECE):
            part = bytes(data[at : at + _PIECE])
            if depth == len(self._stages) or not part:
                yield part
                continue
            for piece in self._stages[depth].feed(part):
                self._allowance -= len(piece)
                if self._allowance < _MEMBER_COST * sum(stage.members for stage in self._stages):
                    raise Refused.because(Reason.LIMIT_EXCEEDED, "The compressed body expands too far to be checked.")
                yield from self._through(piece, depth + 1)

    def finish(self) -> None:
        if not all(stage.finished for stage in self._stages):
            raise Malformed("the compressed body is cut short")
