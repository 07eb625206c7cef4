"""`serve` in production."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.lab import network as net
from tests.e2e.lab.client import Client, ask, eventually, read_reply, read_to_end, start_reply
from tests.e2e.lab.machine import accepts, children, free_port, read_records
from tests.e2e.lab.network import mount
from tests.planted import b64


def admin_get(port, path):
    with Client(port, None).connect() as sock:
        return ask(sock, path)


def metrics(port):
    families = text_string_to_metric_families(admin_get(port, "/metrics").body.decode())
    return {
        (s.name.removeprefix("dsh_egress_"), *reversed(s.labels.values())): s.value for f in families for s in f.samples
    }


def ca_flags(account, ca, not_after=None):
    certificate = ca.cert_pem.bytes()
    if not_after:
        old, key = (
            x509.load_pem_x509_certificate(certificate),
            serialization.load_pem_private_key(ca.private_key_pem.bytes(), None),
        )
        draft = x509.CertificateBuilder(
            old.issuer, old.subject, old.public_key(), 1, old.not_valid_before_utc, not_after, list(old.extensions)
        )
        certificate = draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return (
        f"--ca-cert={account.write('ca.crt', certificate)}",
        f"--ca-key={account.write('ca.key', ca.private_key_pem.bytes())}",
    )


def test_env_points_a_shell_at_serve(root):
    proxy = root.serve()
    script = f"""eval "$(dsh-egress env --listen 127.0.0.1:{proxy.port})"; curl -s https://good.test/
        dsh-egress run -- curl -s https://good.test/"""
    result = root.call("sh", "-c", script, env={"no_proxy": "good.test"})
    assert (result.stdout, "weak form" in result.stderr, len(proxy.records(2))) == ("hellohello", True, 2)


def test_ca_is_kept_across_restarts_and_only_its_certificate_is_public(root):
    first = root.serve().ca_file.read_bytes()
    assert (root.serve().ca_file.read_bytes(), b"PRIVATE" in first) == (first, False)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in root.state.iterdir()}
    assert modes == {"ca.pem": 0o644, "ca-key.pem": 0o600, "audit.jsonl": 0o600}


@pytest.mark.parametrize("key_type", [trustme.KeyType.RSA, trustme.KeyType.ECDSA])
def test_organisations_intermediate_ca_is_used(root, key_type):
    company = trustme.CA()
    proxy = root.serve(*ca_flags(root, company.create_child_ca(key_type)))
    proxy.ca_file = root.write("company.pem", company.cert_pem.bytes())
    assert proxy.get("https://good.test/").status == 200


@pytest.mark.parametrize("workers", ["1", "2"])
def test_serve_does_not_run_on_with_an_expired_ca(root, workers):
    flags = ca_flags(root, trustme.CA(), datetime.now(UTC) + timedelta(seconds=3))
    for _ in ("expires while running", "expired at start"):
        result = root.cli("serve", f"--listen=127.0.0.1:{free_port()}", f"--workers={workers}", *flags)
        assert (result.returncode, "the CA expired" in result.stderr) == (2, True)


def test_admin_endpoints_and_their_bounded_labels(root):
    admin = free_port()
    root.policy(
        f"unlisted: allow\nrevision: 7\ndeny: ['**.bad.test']\nallow: [{{host: localhost, ports: [{admin}], private: true}}, {{host: {net.MACHINE}, ports: [{admin}], private: true}}]"
    )
    proxy = root.serve(f"--admin-listen=0.0.0.0:{admin}")
    assert [admin_get(admin, path).status for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    before = metrics(admin)
    proxy.post("https://good.test/", b"abc")
    for number in range(3):
        proxy.get(f"https://{number}.bad.test/")
    for host in ("localhost", "127.1", "[::ffff:127.0.0.1]", "0.0.0.0", net.MACHINE):
        assert proxy.get(f"http://{host}:{admin}/metrics").reason == "non_public_address"
    proxy.records(9)
    with proxy.tls():
        eventually(lambda: metrics(admin)["open_connections",] == 1)
    after = metrics(admin)
    assert after.keys() == before.keys()
    expected = {("decisions_total", "allow", "none"): 1, ("decisions_total", "deny", "denied_by_rule"): 3}
    expected |= {
        ("bytes_total", "out"): sum(record["bytes_out"] for record in proxy.records()),
        ("bytes_total", "in"): 5,
        ("policy_revision",): 7,
        ("request_duration_seconds_count",): 9,
    }
    assert expected.items() <= after.items()
    assert 0 < after["policy_age_seconds",] < 600


@pytest.mark.parametrize("address", ["0.0.0.0", "[::]", net.MACHINE])
def test_never_an_open_proxy(root, address):
    result = root.cli("serve", f"--listen={address}:{free_port()}")
    assert (result.returncode, "open proxy" in result.stderr) == (2, True)


def test_client_ranges_and_logins(root, network, origin):
    port = free_port()
    logins = root.write("clients", "\ufeff# who\r\nci:pass:word\r\n\r\nlaptop:other\r\n")
    root.spawn(
        *root.program, "serve", f"--listen=[::]:{port}", f"--allow-client={net.SECOND}", f"--clients-file={logins}"
    )
    eventually(lambda: accepts(port))

    def curl(source, login, url="http://good.test/"):
        words = ["--interface", source, "-x", f"http://{login}{net.MACHINE}:{port}", "--proxy-anyauth", "-k", url]
        return root.call(*network.enter_world, "curl", "-so", "/dev/null", "-w", "%{http_code}", *words).stdout

    assert [curl(net.PUBLIC, "laptop:other@"), curl(net.SECOND, ""), curl(net.SECOND, "ci:other@")] == [
        "451",
        "407",
        "407",
    ]
    assert origin.connections == []
    assert [curl(net.SECOND, "ci:pass%3Aword@"), curl(net.SECOND, "laptop:other@", "https://good.test/")] == [
        "200",
        "200",
    ]
    eventually(lambda: [r["client"] for r in root.records() if r["verdict"] == "allow"] == ["ci", "laptop"])
    assert b64("laptop:other").encode() not in origin.everything()


def test_workers_share_metrics_and_a_rotating_log_and_a_dead_one_is_replaced(root):
    admin = free_port()
    root.policy("deny: [bad.test]")
    proxy = root.serve("--workers=3", f"--admin-listen=127.0.0.1:{admin}", "--audit-max-bytes=80000")
    workers = eventually(lambda: len(children(proxy.process.pid)) == 3 and children(proxy.process.pid))

    def load():
        with ThreadPoolExecutor(12) as pool:
            assert set(pool.map(lambda _: proxy.get("http://good.test/").status, range(200))) == {200}

    load()
    eventually(lambda: metrics(admin)["decisions_total", "allow", "none"] == 200)
    root.policy("broken")
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: len(set(children(proxy.process.pid)) - set(workers)) == 3)
    load()
    assert proxy.get("http://bad.test/").status == 451
    eventually(lambda: metrics(admin)["decisions_total", "allow", "none"] == 400)
    proxy.process.terminate()
    assert proxy.process.wait(30) == 0
    files = list(root.state.glob("audit.jsonl*"))
    assert (len(files) > 2, sum(len(read_records(file)) for file in files)) == (True, 401)
    assert len(root.cli("log", "--json").stdout.splitlines()) == 401


def test_workers_do_not_outlive_a_killed_supervisor(root):
    proxy = root.serve("--workers=2")
    assert proxy.get("http://good.test/").status == 200
    proxy.process.kill()
    assert eventually(lambda: not accepts(proxy.port))


@pytest.mark.parametrize("way", ["serve", "workers", "mitmdump"])
def test_sigterm_stops_accepting_and_lets_streams_finish_to_a_deadline(root, origin, way):
    go_on = threading.Event()
    origin.routes["/finishes"] = lambda h: (h.start_events(), go_on.wait(30), h.chunk(b"end"), h.chunk(b""))
    origin.routes["/endless"] = lambda h: (h.start_events(), h.rfile.read(1))
    env = {"DSH_EGRESS_DRAIN_SECONDS": "3", "DSH_EGRESS_WORKERS": "2" if way == "workers" else "1"}
    proxy = root.serve(through=way.replace("workers", "serve"), env=env)
    with proxy.open("https://good.test/finishes") as one, proxy.open("https://good.test/endless") as two:
        finishing, _ = start_reply(one), start_reply(two)
        proxy.process.terminate()
        eventually(lambda: not accepts(proxy.port))
        go_on.set()
        assert (finishing.read(), read_to_end(two), proxy.process.wait(30)) == (b"end", b"", 0)
    assert [(r["path"], r["aborted"]) for r in proxy.records()] == [("/finishes", False), ("/endless", True)]


@pytest.mark.parametrize("way", ["serve", "workers", "mitmdump"])
def test_client_that_connected_before_sigterm_is_served_though_it_was_still_queued(root, way):
    """A balancer tries elsewhere after a refused connection, but not after one that was made and then reset."""
    env = {"DSH_EGRESS_WORKERS": "2" if way == "workers" else "1"}
    proxy = root.serve(through=way.replace("workers", "serve"), env=env)
    assert proxy.get("http://good.test/").status == 200
    os.killpg(proxy.process.pid, signal.SIGSTOP)
    queued = [proxy.open("http://good.test/") for _ in range(90)]  # mitmproxy queues 100
    proxy.process.terminate()
    os.killpg(proxy.process.pid, signal.SIGCONT)
    assert ({read_reply(sock).status for sock in queued}, proxy.process.wait(30)) == ({200}, 0)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_connection_made_while_serve_stops_is_refused_or_served_and_never_reset(root, workers):
    proxy, statuses = root.serve(f"--workers={workers}"), []

    def until_refused():
        with contextlib.suppress(ConnectionRefusedError):
            while True:
                statuses.append(proxy.get("http://good.test/").status)

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(until_refused) for _ in range(16)]
        eventually(lambda: len(statuses) > 50)
        os.killpg(proxy.process.pid, signal.SIGINT)  # as Ctrl-C does: to the workers as well
    assert ({client.exception() for client in clients}, set(statuses)) == ({None}, {200})
    assert proxy.process.wait(30) == 0


def test_worker_that_is_stopped_alone_leaves_the_port_open(root):
    proxy = root.serve("--workers=2")
    workers = eventually(lambda: len(children(proxy.process.pid)) == 2 and children(proxy.process.pid))
    os.kill(workers[0], signal.SIGTERM)
    eventually(lambda: set(children(proxy.process.pid)) - set(workers))
    assert proxy.get("http://good.test/").status == 200


def test_full_disk_refuses_requests_until_there_is_room_and_loses_no_record(root, origin):
    disk, admin = root.home / "disk", free_port()
    disk.mkdir()
    mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", disk)
    try:
        proxy = root.serve(f"--audit-log={disk}/audit", f"--admin-listen=127.0.0.1:{admin}")
        subprocess.run(f"cat /dev/zero > {disk}/filler", shell=True, capture_output=True)
        reply = proxy.get("https://good.test/")
        assert (reply.status, "audit log" in reply.error["message"], origin.connections) == (502, True, [])
        assert admin_get(admin, "/readyz").status == 503
        (disk / "filler").unlink()
        assert proxy.get("https://good.test/").status == 200
        eventually(lambda: [r["status"] for r in read_records(disk / "audit")] == [502, 200])
    finally:
        subprocess.run(["umount", "--lazy", disk])
    assert "cannot write the audit log" in root.cli("serve", "--audit-log=/dev/full").stderr


def test_log_follows_across_a_torn_line_and_rotation(root):
    root.write(root.state / "audit.jsonl", '{"version":1,"time":"20')
    root.policy("deny: [bad.test]")
    proxy = root.serve("--audit-max-bytes=1024")
    follower = root.spawn(*root.program, "log", "--follow", "--denied", "--json", stdout=subprocess.PIPE)
    for number in range(8):
        proxy.get("http://good.test/")
        proxy.get(f"http://bad.test/{number}")
        assert json.loads(follower.stdout.readline())["path"] == f"/{number}"


def test_sighup_reopens_a_log_that_was_renamed(root):
    proxy, log = root.serve(), root.state / "audit.jsonl"
    log.rename(root.state / "old")
    proxy.process.send_signal(signal.SIGHUP)
    eventually(log.exists)
    assert (proxy.get("http://good.test/").status, len(proxy.records(1))) == (200, 1)


def test_serve_does_not_take_itself_for_its_parent(root):
    port = free_port()
    root.spawn(*root.program, "serve", f"--listen=127.0.0.1:{port}", env={"HTTPS_PROXY": f"http://localhost:{port}"})
    eventually(lambda: accepts(port))
    assert Client(port, root.state / "ca.pem").get("https://good.test/").status == 200


def test_replacement_worker_knows_the_current_logins_and_secrets(root):
    secret, logins = "a1b2c3d4e5f6g7h8i9j0", root.write("clients", "kept:1\nrevoked:2\n")
    proxy = root.serve("--workers=2", f"--clients-file={logins}", env={"TOKEN": secret})
    workers = eventually(lambda: len(children(proxy.process.pid)) == 2 and children(proxy.process.pid))
    logins.write_text("kept:1\n")
    root.policy("secrets: {variables: [TOKEN]}")
    eventually(lambda: "is in force" in proxy.output)
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: len(set(children(proxy.process.pid)) - set(workers)) == 2)

    def status(login, path):
        return proxy.get(f"http://good.test/{path}", {"Proxy-Authorization": f"Basic {b64(login)}"}).status

    assert [status("kept:1", ""), status("revoked:2", ""), status("kept:1", secret)] == [200, 407, 451]
