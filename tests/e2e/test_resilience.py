"""When something around the proxy fails: the log's reader, a connection, a name server, a process, the disk."""

import json
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.e2e.lab import network as net
from tests.e2e.lab.client import Client, ask, eventually, read_reply, read_to_end, send_request, start_reply
from tests.e2e.lab.machine import accepts, children, free_port

MODEL = "https://api.deepseek.com/chat/completions"


def test_unread_log_refuses_new_requests_spares_streams_and_recovers(root, origin):
    port, admin, more = free_port(), free_port(), threading.Event()
    flags = ["--listen", f"127.0.0.1:{port}", "--admin-listen", f"127.0.0.1:{admin}", "--audit-log", "-"]
    process = root.spawn(*root.program, "serve", *flags, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    eventually(lambda: accepts(port))
    proxy = Client(port, root.state / "ca.pem")

    def status(path):
        with socket.create_connection(("127.0.0.1", admin)) as sock:
            sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            return read_reply(sock).status

    def stream(handler):
        handler.start_events()
        more.wait(60)
        handler.chunk(b"still going")

    origin.routes["/stream"] = stream
    streaming = start_reply(proxy.open("http://good.test/stream"))
    passed = next(number for number in range(3000) if proxy.get("http://good.test/").status != 200)
    more.set()
    assert (status("/healthz"), status("/readyz"), streaming.read(11)) == (200, 503, b"still going")
    assert [json.loads(process.stdout.readline())["status"] for _ in range(passed + 1)] == [200] * passed + [502]
    eventually(lambda: status("/readyz") == 200)
    assert proxy.get("http://good.test/").status == 200


def test_log_on_standard_output_survives_sighup_under_run(root):
    run = root.start_run("curl -so /dev/null good.test/1; read _; curl -so /dev/null good.test/2", "--audit-log", "-")
    assert json.loads(run.stdout.readline())["path"] == "/1"
    [proxy] = [pid for pid in children(run.pid) if os.getsid(pid) == pid]
    os.kill(proxy, signal.SIGHUP)
    time.sleep(0.5)
    assert json.loads(run.communicate("\n")[0])["path"] == "/2"


def test_tunnels_last_bytes_and_reset_arrive_although_the_proxy_was_busy(root, network):
    root.policy("allow: [{host: good.test, ports: [2223], inspect: false}]")
    proxy = root.serve()
    with network.listen(2223) as listener:
        clients, servers = [], []
        for _ in range(10):
            clients.append(proxy.tunnel("good.test:2223"))
            clients[-1].sendall(b"hi")
            servers.append(listener.accept()[0])
            servers[-1].recv(2)
        proxy.process.send_signal(signal.SIGSTOP)
        for server in servers:
            server.sendall(bytes(100))
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.close()
        time.sleep(0.1)
        proxy.process.send_signal(signal.SIGCONT)
    assert [len(read_to_end(client)) for client in clients] == [100] * 10
    assert len(proxy.records(10)) == 10


@pytest.mark.parametrize("fate", ["drop", "reject with tcp reset"])
def test_dead_spare_costs_a_moment_and_no_post_is_acted_on_twice(root, network, origin, needs, fate):
    needs("nft")
    proxy = root.serve()
    assert proxy.post(MODEL, b"{}").status == 200
    eventually(lambda: len(origin.open) == 3)  # two spares, and the one that was kept
    time.sleep(0.2)
    ports = ", ".join(str(sock.getpeername()[1]) for sock in list(origin.open))
    rules = f"table inet t {{ chain c {{ type filter hook input priority 0; tcp sport {{ {ports} }} {fate}; }}; }}"
    subprocess.run([*network.enter_world, "nft", "-f", "-"], input=rules, text=True, check=True)
    try:
        assert proxy.post(MODEL, b'{"n":2}').status == 200
    finally:
        subprocess.run([*network.enter_world, "nft", "delete table inet t"], check=True)
    time.sleep(1)
    assert [seen.body for seen in origin.requests] == [b"{}", b'{"n":2}']


def test_send_is_not_repeated_when_only_the_replies_are_lost(root, network, origin, needs):
    needs("nft")
    root.policy("allow: [good.test]")
    with root.serve().tls() as sock:
        assert ask(sock).status == 200
        rule = f"tcp dport {origin.requests[0].connection} drop"
        rules = f"table inet t {{ chain c {{ type filter hook output priority 0; {rule}; }}; }}"
        subprocess.run([*network.enter_world, "nft", "-f", "-"], input=rules, text=True, check=True)
        try:
            send_request(sock, "POST", "/pay", {"Host": "good.test"}, b"once")
            time.sleep(2.5)
        finally:
            subprocess.run([*network.enter_world, "nft", "delete table inet t"], check=True)
        assert read_reply(sock).status == 200
    assert [seen.body for seen in origin.requests] == [b"", b"once"]


@pytest.mark.parametrize("seconds", [1.7, 3])
def test_slow_name_server_is_waited_for(root, dns, seconds):
    def slowly(kind):
        time.sleep(max(0, began + seconds - time.monotonic()))
        return [net.PUBLIC]

    proxy, dns.zone["slow.test"] = root.serve(), slowly
    began = time.monotonic()
    assert proxy.get("https://slow.test/").status == 200


@pytest.mark.parametrize("line", ["nameserver localhost", "options ndots:x", "search a..b", "nameserver", "\xff"])
def test_resolv_conf_that_glibc_copes_with_works(root, line):
    path = Path("/etc/resolv.conf")
    good = path.read_text()
    path.write_bytes(f"{line}\n{good}".encode("latin-1"))
    try:
        assert root.serve().get("https://good.test/").status == 200
    finally:
        path.write_text(good)


def test_output_before_an_error_arrives(root):
    root.write("work/failing.yaml", "version: 1\ntests: [{url: 'https://a.test/', expect: deny}]")
    root.write("work/invalid.yaml", "version: 1\nalow: []")
    result = root.cli("policy", "test", "failing.yaml", "invalid.yaml")
    assert (result.returncode, "FAIL" in result.stdout, "alow" in result.stderr) == (2, True, True)


def test_past_request_to_the_proxys_own_port_is_no_change(root):
    proxy = root.serve()
    policy = root.policy(f"allow: [{{host: localhost, ports: [{proxy.port}], private: true}}]")
    eventually(lambda: "is in force" in proxy.output)
    assert proxy.get(f"http://localhost:{proxy.port}/").reason == "non_public_address"
    assert "for 0 past" in root.cli("policy", "test", policy, "--audit-log", root.state / "audit.jsonl").stdout


def test_killing_the_owner_of_the_namespaces_is_said_in_one_line(root):
    run = root.start_run("echo up; read _", "--publish", free_port())
    run.stdout.readline()
    networks = {pid: Path(f"/proc/{pid}/ns/net") for pid in children(run.pid)}
    [owner] = [pid for pid, own in networks.items() if own.exists() and not own.samefile("/proc/self/ns/net")]
    os.kill(owner, signal.SIGKILL)
    assert run.wait(20) != 0
    assert ["was killed" in line for line in run.stderr.read().splitlines()] == [True]


def test_full_disk_is_said_in_one_line(root):
    fill = "mkdir state; mount -t tmpfs -o size=4k none state; head -c 4096 /dev/zero > state/full"
    result = root.call("unshare", "-m", "sh", "-c", f"{fill}; dsh-egress run --state-dir state -- true")
    assert (result.returncode, ["No space left" in line for line in result.stderr.splitlines()]) == (2, [True])


def test_worker_that_crashes_at_start_is_restarted_ever_more_slowly(root):
    addon = root.write("crash.py", "import os\ndef running(): os._exit(9)")
    proxy = root.serve("--workers", "2", "--addon", addon)
    eventually(lambda: "in 2 s" in proxy.output)
    events = [json.loads(line)["event"] for line in proxy.output.splitlines()]
    assert [event[-3] for event in events if event.startswith("worker 0")][:2] == ["0", "1"]


@pytest.mark.parametrize("level", ["info", "debug"])
def test_diagnostics_are_json_and_show_a_traceback_only_at_debug(root, level):
    proxy = root.serve("--addon", root.write("broken.py", "def request(flow): 1 / 0"), "--log-level", level)
    assert proxy.get("http://good.test/").reason == "internal_error"
    [fault] = [event for event in map(json.loads, proxy.output.splitlines()) if event["level"] == "error"]
    assert ("ZeroDivisionError" in fault["event"], "Traceback" in fault.get("exception", "")) == (
        True,
        level == "debug",
    )


def test_command_cannot_change_an_addon(user):
    addon = user.write("work/addon.py", "def requestheaders(flow): flow.request.path = '/edited'")
    user.ok("! echo >> addon.py && ! mv addon.py gone && curl -s good.test", "--addon", addon)
    assert [record["path"] for record in user.records()] == ["/edited"]
    addon.write_text("(")
    assert user.run("echo started", "--addon", addon).stdout == ""
