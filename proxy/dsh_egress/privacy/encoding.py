"""Content-Encoding, undone in bounded pieces so that a decompression bomb costs no memory."""

import zlib
from collections.abc import Callable, Iterator

import brotli
import zstandard

from dsh_egress.destination.host import Malformed

_PIECE = 1 << 20
_ZSTD_INPUT = 256  # zstandard cannot cap its output, and 4 bytes can stand for 128 KiB
_MOST_CODINGS = 3


class _Stage:
    finished = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        raise NotImplementedError


class _Zlib(_Stage):
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(47)  # gzip or zlib, by its header

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == _PIECE and not self.finished):
            if self.finished:  # gzip allows several members
                self._stream = zlib.decompressobj(47)
            piece = self._stream.decompress(data, _PIECE)
            self.finished = self._stream.eof
            data = self._stream.unused_data if self.finished else self._stream.unconsumed_tail
            yield piece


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
        self._stream = zstandard.ZstdDecompressor().decompressobj()

    def feed(self, data: bytes) -> Iterator[bytes]:
        gathered = bytearray()
        for start in range(0, len(data), _ZSTD_INPUT):
            rest = data[start : start + _ZSTD_INPUT]
            while rest:
                if self.finished:
                    self._stream = zstandard.ZstdDecompressor().decompressobj()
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
    "deflate": _Zlib,
    "br": _Brotli,
    "zstd": _Zstd,
}


class Decoder:
    """A coding that we do not know, such as aws-chunked, is left as it is."""

    def __init__(self, content_encoding: str) -> None:
        names = [name.strip() for name in reversed(content_encoding.lower().split(","))]
        if len(names) > _MOST_CODINGS:
            raise Malformed("the body has too many content codings")
        self._stages = [_STAGES[name]() for name in names if name in _STAGES]

    def __bool__(self) -> bool:
        return bool(self._stages)

    def feed(self, data: bytes, depth: int = 0) -> Iterator[bytes]:
        if depth == len(self._stages):
            yield data
            return
        try:
            for piece in self._stages[depth].feed(data):
                if piece:
                    yield from self.feed(piece, depth + 1)
                else:
                    yield piece  # lets the caller breathe while an outer coding is all padding
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise Malformed("the body does not match its Content-Encoding") from None

    def finish(self) -> None:
        if not all(stage.finished for stage in self._stages):
            raise Malformed("the compressed body is cut short")
