"""The client's side of HTTP/1, as a layer for mitmproxy.

Its own has no cap on a head or on what waits behind a request, hangs on trailers, and takes framing that we refuse.
"""

import time
from ipaddress import ip_address

from mitmproxy import http
from mitmproxy.proxy import commands, context, events, layer
from mitmproxy.proxy.layers import http as layers

from dsh_egress.guard import targets
from dsh_egress.http import heads
from dsh_egress.http.bodies import BodyReader, frame
from dsh_egress.http.messages import by_name
from dsh_egress.mitm.session import Session
from dsh_egress.mitm.waiting import wait_for
from dsh_egress.model import limits

type Commands = layer.CommandGenerator[None]

_WAITING_BYTES = 256 * limits.KIB  # sent behind a request that has not been answered
_TICK_SECONDS = 1
_LINGER_TICK_SECONDS = 0.25


class ClientSide(layers.HttpConnection):
    def __init__(self, context: context.Context, session: Session) -> None:
        super().__init__(context, context.client)
        self._session, self._is_inner = session, session.tunnel is not None
        self._head = heads.HeadReader()
        self._body: BodyReader | None = None
        self._request: http.Request | None = None
        self._stream_id = 1
        self._waiting = bytearray()
        self._received = 0
        self._deadline: float | None = None
        self._is_ticking = self._has_heard = self._has_ended = self._is_answering = False
        self._sends_chunks = self._has_body = self._closes = self._switches = False
        self._mode = "http"
        """Or "tunnel" after a CONNECT or a 101, "linger" after our last answer, and "closed"."""

    def take_waiting(self) -> bytes:
        data = bytes(self._waiting)
        self._waiting.clear()
        if len(data) > _WAITING_BYTES and self._session.transport:
            self._session.transport.resume_reading()
        return data

    def _handle_event(self, event: events.Event) -> Commands:
        if self._mode == "closed":
            return
        if isinstance(event, layers.HttpEvent):
            yield from self._send(event)
        elif isinstance(event, events.DataReceived):
            yield from self._receive(event.data)
        elif isinstance(event, events.Wakeup):
            yield from self._tick()
        elif isinstance(event, events.ConnectionClosed) and self._mode == "tunnel":
            yield layers.ReceiveHttp(layers.RequestEndOfMessage(self._stream_id))
        elif isinstance(event, events.ConnectionClosed):
            yield from self._on_client_end()

    def _on_client_end(self) -> Commands:
        """A client that has only closed its sending side may still want the answer, if that comes soon."""
        if self._request and self._body and self._body.done and not self._is_answering:
            self._closes = self._has_ended = True
            yield from self._set_deadline(time.monotonic() + limits.HEAD_SECONDS)
        else:
            yield from self._close()

    def _receive(self, data: bytes) -> Commands:
        self._has_heard = True
        if self._mode == "tunnel":
            yield layers.ReceiveHttp(layers.RequestData(self._stream_id, data))
        while data and self._mode == "http":
            if self._request is None:
                data = yield from self._read_head(data)
            elif self._body and not self._body.done:
                data = yield from self._read_body(self._body, data)
            else:
                self._waiting += data
                if len(self._waiting) > _WAITING_BYTES and self._session.transport:
                    self._session.transport.pause_reading()
                return

    def _read_head(self, data: bytes) -> layer.CommandGenerator[bytes]:
        session = self._session
        try:
            clients = session.guard.config.snapshot.clients
            clients.admit(ip_address(self.context.client.peername[0]))
            head, rest = self._head.feed(data)
            if not head:
                if data.strip():
                    yield from self._set_deadline(self._deadline or time.monotonic() + limits.HEAD_SECONDS)
                return b""
            request, size = heads.parse_request(head)
            if not self._is_inner and clients.logins is not None:
                login = request.headers.get("proxy-authorization", "").encode()
                session.client = yield from wait_for(lambda _: clients.identify(session.client, login))
            targets.aim(request, session.tunnel)
        except Exception as error:
            yield from self._refuse(error)
            return b""
        self._request, self._body, self._deadline, self._received = request, BodyReader(size, True), None, 0
        self._closes = heads.closes_connection(request, by_name(request.headers.fields))
        yield layers.ReceiveHttp(layers.RequestHeaders(self._stream_id, request, size == 0))
        if size == 0 and (self._is_inner or request.data.method != b"CONNECT"):
            yield layers.ReceiveHttp(layers.RequestEndOfMessage(self._stream_id))
        return rest

    def _read_body(self, body: BodyReader, data: bytes) -> layer.CommandGenerator[bytes]:
        try:
            part, rest = body.feed(data)
        except ValueError as error:
            yield layers.ReceiveHttp(BrokenRequest(self._stream_id, error))
            self._body = None
            return b""
        self._received += len(part)
        if part and self._received - len(part) <= limits.HELD_BODY_BYTES:  # the stream refuses one that is larger
            yield layers.ReceiveHttp(layers.RequestData(self._stream_id, part))
        if body.done:
            yield layers.ReceiveHttp(layers.RequestEndOfMessage(self._stream_id))
        return rest

    def _refuse(self, error: Exception) -> Commands:
        response = self._session.guard.refuse_unread(self._session.client, error)
        yield commands.SendData(self.conn, heads.response_head(response) + (response.raw_content or b""))
        yield from self._linger()

    def _send(self, event: layers.HttpEvent) -> Commands:
        if isinstance(event, layers.ResponseProtocolError):
            self._request = None
            yield from self._close()
        elif isinstance(event, layers.ResponseHeaders):
            self._note_head(event.response)
            yield commands.SendData(self.conn, heads.response_head(event.response))
        elif isinstance(event, layers.ResponseData) and self._has_body:
            yield commands.SendData(self.conn, frame(event.data, self._sends_chunks, False))
        elif isinstance(event, layers.ResponseEndOfMessage):
            if self._has_body and self._sends_chunks:
                yield commands.SendData(self.conn, frame(b"", True, True))
            yield from self._after_response()

    def _note_head(self, response: http.Response) -> None:
        headers, status = by_name(response.headers.fields), response.status_code
        method = self._request.data.method if self._request else b""
        if status != 100:
            self._is_answering, self._deadline = True, None
        self._switches = status == 101 or (method == b"CONNECT" and 200 <= status < 300)
        self._has_body = method != b"HEAD" and status not in (100, 204, 304)
        self._sends_chunks = headers.get(b"transfer-encoding", b"").lower().endswith(b"chunked") and not self._switches
        ends_by_closing = self._has_body and not self._sends_chunks and b"content-length" not in headers
        self._closes = self._closes or ends_by_closing or heads.closes_connection(response, headers)

    def _after_response(self) -> Commands:
        self._is_answering = False
        if self._switches and not self._has_ended:
            self._mode = "tunnel"
        elif self._closes or not (self._body and self._body.done):
            self._request = None
            yield from self._linger()
            return
        else:
            self._request, self._stream_id = None, self._stream_id + 2
        if data := self.take_waiting():
            yield from self._receive(data)

    def _linger(self) -> Commands:
        """Closing on unread data resets the connection, and the client would lose the answer."""
        if self._body and self._body.done and self._deadline is None and not self._waiting:
            yield from self._close()
            return
        self._mode, self._has_heard = "linger", True
        self.take_waiting()
        yield from self._set_deadline(time.monotonic() + limits.LINGER_SECONDS)

    def _set_deadline(self, deadline: float) -> Commands:
        self._deadline = deadline
        if not self._is_ticking:
            self._is_ticking = True
            yield commands.RequestWakeup(_LINGER_TICK_SECONDS if self._mode == "linger" else _TICK_SECONDS)

    def _tick(self) -> Commands:
        has_heard, self._has_heard, self._is_ticking = self._has_heard, False, False
        if self._deadline is None:
            return
        is_late = time.monotonic() > self._deadline
        if (self._mode == "linger" and (is_late or not has_heard)) or (self._has_ended and is_late):
            yield from self._close()
        elif is_late:
            yield from self._refuse(TimeoutError())
        else:
            yield from self._set_deadline(self._deadline)

    def _close(self) -> Commands:
        was_tunnel, self._mode = self._mode == "tunnel", "closed"
        yield commands.CloseConnection(self.conn)
        if self._request and not was_tunnel:
            code = layers.ErrorCode.CLIENT_DISCONNECTED
            yield layers.ReceiveHttp(layers.RequestProtocolError(self._stream_id, "Client disconnected.", code))


class BrokenRequest(layers.RequestData):
    """In place of a part of the body, when its framing is not valid."""

    def __init__(self, stream_id: int, error: Exception) -> None:
        super().__init__(stream_id, b"")
        self.error = error
