"""Relays an allowed WebSocket, and shows the client's messages to the checks."""

from collections.abc import Container
from functools import partial

from mitmproxy import http
from mitmproxy.websocket import WebSocketData, WebSocketMessage
from wsproto.frame_protocol import Opcode

from dsh_egress.guard.guard import Guard
from dsh_egress.guard.state import state_of
from dsh_egress.http.websocket import relay_websocket
from dsh_egress.model.verdict import Refused
from dsh_egress.net.wire import Wire


async def relay_messages(
    guard: Guard, flow: http.HTTPFlow, client: Wire, origin: Wire, checked_already: Container[Opcode] = ()
) -> None:
    state = state_of(flow)
    websocket = flow.websocket = flow.websocket or WebSocketData()

    async def check(kind: Opcode, payload: bytes) -> None:
        if kind not in checked_already:
            websocket.messages.append(WebSocketMessage(kind, True, payload))
            await guard.run_hooks("websocket_message", flow)
            websocket.messages.pop()
        if state.is_refused:
            raise Refused(state.verdict)

    await relay_websocket(client, origin, check, partial(guard.hold, state), state.count_out, state.count_in)
    state.is_finished = True
