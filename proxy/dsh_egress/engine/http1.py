"""mitmproxy's HTTP/1 layers, driven over a Wire. They do all the parsing and framing."""

import asyncio
import re
import time
from collections import deque
from typing import Any, cast

from mitmproxy import connection, http, options
from mitmproxy.net.http import http1
from mitmproxy.net.http.validate import validate_headers
from mitmproxy.proxy import commands, context, events

from dsh_egress.engine.borrowed import ReceiveHttp, layers, messages
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed

_OPTIONS = options.Options()
_BODY = messages.RequestData, messages.ResponseData
_SKIPPED = re.compile(rb"\r?\n|HTTP/1\.\d +1(?!01)\d\d\b")
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110, section 5.6.2
_UNSAFE = re.compile(rb"[\0\r\n]")


class TooLarge(Exception):
    pass


def response(status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> http.Response:
    return http.Response.make(status, body, headers or {})


def connect_request(authority: str, fields: list[tuple[bytes, bytes]]) -> http.Request:
    headers = http.Headers([(b"Host", authority.encode()), *fields])
    return http.Request("", 0, b"CONNECT", b"", authority.encode(), b"", b"HTTP/1.1", headers, b"", None, 0, 0)


class _Peer[Incoming: http.Message]:
    """One side of an HTTP/1 connection: a head, then `read` until `done`."""

    _layer: layers.Http1Connection
    _sends: tuple[Any, Any, Any]

    def __init__(self, wire: Wire, make: type[layers.Http1Server | layers.Http1Client]) -> None:
        self.wire = wire
        client = connection.Client(peername=("", 0), sockname=("", 0))
        self._layer = make(context.Context(client, _OPTIONS))
        self._received: deque[Any] = deque()
        self.done = True
        """The incoming message has been read to its end."""
        self.closing = False
        """The connection cannot carry another message."""
        self._run(events.Start())

    def send(self, head: http.Message | None, data: bytes, end: bool) -> None:
        """One write, however many parts."""
        stream = self._layer.stream_id or 1
        head_event, data_event, end_event = self._sends
        out = self._run(head_event(stream, head, False)) if head is not None else []
        if data:
            out += self._run(data_event(stream, data))
        if end:
            out += self._run(end_event(stream))
        self.wire.write(b"".join(out))

    def take(self) -> bytes:
        """The part of the body that is already here."""
        received, parts = self._received, []
        while received and not self.done:
            event = received[0]
            if isinstance(event, _BODY):
                parts.append(event.data)
            elif isinstance(event, messages.RequestEndOfMessage | messages.ResponseEndOfMessage):
                self.done = True
            elif parts:
                break
            elif self.wire.ended:
                raise ConnectionResetError
            else:
                raise Malformed("the body's framing is not valid")
            received.popleft()
        return b"".join(parts)

    async def read(self, seconds: float) -> bytes:
        while not self._received and not self.done:
            if not await self._feed(seconds) and not self._received:
                raise ConnectionResetError
        return self.take()

    def step_aside(self) -> Wire:
        """HTTP is over on this connection: give back what was read beyond it."""
        data = [event.data for event in self._received if hasattr(event, "data")]
        self.wire.unread(b"".join(data) + self._unparsed())
        return self.wire

    def _unparsed(self) -> bytes:
        return bytes(self._layer.buf.maybe_extract_at_most(len(self._layer.buf)) or b"")

    def _run(self, event: events.Event) -> list[bytes]:
        return [data for command in self._layer._handle_event(event) if (data := self._obey(command))]

    def _obey(self, command: commands.Command) -> bytes:
        """Returns what the command would have sent."""
        if type(command) is ReceiveHttp:
            self._received.append(command.event)
        elif type(command) is commands.SendData:
            return command.data
        elif isinstance(command, commands.CloseConnection):
            self.closing = True
        return b""

    async def _feed(self, seconds: float) -> bool:
        if len(self._layer.buf) > limits.HEAD_BYTES:
            raise TooLarge
        data = await self.wire.read(seconds)
        conn = self._layer.conn
        event = events.DataReceived(conn, data) if data else events.ConnectionClosed(conn)
        for count, command in enumerate(self._layer._handle_event(event), 1):
            self._obey(command)
            # Between two chunks the layer is at rest, so the other direction may use it meanwhile.
            if not count % limits.PIECES_PER_TURN and isinstance(self._received[-1], _BODY):
                await asyncio.sleep(0)
        return bool(data)

    def _checked(self, message: Incoming) -> Incoming:
        try:
            validate_headers(message)
        except ValueError:
            raise Malformed("the headers are not valid, or frame the body in two ways") from None
        self.done = False
        return message


class ClientPeer(_Peer[http.Request]):
    _sends = messages.ResponseHeaders, messages.ResponseData, messages.ResponseEndOfMessage

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire, layers.Http1Server)

    @property
    def has_request(self) -> bool:
        """When an upload ends after its answer, the next request may be parsed along with its last bytes."""
        return bool(self._received)

    async def request(self) -> http.Request:
        """The next request's head. Its first bytes have arrived."""
        deadline = time.monotonic() + limits.HEAD_SECONDS
        while not self._received:
            if self.closing:
                raise Malformed("the request line or a header is not valid HTTP")
            if not await self._feed(deadline - time.monotonic()):
                raise ConnectionResetError
        request = cast(http.Request, self._received.popleft().request)
        if self.closing and self._layer.state == self._layer.done:
            raise Malformed("the body's length is not valid")
        text = b"".join([request.data.path, *(name + value for name, value in request.data.headers.fields)])
        if len(text) > limits.HEAD_BYTES:
            raise TooLarge
        if not _TOKEN.fullmatch(request.data.method):
            raise Malformed("the method is not valid")
        if _UNSAFE.search(text):  # servers disagree about folded lines and bare CRs
            raise Malformed("the request holds a folded line or a control character")
        return self._checked(request)

    @staticmethod
    def whole(answer: http.Response, request: http.Request | None) -> bytes:
        """A last response, which may come at any point of a request."""
        head_only = request is not None and request.method == "HEAD"
        return bytes(http1.assemble_response_head(answer)) + (b"" if head_only else answer.raw_content or b"")

    async def _feed(self, seconds: float) -> bool:
        fed = await super()._feed(seconds)
        if self._layer.request_done and self._layer.buf:
            self.wire.unread(self._unparsed())  # a pipelined request waits its turn, under back-pressure
        return fed


class OriginPeer(_Peer[http.Response]):
    _sends = messages.RequestHeaders, messages.RequestData, messages.RequestEndOfMessage

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire, _FinalResponses)
        wire.duplex = True

    @property
    def reusable(self) -> bool:
        return self.done and not (self.closing or self.wire.ended or self.wire.buffered or self._layer.request)

    @property
    def answered(self) -> bool:
        return cast(_FinalResponses, self._layer).answered

    async def response(self, seconds: float) -> http.Response:
        layer = cast(_FinalResponses, self._layer)
        layer.answered, layer.skipped = False, 0
        while not self._received:
            if not await self._feed(seconds):
                raise ConnectionResetError
        event = self._received.popleft()
        if not isinstance(event, messages.ResponseHeaders):
            raise Malformed("the response is not valid HTTP")
        if event.response.status_code in (101, 204, 304):  # mitmproxy would end these with a stray chunk
            event.response.headers.pop("transfer-encoding", None)
        return self._checked(event.response)


class _FinalResponses(layers.Http1Client):
    """mitmproxy takes a 100 or 103 for the final response, and stalls on a blank line before one."""

    answered, skipped = False, 0

    def read_headers(self, event: events.ConnectionEvent) -> Any:
        if isinstance(event, events.DataReceived):
            self.answered = True
            while _SKIPPED.match(self.buf._data):
                if self.buf.maybe_extract_lines() is None:
                    return ()
                self.skipped += 1
                if self.skipped > limits.INTERIM_RESPONSES:
                    raise TooLarge
        return super().read_headers(event)
