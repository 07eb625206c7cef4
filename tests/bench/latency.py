"""What a user waits for."""

import asyncio
import re
import socket
import statistics
import time

import uvloop

from tests.bench.cost import model_request
from tests.bench.first_token import timed
from tests.bench.rig import FAR, REGISTRY
from tests.e2e.lab import services, streams
from tests.e2e.lab.client import send_request
from tests.e2e.lab.origin import Origin, server_context

MODEL = "api.deepseek.com"


def first_byte(rig):
    def once(client):
        tls = streams.trusting(client.ca_file if client else rig.roots)
        tls.verify_flags = 0  # Squid's leaves fail Python's strict checks
        began = time.perf_counter()
        raw = client.tunnel(f"{MODEL}:443") if client else socket.create_connection((FAR, 443))
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with tls.wrap_socket(raw, server_hostname=MODEL) as sock:
            send_request(sock, "POST", "/chat/completions", {"Host": MODEL}, b'{"messages": []}')
            assert sock.recv(12).endswith(b" 200")
            taken = time.perf_counter() - began
        time.sleep(0.3)
        return taken * 1000

    rig.dns.zone[MODEL] = [FAR]
    names = ["dsh-egress", "dsh-egress -s", "mitmdump", "Squid bump", "Squid tunnel"]
    clients = {"direct": None} | {name: rig.peer(name).client for name in names}
    with rig.delayed(100):
        times = {name: [once(client) for _ in range(10)] for name, client in clients.items()}
    del rig.dns.zone[MODEL]
    yield "First byte at 100 ms round trip, ms", {name: statistics.median(taken[1:]) for name, taken in times.items()}
    yield "The same for the very first request, ms", {name: taken[0] for name, taken in times.items()}


def events(rig):
    """One loop sends and receives, on one clock. Each event carries the time at which it was written."""
    host, writers = "events.bench.test", []

    async def origin(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        writers.append(writer)

    async def receive(reader, delays):
        while data := await reader.read(65536):
            now = time.perf_counter_ns()
            delays += [(now - int(stamp)) / 1e6 for stamp in re.findall(rb"data: (\d{20})", data)]

    async def measure(client):
        tls, delays, tasks, ends = streams.trusting(client.ca_file if client else rig.roots), [], [], []
        tls.verify_flags = 0
        for _ in range(100):
            opening = streams.open_through(client.port, f"{host}:9443", tls) if client else None
            reader, writer = await (opening or asyncio.open_connection(host, 9443, ssl=tls))
            writer.write(f"GET / HTTP/1.1\r\nHost: {host}:9443\r\n\r\n".encode())
            await reader.readuntil(b"\r\n\r\n")
            tasks.append(asyncio.create_task(receive(reader, delays)))
            ends.append(writer)
        began = time.perf_counter()
        for sent in range(25_000):
            if (wait := began + sent / 5000 - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait, 0.001))
            writers[sent % 100].write(b"1c\r\ndata: %020d\n\n\r\n" % time.perf_counter_ns())
        await asyncio.sleep(0.5)
        for writer in (*writers, *ends):
            writer.transport.abort()
        writers.clear()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert len(delays) == 25_000
        return statistics.quantiles(delays, n=100)[98]

    async def main():
        clients = {"direct": None} | {n: rig.peer(n).client for n in ("dsh-egress", "dsh-egress -s", "Squid bump")}
        async with await asyncio.start_server(origin, sock=rig.network.listen(9443), ssl=server_context(rig.ca, host)):
            return {name: await measure(client) for name, client in clients.items()}

    yield "Delay of an event at p99, 100 streams of 50 a second, ms", uvloop.run(main())


def installs(rig):
    host, account = "registry.bench.test", rig.account
    rig.dns.zone[host] = [REGISTRY]
    code = "#" + model_request(40_000).decode()
    files = {}
    for number in range(150):
        files |= services.npm_package(f"p{number}", host, f"{code}{number}") | services.python_package(
            f"p{number}", code
        )
    for path, body in files.items():
        account.write(f"www{path}{'index.html' * path.endswith('/')}", body)
    git = "git -c user.name=me -c user.email=me@example.test"
    account.call(
        "sh", "-ec", f"git init -q repo; cd repo; head -c 20000000 /dev/urandom >f; git add f; {git} commit -m f"
    )
    server = Origin(rig.ca, [rig.network.listen(8080)])
    server.routes["/*"] = services.git_http(account.work)
    npm, wheels = (" ".join(f"p{number}" for number in range(count)) for count in (150, 50))
    scripts = {
        "pnpm, 150 packages": f"echo {{}} >package.json; pnpm add --config.update-notifier=false --registry https://{host}/ {npm}",
        "uv, 50 packages": f"uv pip install --no-config --index-url https://{host}/simple --target lib {wheels}",
        "git clone, 20 MB": f"git clone https://{host}/repo",
    }
    env = dict.fromkeys(("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"), str(rig.roots))

    ways = {
        "direct": "",
        "dsh-egress run": "dsh-egress run --policy=default --",
        "with a tunnel rule": "dsh-egress run --",
    }
    with rig.delayed(30):
        for title, script in scripts.items():
            rounds = [[timed(rig, script, prefix, env) for prefix in ways.values()] for _ in range(7)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            yield f"{title} at 30 ms round trip, s", dict(zip(ways, medians, strict=True))
    server.close()
