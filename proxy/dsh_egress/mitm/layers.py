"""Which of mitmproxy's layers a connection gets: HTTP, and inside a CONNECT, TLS and HTTP. Never TCP, UDP or DNS."""

import asyncio
from functools import partial
from typing import Any, cast

from mitmproxy import http
from mitmproxy.proxy import commands, context, events, layer, server
from mitmproxy.proxy.layers import http as layers
from mitmproxy.proxy.layers.tls import ClientTLSLayer

from dsh_egress.guard import targets, tunnels
from dsh_egress.guard.link import Link
from dsh_egress.guard.refusal import ssh_refusal, verdict_for
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.http.sniff import Carries, classify
from dsh_egress.mitm.http1 import ClientSide, Commands
from dsh_egress.mitm.session import Session
from dsh_egress.mitm.stream import GatedStream
from dsh_egress.mitm.waiting import wait_for
from dsh_egress.model import limits
from dsh_egress.net.wire import Wire

_SSH_SECONDS = 0.5  # for ssh to read our refusal before the connection closes


class GatedHttpLayer(layers.HttpLayer):
    def __init__(self, context: context.Context, session: Session) -> None:
        super().__init__(context, layers.HTTPMode.transparent if session.tunnel else layers.HTTPMode.regular)
        self._session = session
        self.connections[context.client] = self._client_side = ClientSide(context.fork(), session)

    def make_stream(self, stream_id: int) -> Commands:
        stream = self.streams[stream_id] = _Stream(self.context.fork(), stream_id, self._session)
        stream.client_side = self._client_side
        yield from self.event_to_child(stream, events.Start())


class _Stream(GatedStream):
    """Adds CONNECT."""

    client_side: ClientSide

    def state_wait_for_request_headers(self, event: layers.RequestHeaders) -> Commands:
        if event.request.data.method != b"CONNECT" or self.session.tunnel:
            yield from super().state_wait_for_request_headers(event)
            return
        self.flow = http.HTTPFlow(self.context.client, self.context.server, live=True)
        self.flow.request = event.request
        yield from self.handle_connect()

    def handle_connect_regular(self) -> Commands:
        session = self.session
        if self.flow.response and not 200 <= self.flow.response.status_code < 300:  # as from `proxyauth`
            yield from self.handle_connect_finish()  # type: ignore[no-untyped-call]
            return
        tunnel = session.tunnel = targets.tunnel_of(self.flow.request)
        state = session.guard.begin_tunnel(session.client, tunnel)
        session.under_way.add(state)
        try:
            link = yield from wait_for(lambda _: tunnels.connect_if_opaque(session.guard, state, tunnel))
            if not link:
                self.child_layer = _Sniffer(self.context, session, tunnel, state)
                yield from self.handle_connect_finish()  # type: ignore[no-untyped-call]
                return
            yield from wait_for(partial(self._relay, state, tunnel, link))
        except Exception as error:
            state.verdict, state.is_finished = verdict_for(error), True
        session.finish(state)
        self.client_state = self.server_state = self.state_errored
        yield commands.CloseConnection(self.context.client)

    async def _relay(self, state: FlowState, tunnel: Tunnel, link: Link, handler: server.ConnectionHandler) -> None:
        """No addon can see inside an opaque tunnel, so its socket goes to our relay."""
        if not (io := handler.transports.get(handler.client)):
            link.wire.close()
            return
        reader, transport = cast(Any, io.reader), cast(Any, io.writer).transport
        wire, theirs = Wire(), transport.get_protocol()
        transport.set_protocol(wire)
        wire.connection_made(transport)
        wire.unread(self.client_side.take_waiting() + bytes(reader._buffer))
        reader._buffer.clear()
        wire.write(tunnels.ESTABLISHED)
        try:
            await tunnels.relay_opaque(state, tunnel, wire, link)
        finally:
            wire.close()
            theirs.connection_lost(None)


class _Sniffer(layer.Layer):
    """Finds out what a tunnel carries, before TLS and again inside it."""

    def __init__(self, context: context.Context, session: Session, tunnel: Tunnel, state: FlowState) -> None:
        super().__init__(context)
        self._session, self._tunnel, self._state = session, tunnel, state
        self._data = b""
        self._child: layer.Layer | None = None
        self._is_over = False
        self._deadline: commands.RequestWakeup | None = None

    def _handle_event(self, event: events.Event) -> Commands:
        is_deadline = isinstance(event, events.Wakeup) and event.command is self._deadline
        if self._child:
            if not is_deadline:
                yield from self._child.handle_event(event)
        elif isinstance(event, events.Start):
            yield from self._start()
        elif not self._is_over:
            self._data += event.data if isinstance(event, events.DataReceived) else b""
            try:
                carries = classify(self._data, ended=not isinstance(event, events.DataReceived))
            except Exception:
                carries = Carries.OTHER
            if carries:
                yield from self._choose(carries)

    def _start(self) -> Commands:
        client = self.context.client
        if client.tls_established:
            self._tunnel.tls, self._tunnel.server_name = True, client.sni
            if not client.alpn and b"h2" in client.alpn_offers:
                yield from self._refuse(tunnels.ONLY_HTTP2)
        elif (seconds := tunnels.seconds_to_speak(self._state)) < limits.IDLE_SECONDS:
            self._deadline = commands.RequestWakeup(seconds)
            yield self._deadline

    def _choose(self, carries: Carries) -> Commands:
        session, client = self._session, self.context.client
        if carries is Carries.HTTP:
            session.forget(self._state)
            self._child = GatedHttpLayer(self.context, session)
        elif carries is Carries.TLS and not self._tunnel.tls:
            tls = self._child = _Tls(self.context)
            inner = tls.child_layer = _Sniffer(self.context, session, self._tunnel, self._state)
            tls.on_failure = inner.end_after_handshake
        elif carries is Carries.NOTHING:
            self._end_unused()
            yield commands.CloseConnection(client)
        else:
            yield from self._refuse(tunnels.ONLY_HTTP2 if carries is Carries.HTTP2 else tunnels.OTHER_PROTOCOL, carries)
        if self._child:
            yield from self._child.handle_event(events.Start())
            yield from self._child.handle_event(events.DataReceived(client, self._data))

    def end_after_handshake(self, error: str) -> None:
        if error.startswith("connection closed"):
            self._end_unused()
        else:
            self._record_refusal(tunnels.PINS_ITS_CA)

    def _end_unused(self) -> None:
        self._is_over = True
        tunnels.end_unused(self._session.guard, self._state, self._tunnel)

    def _record_refusal(self, what: str) -> None:
        state, self._is_over = self._state, True
        state.verdict = tunnels.refuse_uninspected(self._session.guard, state, self._tunnel, what)
        state.is_finished = True
        self._session.finish(state)

    def _refuse(self, what: str, carries: Carries = Carries.OTHER) -> Commands:
        self._record_refusal(what)
        if carries is Carries.SSH:
            yield commands.SendData(self.context.client, ssh_refusal(self._state.verdict))
            yield from wait_for(lambda _: asyncio.sleep(_SSH_SECONDS))
        yield commands.CloseConnection(self.context.client)


class _Tls(ClientTLSLayer):
    on_failure: Any

    def on_handshake_error(self, err: str) -> Commands:
        self.on_failure(err)
        yield from super().on_handshake_error(err.partition(": 16")[0])  # without a dump of what was sent
