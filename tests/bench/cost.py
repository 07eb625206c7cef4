"""The proxy's processor time for each operation: the median of three interleaved rounds."""

import json
import os
import re
import statistics
import sysconfig
import time
from pathlib import Path

from dsh_egress.secrets.extensions import strip_extensions
from dsh_egress.secrets.secret import Secret
from dsh_egress.secrets.tripwire import Tripwire
from tests.bench.rig import REGISTRY
from tests.planted import value

MIB = 1 << 20
INSPECTING = ["dsh-egress", "dsh-egress -s", "mitmdump", "Squid bump"]


def cpu_per(rig, names, work, operations):
    spent = {name: [] for name in names}
    for _ in range(3):
        for name in names:
            peer = rig.peer(name)
            before = peer.cpu()
            work(peer)
            spent[name].append((peer.cpu() - before) / operations)
    return {name: statistics.median(values) for name, values in spent.items()}


def hey(rig, peer, count, *flags, url="https://www.bench.test/small"):
    (rig.www / "small").write_bytes(bytes(1024))
    proxy, host = f"http://127.0.0.1:{peer.client.port}", url.split("/")[2]
    report = rig.account.call("hey", "-n", count, "-c", 8, "-x", proxy, "-host", host, *flags, url, timeout=300).stdout
    assert re.search(rf"\[200\]\s+{count} responses", report), report


def curl(rig, peer, url, size, *flags):
    words = ["-x", f"127.0.0.1:{peer.client.port}", "-w", "%{size_download} %{size_upload}", *flags, url]
    result = rig.account.call("curl", "-sSkf", "--http1.1", "-o", os.devnull, *words)
    assert result.returncode == 0 and str(size) in result.stdout.split(), (peer.process.args, result)


def one_gib(rig):
    if not (path := rig.www / "big").exists():
        with path.open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(1024))
    return path


def tunnel(rig):
    size, names = one_gib(rig).stat().st_size, ["dsh-egress", "dsh-egress -s", "mitmdump", "Squid tunnel"]
    yield "Tunnel, CPU s per GiB", cpu_per(rig, names, lambda p: curl(rig, p, "https://tunnel.bench.test/big", size), 1)


def download(rig):
    size = one_gib(rig).stat().st_size
    figures = cpu_per(rig, INSPECTING, lambda peer: curl(rig, peer, "https://www.bench.test/big", size), 1)
    yield "Inspected download, CPU s per GiB", figures
    figures = cpu_per(rig, INSPECTING[:1], lambda p: curl(rig, p, "https://www.bench.test/big", size, "--http2"), 1)
    yield "The same to a client that speaks HTTP/2", figures


def upload(rig):
    (path := rig.www / "up").write_bytes(os.urandom(256 * MIB))
    flags = ["-T", path, "-H", "Expect:"]
    names = INSPECTING[:-1]  # Squid breaks off an upload of this size
    figures = cpu_per(rig, names, lambda p: curl(rig, p, "https://www.bench.test/sink", 256 * MIB, *flags), 0.25)
    yield "Inspected upload, CPU s per GiB (only ours scans it)", figures
    path.write_bytes(model_request(256 * MIB)[: 256 * MIB])
    figures = cpu_per(rig, names, lambda p: curl(rig, p, "https://www.bench.test/sink", 256 * MIB, *flags), 0.25)
    yield "The same for source code", figures


def request(rig):
    yield "Request on an open connection, CPU ms", cpu_per(rig, INSPECTING, lambda p: hey(rig, p, 4000), 4)
    rig.dns.zone["registry.bench.test"] = [REGISTRY]
    figures = cpu_per(
        rig, INSPECTING[:1], lambda p: hey(rig, p, 4000, "-h2", url="https://registry.bench.test/small"), 4
    )
    yield "The same in HTTP/2 on both sides", figures
    body = rig.account.write("body", model_request(100_000))
    flags = ["-m", "POST", "-D", body, "-T", "application/json", "-H", "x-deepseek-harness-compact: 1"]
    figures = cpu_per(rig, INSPECTING, lambda p: hey(rig, p, 1000, *flags, url="https://api.bench.test/sink"), 1)
    yield "Model request of 100 kB, CPU ms (only ours cleans it)", figures


def connection(rig):
    figures = cpu_per(rig, INSPECTING, lambda peer: hey(rig, peer, 400, "-disable-keepalive"), 0.4)
    yield "New inspected connection, CPU ms", figures


def model_request(size):
    """A conversation that is full of source code: Python's own library. DSH writes UTF-8, unescaped."""
    sources = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = (sources * (size // len(sources) + 1))[:size]
    messages = [{"role": "tool", "content": text[at : at + 5000]} for at in range(0, size, 5000)]
    return json.dumps({"dsh_plugin_packages": [], "messages": messages}, ensure_ascii=False).encode()


def scan(_):
    tokens, figures = [value(str(number)) for number in range(200)], {}
    cases = {
        "1 MiB": (1, tokens),
        "32 MiB": (32, tokens),
        "32 MiB, one a phrase": (32, [*tokens[1:], "almost-silent-mountain"]),
    }
    for name, (size, values) in cases.items():
        tripwire = Tripwire(Secret(text.encode(), "bench") for text in values)
        body, times = model_request(size * MIB), []
        for _ in range(5):
            began = time.process_time()
            assert not list(tripwire.find(strip_extensions(body)[0]))
            times.append(time.process_time() - began)
        figures[name] = statistics.median(times) * 1000 * MIB / len(body)
    yield "Stripping and scanning for 200 secrets, ms per MiB", figures
