"""Relays a WebSocket. While there are secrets to look for, each client message is checked whole before it leaves."""

import asyncio
from collections.abc import Awaitable, Callable

from wsproto import Connection, ConnectionType, events

from dsh_egress.engine.flow import Flow
from dsh_egress.engine.relay import copy, together
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits
from dsh_egress.model.verdict import Reason, Refused

type Check = Callable[[bytes], Awaitable[None]]
type Charge = Callable[[int], None]
"""Counts so many bytes as held, and raises if there is no room for them."""

_CONTEXT = 2048  # of earlier messages, so that a secret cannot be split between two
_FOREVER = 10**8  # the other direction keeps the idle deadline for both


async def relay_websocket(flow: Flow, client: Wire, origin: Wire, check: Check | None, charge: Charge) -> None:
    outward = _checked(flow, client, origin, check, charge) if check else copy(client, origin, flow.count_out)
    await together(outward, copy(origin, client, flow.count_in), until_first=True)


async def _checked(flow: Flow, client: Wire, origin: Wire, check: Check, charge: Charge) -> None:
    reader, writer = Connection(ConnectionType.SERVER), Connection(ConnectionType.CLIENT)
    message, context = bytearray(), b""

    async def pass_on(event: events.Event) -> None:
        nonlocal context
        if isinstance(event, events.Message):
            message.extend(event.data.encode() if isinstance(event.data, str) else event.data)
            if len(message) > limits.WEBSOCKET_MESSAGE_BYTES:
                why = f"A WebSocket message is over {limits.WEBSOCKET_MESSAGE_BYTES >> 20} MiB."
                raise Refused.because(Reason.LIMIT_EXCEEDED, why)
            charge(len(message))
            if not event.message_finished:
                return
            payload = bytes(message)
            message.clear()
            text = isinstance(event, events.TextMessage)
            event = events.TextMessage(payload.decode()) if text else events.BytesMessage(payload)
        elif isinstance(event, events.CloseConnection):
            payload = (event.reason or "").encode()
        else:
            assert isinstance(event, events.Ping | events.Pong)
            payload = bytes(event.payload)
        await check(context + payload)
        context = (context + payload[-_CONTEXT:])[-_CONTEXT:]
        flow.count_out(len(payload))
        origin.write(writer.send(event))

    while data := await client.read(_FOREVER):
        reader.receive_data(data)
        for count, event in enumerate(reader.events(), 1):
            await pass_on(event)
            if isinstance(event, events.CloseConnection):
                await client.read(limits.HEAD_SECONDS)  # while the origin's own Close comes back
                return
            if not count % limits.PIECES_PER_TURN:
                await asyncio.sleep(0)
        await origin.drain()
        charge(len(message))
