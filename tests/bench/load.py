"""Memory and descriptors under load. Each run is bounded, and has a proxy of its own."""

import asyncio
import time

import uvloop

from tests.e2e.lab import streams
from tests.e2e.lab.client import eventually
from tests.e2e.lab.origin import server_context

EVENTS = "events.bench.test"


def many_streams(rig):
    proxy = rig.account.serve()
    counts = uvloop.run(
        streams.all_at_once(2000, proxy, rig.network.listen(9443), server_context(rig.ca, EVENTS), EVENTS)
    )
    yield "2,000 streams at once", {"lost": sum(count != 10 for count in counts), "peak MiB": proxy.memory()}
    proxy.process.terminate()


def soak(rig):
    (rig.www / "small").write_bytes(bytes(1023) + b"!")
    proxy = rig.account.serve()
    tls = streams.trusting(proxy.ca_file)

    async def client(numbers):
        for number in numbers:
            reader, writer = await streams.open_through(proxy.port, f"h{number}.bench.test:443", tls)
            for _ in range(10):
                writer.write(b"GET /small HTTP/1.1\r\nHost: h%d.bench.test\r\n\r\n" % number)
                assert (await reader.readuntil(b"\0!")).startswith(b"HTTP/1.1 200")
            writer.transport.abort()

    async def part(numbers):
        await asyncio.wait_for(asyncio.gather(*(client(numbers[at::8]) for at in range(8))), 300)

    memory, descriptors = (
        {},
        {"at start": eventually(lambda: proxy.get("https://www.bench.test/small") and proxy.descriptors())},
    )
    for end in range(2500, 10_001, 2500):
        uvloop.run(part(range(end - 2500, end)))
        time.sleep(0.5)
        memory[f"after {end * 10}"], descriptors[f"after {end * 10}"] = proxy.memory("VmRSS"), proxy.descriptors()
    yield "100,000 requests to 10,000 names, MiB", memory
    yield "The same, descriptors", descriptors
    proxy.process.terminate()


def idle(rig):
    client = rig.peer("dsh-egress").client

    async def main():
        async with await streams.serve_events(rig.network.listen(9443), server_context(rig.ca, EVENTS), 1, 365):
            return await streams.count_events(client.port, f"{EVENTS}:9443", streams.trusting(client.ca_file))

    began = time.monotonic()
    assert asyncio.run(main()) == 1
    yield "A stream that ended properly after being idle, s", {"dsh-egress": time.monotonic() - began}
