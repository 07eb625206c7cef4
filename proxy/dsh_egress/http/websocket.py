"""Relays a WebSocket. Each message of the client's is checked whole before it leaves."""

import asyncio
from collections.abc import Awaitable, Callable

from wsproto import Connection, ConnectionType, events
from wsproto.frame_protocol import Opcode

from dsh_egress.model import limits
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.net.relay import Count, copy, together
from dsh_egress.net.wire import Wire

type Check = Callable[[Opcode, bytes], Awaitable[None]]
type Hold = Callable[[int], None]
"""Counts so many bytes as held, and raises if there is no room for them."""

_FOREVER = 10**8  # the other direction keeps the idle deadline for both


def require_size(size: int) -> None:
    if size > limits.WEBSOCKET_MESSAGE_BYTES:
        why = f"A WebSocket message is over {limits.WEBSOCKET_MESSAGE_BYTES >> 20} MiB."
        raise Refused.because(Reason.LIMIT_EXCEEDED, why)


def _control_payload(event: events.Event) -> tuple[Opcode, bytes]:
    """Control frames carry text too."""
    if isinstance(event, events.CloseConnection):
        return Opcode.CLOSE, (event.reason or "").encode()
    if isinstance(event, events.Ping | events.Pong):
        return Opcode.PING, bytes(event.payload)
    raise TypeError(type(event))


async def relay_websocket(client: Wire, origin: Wire, check: Check, hold: Hold, out: Count, back: Count) -> None:
    await together(_checked(client, origin, check, hold, out), copy(origin, client, back), until_first=True)


async def _checked(client: Wire, origin: Wire, check: Check, hold: Hold, count: Count) -> None:
    reader, writer = Connection(ConnectionType.SERVER), Connection(ConnectionType.CLIENT)
    message = bytearray()

    async def pass_on(event: events.Event) -> None:
        if isinstance(event, events.Message):
            message.extend(event.data.encode() if isinstance(event.data, str) else event.data)
            require_size(len(message))
            hold(len(message))
            if not event.message_finished:
                return
            payload = bytes(message)
            message.clear()
            if isinstance(event, events.TextMessage):
                kind, event = Opcode.TEXT, events.TextMessage(payload.decode())
            else:
                kind, event = Opcode.BINARY, events.BytesMessage(payload)
        else:
            kind, payload = _control_payload(event)
        await check(kind, payload)
        count(len(payload))
        origin.write(writer.send(event))

    while data := await client.read(_FOREVER):
        reader.receive_data(data)
        for number, event in enumerate(reader.events(), 1):
            await pass_on(event)
            if isinstance(event, events.CloseConnection):
                await client.read(limits.HEAD_SECONDS)  # while the origin's own Close comes back
                return
            if not number % limits.PIECES_PER_TURN:
                await asyncio.sleep(0)
        await origin.drain()
        hold(len(message))
