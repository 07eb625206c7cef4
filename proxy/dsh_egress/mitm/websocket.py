"""mitmproxy's WebSocket layer shows messages to every addon. What it sends then goes through our relay.

That relay checks control frames, for which mitmproxy has no hook, and counts the bytes.
"""

import asyncio
import contextlib
import socket

from mitmproxy import connection
from mitmproxy.proxy import commands, events, server
from mitmproxy.proxy.layers import http as layers
from mitmproxy.proxy.layers.websocket import WebsocketLayer
from mitmproxy.websocket import WebSocketData
from wsproto.frame_protocol import Opcode

from dsh_egress.guard.refusal import refuse, verdict_for
from dsh_egress.guard.state import state_of
from dsh_egress.guard.websockets import relay_messages
from dsh_egress.http.websocket import require_size
from dsh_egress.mitm.http1 import Commands
from dsh_egress.mitm.session import Session
from dsh_egress.model import limits
from dsh_egress.model.verdict import Refused
from dsh_egress.net.wire import Wire

_KEPT_MESSAGES, _KEPT_BYTES = 1000, 8 * limits.MIB
_ABNORMAL_CLOSURE = 1006
_FRAGMENT_BYTES = 64  # what mitmproxy spends on keeping one, however small


class WebsocketBridge:
    def __init__(self, stream: layers.HttpStream, session: Session, origin: Wire) -> None:
        self._stream, self._session, self._origin = stream, session, origin
        self._flow = stream.flow

    def open(self) -> Commands:
        stream = self._stream
        self._flow.websocket = self._data = self._flow.websocket or WebSocketData()
        yield OpenBridge(stream.context.server, self)
        self._layer = WebsocketLayer(stream.context, self._flow)
        stream._handle_event = self._pass_on
        yield from self._pass_on(events.Start())
        yield layers.SendHttp(layers.ResponseEndOfMessage(stream.stream_id), stream.context.client)

    async def serve(self, handler: server.ConnectionHandler, command: commands.OpenConnection) -> None:
        """In place of dialling: mitmproxy gets one end of a socket pair, and our relay the other."""
        theirs, ours = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=theirs)
        _, wire = await asyncio.get_running_loop().create_connection(Wire, sock=ours)
        command.connection.state = connection.ConnectionState.OPEN
        handler.transports[command.connection] = server.ConnectionIO(asyncio.current_task(), reader, writer)
        self._session.under_way.discard(state_of(self._flow))  # the relay writes its record
        relaying = asyncio.ensure_future(self._relay(wire))
        try:
            await handler.server_event(events.OpenConnectionCompleted(command, None))
            await handler.handle_connection(command.connection)
        finally:
            await asyncio.wait([relaying], timeout=1)  # for the last frames
            relaying.cancel()

    async def _relay(self, wire: Wire) -> None:
        state = state_of(self._flow)
        try:
            with contextlib.suppress(OSError):
                await relay_messages(self._session.guard, self._flow, wire, self._origin, (Opcode.TEXT, Opcode.BINARY))
        except Exception as error:
            refuse(self._flow, verdict_for(error))
        finally:
            state.is_finished = not state.is_refused and self._data.close_code not in (None, _ABNORMAL_CLOSURE)
            wire.close()
            self._origin.close()
            self._session.finish(state)

    def _pass_on(self, event: events.Event) -> Commands:
        stream, client = self._stream, self._stream.context.client
        if isinstance(event, layers.RequestData):
            event = events.DataReceived(client, event.data)
        elif isinstance(event, layers.RequestEndOfMessage | layers.RequestProtocolError):
            event = events.ConnectionClosed(client)
        for command in self._layer.handle_event(event):
            if isinstance(command, commands.SendData) and command.connection is client:
                yield layers.SendHttp(layers.ResponseData(stream.stream_id, command.data), client)
            elif isinstance(command, commands.CloseConnection) and command.connection is client:
                code = layers.ErrorCode.PASSTHROUGH_CLOSE
                yield layers.SendHttp(layers.ResponseProtocolError(stream.stream_id, "EOF", code), client)
            elif not isinstance(command, commands.Log):  # it would print a ping's payload
                yield command
        self._bound_memory()

    def _bound_memory(self) -> None:
        messages = self._data.messages
        del messages[:-_KEPT_MESSAGES]
        size = sum(len(message.content) for message in messages)
        while size > _KEPT_BYTES and len(messages) > 1:
            size -= len(messages.pop(0).content)
        try:
            for side in (self._layer.client_ws, self._layer.server_ws):
                require_size(sum(map(len, side.frame_buf)) + _FRAGMENT_BYTES * (len(side.frame_buf) - 1))
        except Refused as refused:
            refuse(self._flow, refused.verdict)
        if state_of(self._flow).is_refused:
            self._origin.abort()


class OpenBridge(commands.OpenConnection):
    def __init__(self, connection: connection.Server, bridge: WebsocketBridge) -> None:
        super().__init__(connection)
        self.bridge = bridge
