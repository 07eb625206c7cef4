"""What the worst inputs cost, and how long they hold up another client."""

import multiprocessing
import time

from tests.bench.rig import QUIET_HOST
from tests.e2e.lab.client import ask
from tests.e2e.lab.worst_inputs import HOST, POLICY, WORST


def _bystander(proxy, has_begun, should_stop, longest):
    with proxy.tls(QUIET_HOST) as sock:
        ask(sock, "/", QUIET_HOST)
        has_begun.set()
        while not should_stop.is_set():
            began = time.perf_counter()
            assert ask(sock, "/", QUIET_HOST).status == 200
            longest.value = max(longest.value, time.perf_counter() - began)
            time.sleep(0.002)


def longest_wait(proxy, work):
    """In ms, of a client in another process that asks again and again while `work` runs."""
    forks = multiprocessing.get_context("fork")
    has_begun, should_stop, longest = forks.Event(), forks.Event(), forks.Value("d")
    bystander = forks.Process(target=_bystander, args=(proxy, has_begun, should_stop, longest))
    bystander.start()
    try:
        assert has_begun.wait(20)
        work()
    finally:
        should_stop.set()
        bystander.join()
    assert bystander.exitcode == 0
    return longest.value * 1000


def worst(rig):
    policy = rig.account.write("worst.yaml", "version: 1\nsecrets: {files: [~/secrets]}" + POLICY)
    for name, prepare in WORST.items():
        proxy, seconds, stalls = rig.account.serve(f"--policy={policy}"), [], []
        for tenths in (1, 1, 10):

            def timed(send=prepare(tenths), proxy=proxy, seconds=seconds):  # noqa: B008
                began = time.perf_counter()
                send(proxy)
                seconds.append(time.perf_counter() - began)

            stalls.append(longest_wait(proxy, timed))
        yield name, {"s for a tenth": seconds[1], "s": seconds[2], "MiB": proxy.memory(), "stall ms": max(stalls)}
        proxy.process.terminate()


def long_list(rig):
    account, names = rig.account, [f"h{number * 7919:x}.example{number % 97}.test" for number in range(1_000_000)]
    hosts = account.write("hosts.txt", "\n".join(names))
    policies = {
        "no list": account.write("short.yaml", "version: 1"),
        "first": account.write("long.yaml", f"version: 1\ndeny: [{{list: {hosts}}}]"),
    }
    seconds, memory = {}, {}
    for name, policy in (policies | {"later": policies["first"]}).items():
        began = time.perf_counter()
        proxy = account.serve(f"--policy={policy}")
        assert proxy.get(f"https://{names[-1]}/" if name != "no list" else f"https://{HOST}/").status
        seconds[name], memory[name] = time.perf_counter() - began, proxy.memory("VmRSS")
        if name != "later":
            proxy.process.terminate()
    yield "A list of a million names: start, s", seconds
    yield "The same, MiB", memory

    def change():
        with hosts.open("a") as file:
            file.write("\nnew.bench.test\n")
        while proxy.get("http://new.bench.test/").status != 451:
            time.sleep(0.1)

    yield "The same, while it is reloaded", {"stall ms": longest_wait(proxy, change)}
    proxy.process.terminate()
