"""/healthz, /readyz and /metrics. Every worker answers, from the metrics that they share."""

import asyncio
import contextlib
import socket

from mitmproxy import http

from dsh_egress.http.http1 import ClientConnection
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model.host import Malformed
from dsh_egress.net.wire import Wire
from dsh_egress.server.host import Server

_MOST_CLIENTS = 16


async def serve_admin(server: Server, listener: socket.socket) -> asyncio.Server:
    tasks: dict[asyncio.Task[None], Wire] = {}

    def accept(wire: Wire) -> None:
        if len(tasks) >= _MOST_CLIENTS:
            tasks.pop(next(iter(tasks))).abort()
        task = asyncio.create_task(_answer(server, wire))
        tasks[task] = wire
        task.add_done_callback(lambda _: tasks.pop(task, None))
        task.add_done_callback(lambda _: wire.close())

    return await asyncio.get_running_loop().create_server(lambda: Wire(accept), sock=listener)


async def _answer(server: Server, wire: Wire) -> None:
    client = ClientConnection(wire)
    with contextlib.suppress(OSError, Malformed, HeadTooLarge):
        request = await client.next_request()
        match request.path.partition("?")[0]:
            case "/healthz":
                status, body = 200, b"ok\n"
            case "/readyz":
                is_ready = server.proxy.is_ready and not server.occupancy.is_draining
                status, body = (200, b"ready\n") if is_ready else (503, b"not ready\n")
            case "/metrics":
                status, body = 200, server.proxy.guard.metrics.render()
            case _:
                status, body = 404, b"try /healthz, /readyz or /metrics\n"
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Connection": "close"}
        client.send(http.Response.make(status, body, headers), body, True)
