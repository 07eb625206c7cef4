"""One request and its response, as each side of the proxy sees it, whatever the version of HTTP."""

from collections.abc import Callable
from typing import Protocol

from mitmproxy import http

from dsh_egress.http.messages import Fields
from dsh_egress.net.wire import Wire


class HeadTooLarge(Exception):
    pass


class Stream(Protocol):
    """Reading raises Malformed for broken framing, and OSError once the peer has gone."""

    @property
    def done(self) -> bool:
        """The peer's message has been read to its end."""

    def take(self) -> bytes:
        """The part of the peer's body that is already here."""

    async def read(self, seconds: float) -> bytes:
        """The next part of it, which may be empty."""

    async def drain(self) -> None:
        """Wait while the peer is slow to take what was sent."""

    def abort(self) -> None:
        """End the stream so that the peer cannot take what it has for complete."""

    def switch_protocols(self) -> Wire:
        """After a CONNECT or a 101: the bytes that follow."""


class ClientStream(Stream, Protocol):
    request: http.Request

    @property
    def is_gone(self) -> bool: ...

    def on_end(self, callback: Callable[[], object] | None) -> None:
        """Call this once the client sends no more, which may be at once."""

    def send_continue(self) -> None: ...

    def cut(self) -> None:
        """End an unfinished response. The client gets what was sent, and can tell that it is not all."""

    def send(self, head: http.Response | None, data: bytes, end: bool, trailers: Fields = ()) -> None:
        """Only HTTP/2 passes trailers on."""


class OriginStream(Stream, Protocol):
    answered: bool
    """Some byte of a response has come."""
    was_turned_away: bool
    """The origin has said that it did not act on the request."""
    trailers: Fields

    @property
    def has_ended(self) -> bool:
        """The origin sends no more."""

    @property
    def was_never_received(self) -> bool:
        """The origin has acknowledged no byte of the request."""

    def send(self, head: http.Request | None, data: bytes, end: bool) -> None: ...

    async def response(self, seconds: float) -> http.Response:
        """The final response's head."""
