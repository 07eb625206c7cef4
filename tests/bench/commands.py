"""How long our commands take."""

import json
import statistics
import subprocess
import time
import timeit
import urllib.request
from pathlib import Path

from dsh_egress.model.host import Host
from dsh_egress.policy.decide import Machine, Request, decide
from tests.e2e.lab import network as net
from tests.e2e.lab.asking import Console
from tests.e2e.lab.client import eventually
from tests.planted import plant
from tests.policies import policy_of


def wall(account, *argv, times=9, **options):
    def once():
        began = time.perf_counter()
        result = account.call(*argv, **options)
        assert result.returncode == 0, result.stderr
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def start(rig):
    plant((account := rig.account).home)
    commands = {"true": ["true"], "curl": ["curl", "-s", "https://www.bench.test/"]}
    yield "All of `run`, s", {name: wall(account, "dsh-egress", "run", "--", *argv) for name, argv in commands.items()}


def serving(rig):
    def until_served(through):
        began = time.perf_counter()
        proxy = rig.account.serve(through=through, state=rig.home / f"state-{began}")
        assert proxy.get("https://www.bench.test/chat/completions").status == 200
        taken = time.perf_counter() - began
        proxy.process.terminate()
        proxy.process.wait()
        return taken

    yield (
        "From start to the first answer, s",
        {way: statistics.median(until_served(way) for _ in range(5)) for way in ("serve", "mitmdump")},
    )
    path, times = rig.account.write("changing.yaml", "version: 1"), []
    proxy = rig.account.serve(f"--policy={path}")
    for number in range(10):
        time.sleep(number * 0.04)
        began = time.perf_counter()
        path.write_text(f"version: 1\ndeny: [h{number}.bench.test]")
        eventually(lambda url=f"http://h{number}.bench.test/": proxy.get(url).status == 451)
        times.append(time.perf_counter() - began)
    proxy.process.terminate()
    yield "A changed policy takes effect, s", {"longest of ten": max(times)}


def check(rig):
    urls = [f"https://h{number}.bench.test/" for number in range(1000)]
    commands = {
        "--help": ["--help"],
        "check": ["check", urls[0]],
        "check --resolves-to": ["check", "--resolves-to", net.PUBLIC, urls[0]],
        "check of 1,000 names": ["check", *urls],
    }
    yield "Commands, s", {name: wall(rig.account, "dsh-egress", *argv, times=5) for name, argv in commands.items()}


def policy(rig):
    def rules(count):
        return "unlisted: deny\nallow:\n" + "".join(f'  - "**.h{number}.example.test"\n' for number in range(count))

    path = rig.account.write("large.yaml", "version: 1\n" + rules(50_000))
    words = ["check", f"--policy={path}", "--resolves-to", net.PUBLIC, "https://h7.example.test/"]
    yield "`check` with 50,000 hosts, s", {"dsh-egress": wall(rig.account, "dsh-egress", *words, times=3)}
    request, machine, figures = Request(Host("www.h7.example.test"), 443, "GET"), Machine(), {}
    for count in (10, 50_000):
        loaded = policy_of(rules(count))
        figures[f"{count} hosts"] = (
            min(timeit.repeat(lambda p=loaded: decide(p, request, machine), number=10_000)) * 100
        )
    yield "One decision, microseconds", figures


def report(rig):
    path = rig.www / "audit.jsonl"
    with path.open("w") as log:
        for number in range(1_000_000):
            refused = number % 20 == 0
            record = {
                "version": 1,
                "time": f"2027-01-{number // 40_000 + 1:02}T{number // 1700 % 24:02}:{number // 30 % 60:02}:00Z",
            }
            record |= {"verdict": "deny" if refused else "allow", "reason": "not_listed" if refused else None}
            record |= {"policy": "0" * 12, "method": "GET", "host": f"h{number % 9973}.test", "port": 443}
            record |= {
                "act": "read",
                "user": f"user{number % 2000}",
                "path": f"/a/{number}",
                "bytes_in": number,
                "removed": ["x-deepseek-harness-user-id"] * (number % 2),
            }
            print(json.dumps(record), file=log)
    for words in (
        ["report", "--output=report.html"],
        ["log"],
        ["log", "--json"],
        ["log", "--denied"],
        ["policy", "suggest"],
    ):
        began, figures = time.perf_counter(), {}
        process = rig.account.spawn("dsh-egress", *words, f"--audit-log={path}", stdout=subprocess.DEVNULL)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            figures["MiB"] = int(status[0]) / 1024 if status else figures["MiB"]
            time.sleep(0.02)
        assert process.returncode == 0
        yield f"`{' '.join(words)}` of a million records", {"s": time.perf_counter() - began} | figures
    yield "The console's feed of a million records", _feed(rig, path)
    path.unlink()


def _feed(rig, path):
    def seconds_to_ask(query):
        began = time.perf_counter()
        request = urllib.request.Request(f"{console.origin}/api/records?{query}", headers=login)
        with urllib.request.urlopen(request) as reply:
            count = sum(json.load(reply)["verdicts"].values())
        return time.perf_counter() - began, count

    began, console = time.perf_counter(), Console(rig.account, f"--audit-log={path}")
    login = {"Authorization": f"Bearer {console.token}"}
    while seconds_to_ask("")[1] < 1_000_000:
        time.sleep(0.3)
    figures = {"s to catch up": time.perf_counter() - began}
    figures |= {
        f"ms for {name}": seconds_to_ask(q)[0] * 1000 for name, q in (("a page", ""), ("a search", "words=h777."))
    }
    console.process.kill()
    return figures
