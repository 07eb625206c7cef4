"""/healthz, /readyz and /metrics. Every worker answers, from the metrics that they share."""

import asyncio
import contextlib
import socket

from dsh_egress.engine.http1 import ClientPeer, TooLarge, response
from dsh_egress.engine.proxy import Proxy
from dsh_egress.engine.wire import Wire
from dsh_egress.model.host import Malformed

_MOST_CLIENTS = 16


async def serve_admin(proxy: Proxy, listener: socket.socket) -> asyncio.Server:
    tasks: dict[asyncio.Task[None], Wire] = {}

    def accept(wire: Wire) -> None:
        if len(tasks) >= _MOST_CLIENTS:
            tasks.pop(next(iter(tasks))).abort()
        task = asyncio.create_task(_answer(proxy, wire))
        tasks[task] = wire
        task.add_done_callback(lambda _: tasks.pop(task, None))
        task.add_done_callback(lambda _: wire.close())

    return await asyncio.get_running_loop().create_server(lambda: Wire(accept), sock=listener)


async def _answer(proxy: Proxy, wire: Wire) -> None:
    with contextlib.suppress(OSError, Malformed, TooLarge):
        request = await ClientPeer(wire).request()
        match request.path.partition("?")[0]:
            case "/healthz":
                status, body = 200, b"ok\n"
            case "/readyz":
                status, body = (200, b"ready\n") if proxy.ready else (503, b"not ready\n")
            case "/metrics":
                status, body = 200, proxy.metrics.render()
            case _:
                status, body = 404, b"try /healthz, /readyz or /metrics\n"
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Connection": "close"}
        wire.write(ClientPeer.whole(response(status, body, headers), request))
