"""mitmproxy's state machine for one request, with the gate in place of its own connections to origins.

It fires every hook as usual. A request's body is held whole, under a cap, since mitmproxy cannot abort a stream.
"""

import time
from collections.abc import Generator
from typing import Any

from mitmproxy import connection, flow, http
from mitmproxy.proxy import context, events, layer, server, server_hooks
from mitmproxy.proxy.layers import http as layers

from dsh_egress.guard.forward import Forward, origin_fault
from dsh_egress.guard.guard import BY_ANOTHER_ADDON
from dsh_egress.guard.holding import read_response
from dsh_egress.guard.refusal import refuse, verdict_for
from dsh_egress.guard.state import FlowState
from dsh_egress.http.bodies import through
from dsh_egress.http.messages import is_event_stream, state_length
from dsh_egress.http.stream import OriginStream
from dsh_egress.mitm.http1 import BrokenRequest, Commands
from dsh_egress.mitm.session import Session
from dsh_egress.mitm.waiting import wait_for
from dsh_egress.mitm.websocket import WebsocketBridge
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Refused
from dsh_egress.net.wire import reset_on_close

_KEPT_BYTES = 8 * limits.MIB  # of a streamed response, to be shown and saved


class GatedStream(layers.HttpStream):
    _state: FlowState | None = None
    _forward: Forward | None = None
    _websocket: WebsocketBridge | None = None

    def __init__(self, context: context.Context, stream_id: int, session: Session) -> None:
        super().__init__(context, stream_id)
        self.session = session

    def handle_event(self, event: events.Event) -> Commands:
        if isinstance(event, layers.RequestProtocolError):  # at once, although we may be waiting for the origin
            self._abandon()
        yield from super().handle_event(event)
        if self._state in self.session.under_way and not self.flow.live:
            self.session.finish(self._state)

    def state_wait_for_request_headers(self, event: layers.RequestHeaders) -> Commands:
        self.flow = event.replay_flow or http.HTTPFlow(self.context.client, self.context.server)
        self.flow.request, self.flow.live = event.request, True
        state = self._state = self.session.guard.begin(self.flow, self.session.client, self.session.tunnel)
        state.revoke = self._abandon
        self.session.under_way.add(state)
        self.client_state, self.server_state = self.state_consume_request_body, self.state_wait_for_response_headers
        yield layers.HttpRequestHeadersHook(self.flow)
        if (yield from self.check_killed(True)) or event.end_stream:
            return
        declared = int(state.headers.get(b"content-length", 0))
        goes_on = yield from self._goes_on(state, declared if declared > limits.SMALL_BODY_BYTES else 0)
        if goes_on and state.headers.get(b"expect", b"").lower() == b"100-continue":
            interim = http.Response(b"HTTP/1.1", 100, b"Continue", http.Headers(), b"", None, time.time(), None)
            yield layers.SendHttp(layers.ResponseHeaders(self.stream_id, interim), self.context.client)

    def state_consume_request_body(self, event: events.Event) -> Commands:
        state = self._state
        if state and isinstance(event, layers.RequestData):
            if isinstance(event, BrokenRequest):
                refuse(self.flow, verdict_for(event.error))
            if not (
                yield from self._goes_on(state, max(state.held_bytes, len(self.request_body_buf) + len(event.data)))
            ):
                return
        elif callable(self.flow.request.stream):
            edited = through(self.flow.request.stream, bytes(self.request_body_buf), True)
            self.request_body_buf.clear()
            self.request_body_buf += edited
        yield from super().state_consume_request_body(event)

    def _goes_on(self, state: FlowState, size: int) -> layer.CommandGenerator[bool]:
        """A refused request is answered at once, and the rest of its body is dropped."""
        try:
            self.session.guard.hold(state, size)
        except Refused as refused:
            if not state.is_refused:
                refuse(self.flow, refused.verdict)
        if not self.session.guard.yields_to_another_addon(self.flow):
            return True
        self.request_body_buf.clear()
        yield from super().state_consume_request_body(layers.RequestEndOfMessage(self.stream_id))
        self.client_state = self.state_errored
        return False

    def make_server_connection(self) -> Generator[Any, Any, bool]:
        """This carries the whole exchange, and returns False so that mitmproxy sends nothing itself."""
        state, session = self._state, self.session
        if state is None:
            raise RuntimeError("a request with no head")
        forward = self._forward = Forward(session.guard, self.flow, session.link)
        session.link = None
        try:
            yield from self._exchange(state, forward)
        except Exception as error:
            yield from self._fail(state, error)
        return False

    def _exchange(self, state: FlowState, forward: Forward) -> Commands:
        request = self.flow.request
        body, origin_conn = request.raw_content or b"", connection.Server(address=(request.host, request.port))
        self.context.server = self.flow.server_conn = origin_conn
        yield server_hooks.ServerConnectHook(server_hooks.ServerConnectionHookData(origin_conn, self.context.client))
        if origin_conn.error:
            raise Refused(BY_ANOTHER_ADDON)
        response, origin = yield from wait_for(lambda _: forward.ask(body))
        origin_conn.tls, origin_conn.peername = state.url.tls, (str(state.address or request.host), request.port)
        self.flow.response = response
        yield layers.HttpResponseHeadersHook(self.flow)
        if (yield from self.check_killed(True)):
            self._abandon()
        elif state.is_refused:
            raise Refused(state.verdict)
        elif response is not self.flow.response and self.flow.response and self.flow.response.raw_content is not None:
            self._abandon()
            yield from self.send_response()
        elif response.status_code == 101:
            self._websocket = WebsocketBridge(self, self.session, origin.switch_protocols())
            yield from self.send_response()
        elif self.session.buffers_responses() and not (response.stream or is_event_stream(response)):
            response.data.content = yield from wait_for(lambda _: read_response(self.session.guard, state, origin))
            yield from self._complete(forward, already_streamed=False)
        else:
            yield from self._stream(state, response, origin)
            yield from self._complete(forward, already_streamed=True)

    def _stream(self, state: FlowState, response: http.Response, origin: OriginStream) -> Commands:
        async def next_part(handler: server.ConnectionHandler) -> bytes:
            await handler.drain_writers()
            return await origin.read(limits.STALL_SECONDS)

        try:
            data = origin.take()
        except (Malformed, OSError):
            raise origin_fault() from None
        client, kept = self.context.client, bytearray()
        state.status = response.status_code
        yield layers.SendHttp(layers.ResponseHeaders(self.stream_id, response), client)
        while True:
            if data := through(response.stream, data, origin.done):
                state.bytes_in += len(data)
                if state.bytes_in <= _KEPT_BYTES:
                    kept += data
                yield layers.SendHttp(layers.ResponseData(self.stream_id, data), client)
            if origin.done:
                break
            data = yield from wait_for(next_part)
        response.stream = True
        response.data.content = bytes(kept) if state.bytes_in <= _KEPT_BYTES else None

    def _complete(self, forward: Forward, already_streamed: bool) -> Commands:
        if forward.link and forward.link.is_reusable and not self.flow.is_replay:
            self.session.link, forward.link = forward.link, None
        self._abandon()
        yield from self.send_response(already_streamed)

    def check_killed(self, emit_error_hook: bool) -> layer.CommandGenerator[bool]:
        """mitmproxy asks this after each hook. It is last asked, with False, just before a response is sent."""
        is_killed = yield from super().check_killed(emit_error_hook)
        state, response = self._state, self.flow.response
        if state and response and not (is_killed or emit_error_hook or self.flow.error):
            if state.status is None:
                state_length(response, self.flow.request)
                state.status = response.status_code
                state.bytes_in = 0 if state.is_refused else len(response.raw_content or b"")
            if not self._websocket:
                state.is_finished = True
                self.session.finish(state)
        return is_killed

    def handle_protocol_error(self, event: layers.RequestProtocolError | layers.ResponseProtocolError) -> Commands:
        if self.client_state == self.state_done:  # or mitmproxy would pass it to a connection of its own
            self.client_state = self.state_uninitialized
        yield from super().handle_protocol_error(event)

    def flow_done(self) -> Commands:
        if self._websocket:
            yield from self._websocket.open()
        else:
            yield from super().flow_done()

    def _fail(self, state: FlowState, error: Exception) -> Commands:
        self._abandon()
        has_begun = state.status is not None
        if state.is_refused:  # by a check, or by a reload
            refuse(self.flow, state.verdict)
        elif not (isinstance(error, OSError) or (has_begun and isinstance(error, Malformed))):
            refuse(self.flow, verdict_for(error))
        if state.is_refused and not has_begun:
            yield from self.send_response()
            return
        headers = self.flow.response.headers if self.flow.response else http.Headers()
        if self.session.transport and "content-length" not in headers and "transfer-encoding" not in headers:
            reset_on_close(self.session.transport.get_extra_info("socket"))  # or it would look whole
        self.flow.error = flow.Error(state.verdict.why or "The connection ended before the response did.")
        self.client_state = self.server_state = self.state_errored
        yield layers.HttpErrorHook(self.flow)
        self.flow.live = False
        code = layers.ErrorCode.KILL
        yield layers.SendHttp(layers.ResponseProtocolError(self.stream_id, "cut", code), self.context.client)

    def _abandon(self) -> None:
        if self._forward:
            self._forward.abandon()
