"""A peer that sends its bytes in tiny pieces must not keep the event loop from other clients."""

import asyncio
from unittest.mock import Mock

from wsproto import Connection, ConnectionType, events

from dsh_egress.http.http1 import ClientConnection
from dsh_egress.http.websocket import relay_websocket
from dsh_egress.net.wire import Wire

PIECES = 20_000


def wire_with(data):
    wire = Wire()
    wire.connection_made(Mock(**{"is_closing.return_value": False}))
    wire.unread(data)
    return wire


def with_turns(work):
    """What `work` returns, and how often anything else could run meanwhile."""

    async def main():
        task, turns = asyncio.create_task(work()), 0
        while not task.done():
            await asyncio.sleep(0)
            turns += 1
        return task.result(), turns

    return asyncio.run(main())


def test_body_in_one_byte_chunks_leaves_turns_for_others():
    async def work():
        head = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
        client = ClientConnection(wire_with(head + b"1\r\nx\r\n" * 1000))
        await client.next_request()
        body = client.take()
        client.wire.unread(b"1\r\nx\r\n" * (PIECES - 1000) + b"0\r\n\r\n")
        while not client.done:
            body += await client.read(1)
        return body, client.done

    result, turns = with_turns(work)
    assert (result, turns > PIECES / 4000) == ((b"x" * PIECES, True), True)


def test_websocket_in_one_byte_messages_leaves_turns_for_others():
    async def check(*_):
        pass

    async def work():
        sizes, client = [], wire_with(Connection(ConnectionType.CLIENT).send(events.TextMessage("x")) * PIECES)
        client.ended = True
        await relay_websocket(client, wire_with(b""), check, lambda _: None, sizes.append, lambda _: None)
        return sum(sizes)

    sent, turns = with_turns(work)
    assert (sent, turns > PIECES / 200) == (PIECES, True)
