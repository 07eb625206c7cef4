"""Many event streams at once, on one event loop."""

import asyncio
import ssl


async def serve_events(listener, tls, count, gap, release=None):
    """Each request gets `count` events. With `release`, all but the first wait for it."""

    async def handle(reader, writer):
        try:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(count):
                writer.write(b"9\r\ndata: x\n\n\r\n")
                await (release.wait() if release else asyncio.sleep(gap))
            writer.write(b"0\r\n\r\n")
        except (OSError, asyncio.IncompleteReadError):
            pass
        writer.close()

    return await asyncio.start_server(handle, sock=listener, ssl=tls, backlog=4096)


async def open_through(port, authority, tls):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"CONNECT {authority} HTTP/1.1\r\n\r\n".encode())
    await reader.readuntil(b"\r\n\r\n")
    await writer.start_tls(tls, server_hostname=authority.partition(":")[0])
    return reader, writer


async def count_events(port, authority, tls, on_first=lambda: None):
    """Raises unless the stream ends properly."""
    reader, writer = await open_through(port, authority, tls)
    try:
        writer.write(f"GET / HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
        await reader.readuntil(b"data: x")
        on_first()
        return 1 + (await reader.readuntil(b"\r\n0\r\n\r\n")).count(b"data: x")
    finally:
        writer.transport.abort()


def trusting(ca_file):
    return ssl.create_default_context(cafile=ca_file)


async def all_at_once(count, proxy, listener, origin_tls, host):
    """How many of its ten events each stream got. None ends until all have begun."""
    release, room, tls, begun = asyncio.Event(), asyncio.Semaphore(50), trusting(proxy.ca_file), []

    def on_first():
        room.release()
        begun.append(1)
        if len(begun) == count:
            release.set()

    async def one():
        await room.acquire()
        return await count_events(proxy.port, f"{host}:{listener.getsockname()[1]}", tls, on_first)

    async with await serve_events(listener, origin_tls, 10, 0, release):
        return await asyncio.gather(*(one() for _ in range(count)))
