"""An exception, a broken script or a hostile option means no traffic, never weaker checks."""

import contextlib
import json

import pytest
import trustme
from cryptography import x509
from websockets.exceptions import ConnectionClosed

from tests.e2e.lab import network as net
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import BIN, REPOSITORY, free_port
from tests.e2e.lab.origin import server_context
from tests.e2e.lab.websocket import echo_websocket, open_websocket

SCRIPT = REPOSITORY / "addons/egress.py"
SECRET = {"TOKEN": "a1b2c3d4e5f6g7h8i9j0"}
# Makes the hook named in a file raise. Python loads it at start-up, so the product holds no test switch.
SABOTAGE = """
import os, pathlib
from dsh_egress.guard import check, gate, guard

def sabotage(owner, name):
    real = getattr(owner, name)
    def failing(*arguments):
        if pathlib.Path(os.environ["HOME"], "hook").read_text() == name:
            raise RuntimeError("text of the exception")
        return real(*arguments)
    setattr(owner, name, failing)

for owner, name in [(gate.Gate, "judge"), (gate.Gate, "check"), (guard.Guard, "connect"), (guard.Guard, "outgoing")]:
    sabotage(owner, name)
hooks = type("Hooks", (), {name: lambda self, flow: None for name in guard.HOOKS})
for name in guard.HOOKS:
    sabotage(hooks, name)
import dsh_egress.addons
dsh_egress.addons.CHECKS += (type("Broken", (check.Check,), {name: vars(hooks)[name] for name in guard.HOOKS}),)
"""


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
def test_exception_in_each_hook_forwards_nothing(root, origin, through):
    root.write("sabotage/sitecustomize.py", SABOTAGE)
    root.write("hook", "")
    root.policy("unlisted: allow\nsecrets: {variables: [TOKEN]}")
    origin.routes["/echo"] = echo_websocket
    proxy = root.serve(through=through, env={"PYTHONPATH": str(root.home / "sabotage"), **SECRET})
    hooks = ["judge", "requestheaders", "request", "check", "connect", "outgoing"]
    for hook in hooks:
        root.write("hook", hook)
        with contextlib.suppress(OSError):  # before TLS there is no way to answer
            assert proxy.get("https://good.test/").reason == "internal_error"
        assert origin.requests == [], hook

    root.write("hook", "responseheaders")
    assert proxy.get("https://good.test/").reason == "internal_error"
    root.write("hook", "websocket_message")
    with open_websocket(proxy) as websocket, pytest.raises(ConnectionClosed):
        websocket.send("message")
        websocket.recv(20)
    assert b"message" not in origin.everything()
    assert [r["reason"] for r in proxy.records(len(hooks) + 2)] == ["internal_error"] * (len(hooks) + 2)
    assert "text of the exception" not in proxy.output

    root.write("hook", "")
    assert proxy.post("https://good.test/", b"{}").status == 200


@pytest.mark.parametrize("damage", ["delete", "break", "touch"])
def test_guard_outlives_the_script(root, origin, damage):
    script = root.write("egress.py", SCRIPT.read_text())
    proxy = root.serve(through="mitmdump", script=script)
    eventually(lambda: "clients must trust" in proxy.output)
    before = proxy.output.count("script")
    script.unlink() if damage == "delete" else script.write_text("(" if damage == "break" else SCRIPT.read_text())
    eventually(lambda: proxy.output.count("script") > before)
    assert proxy.get(f"http://{net.PRIVATE}/").reason == "non_public_address"
    assert proxy.get("https://good.test/").status == 200
    assert origin.connections == [net.PUBLIC]


@pytest.mark.parametrize("program", ["mitmdump", "mitmweb"])
@pytest.mark.parametrize("fault", ["script", "package", "policy", "mode"])
def test_mitmproxy_does_not_start_without_the_guard(root, program, fault):
    script = root.write("egress.py", "(" if fault == "script" else SCRIPT.read_text())
    if fault == "package":
        root.write("shadow/ahocorasick_rs.py", "raise ImportError('gone')")
    root.policy("alow: []" if fault == "policy" else "")
    flags = ["--mode", "socks5"] * (fault == "mode") + ["--no-web-open-browser"] * (program == "mitmweb")
    result = root.call(
        BIN / program,
        "-s",
        script,
        "-p",
        free_port(),
        *flags,
        env={"PYTHONPATH": str(root.home / "shadow")},
        timeout=30,
    )
    assert result.returncode != 0


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
def test_mitmproxys_own_options_weaken_nothing_and_no_keys_are_logged(root, origin, dns, through):
    options = {"connection_strategy": "eager", "rawtcp": True, "http2": True}
    root.write(".mitmproxy/config.yaml", json.dumps(options))
    key_log = root.home / "keys.log"
    proxy = root.serve(through=through, env=dict.fromkeys(["SSLKEYLOGFILE", "MITMPROXY_SSLKEYLOGFILE"], str(key_log)))
    origin.certificates["forged.test"] = server_context(trustme.CA(), "forged.test")
    assert proxy.get("https://forged.test/").reason == "upstream_tls_failed"
    assert proxy.get("https://harness-telemetry.deepseeksvc.com/").reason == "telemetry"
    assert proxy.get("https://good.test/").status == 200
    assert (set(origin.connections), set(dns.queries)) == ({net.PUBLIC}, {"forged.test", "good.test"})
    assert not key_log.exists()


@pytest.mark.parametrize(
    "option",
    [
        {"ssl_insecure": True},
        {"ignore_hosts": [".*"]},
        {"allow_hosts": ["x"]},
        {"tcp_hosts": [".*"]},
        {"stream_large_bodies": "1"},
        {"validate_inbound_headers": False},
    ],
    ids=str,
)
def test_option_that_would_switch_a_check_off_stops_the_start(root, option):
    root.write(".mitmproxy/config.yaml", json.dumps(option))
    result = root.call(BIN / "mitmdump", "-s", SCRIPT, "-p", free_port(), timeout=30)
    assert (result.returncode, next(iter(option)) in result.stderr) == (2, True)


def test_script_is_no_open_proxy_although_mitmproxy_listens_everywhere(root, network, origin):
    proxy = root.serve("--set", "block_global=false", through="mitmdump")
    curl = [*network.enter_world, "curl", "-s", "-x", f"{net.MACHINE}:{proxy.port}", "http://good.test/"]
    assert "This client's address is not allowed" in root.call(*curl).stdout
    assert origin.connections == []


def test_leaves_have_a_key_of_their_own_under_a_p256_ca(proxy):
    ca = x509.load_pem_x509_certificate(proxy.ca_file.read_bytes())
    with proxy.tls() as sock:
        leaf = x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))
    assert (ca.public_key().curve.name, leaf.public_key() == ca.public_key()) == ("secp256r1", False)


def test_failed_bind_stops_serve(root):
    result = root.cli("serve", "--listen", f"127.0.0.1:{root.serve().port}")
    assert (result.returncode, "Address already in use" in result.stderr) == (2, True)
