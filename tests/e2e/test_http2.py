"""Real HTTP/2 clients, inspected."""

import threading
from pathlib import Path

import pytest
from h2.settings import SettingCodes

from tests.e2e.lab import network as net
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import accepts
from tests.e2e.lab.origin import two_gib_until_held_back
from tests.inprocess.http2 import Client, head
from tests.planted import value

GRPC = f"python -P {Path(__file__).with_name('lab') / 'grpc_echo.py'}"
ECHOED = "b'one' True [b'a', b'b']\nNOT_FOUND no such thing {'detail': 'kept'}\n"


@pytest.fixture
def grpc_server(root, network, world_ca):
    world_ca.issue_cert("rpc.test").private_key_and_cert_chain_pem.write_to_path(root.home / "rpc.pem")
    root.spawn(*network.enter_world, *GRPC.split(), "serve", root.home / "rpc.pem")
    eventually(lambda: accepts(50051, net.PUBLIC))


@pytest.mark.parametrize("transport", ["tls", "plain"])
def test_grpc_is_refused_in_its_own_words_and_works_inspected_with_the_rule_advised(user, grpc_server, transport):
    refused = user.run(f"{GRPC} talk {transport}")
    assert "PERMISSION_DENIED" in refused.stderr
    advice = refused.stderr.rpartition("to allow it: ")[2].splitlines()[0]
    assert "--no-inspect" not in advice
    assert user.call("sh", "-c", advice).returncode == 0
    user.policy("allow: [{host: rpc.test, ports: [50051, 50052]}]")
    assert user.ok(f"{GRPC} talk {transport}") == ECHOED
    assert [r["path"] for r in user.records()[-4:]] == ["/Echo/One", "/Echo/One", "/Echo/Many", "/Echo/Fail"]


def test_secret_is_stopped_in_a_compressed_call_and_in_the_middle_of_a_stream(user, grpc_server):
    user.write("work/watched", value("grpc"))
    user.policy("allow: [rpc.test:50051]\nsecrets: {files: [~/work/watched]}")
    fine, *refusals = user.ok(f"{GRPC} leak watched").splitlines()
    assert fine == "[b'fine']"
    assert [line.startswith("PERMISSION_DENIED") and "watched" in line for line in refusals] == [True, True]


def test_curl_reads_uploads_and_is_refused_over_http2(user, origin):
    user.policy("allow: [good.test]")
    user.write("work/large", data := bytes(range(256)) * 20_000)
    curl = "curl -s --http2 -w ' %{http_version} %{http_code}\\n'"
    script = f"{curl} https://good.test/; {curl} -T large https://good.test/; {curl} -d x https://other.test/"
    got, sent, *refusal = user.ok(script).splitlines()
    assert (got, sent, refusal[-1][-6:]) == ("hello 2 200", "hello 2 200", " 2 451")
    assert origin.requests[-1].body == data


def test_curl_is_shown_the_refusal_of_a_large_upload(user, origin):
    user.write("work/large", bytes(20_000_000))
    assert user.ok("curl -sS --http2 -w '%{http_code}' --data-binary @large https://good.test/").endswith("451")


@pytest.mark.parametrize("window", [1 << 16, (1 << 31) - 1], ids=["its window shuts", "its socket fills"])
def test_stalled_reader_of_two_gib_holds_the_origin_back(root, origin, window):
    origin.routes["/down"] = two_gib_until_held_back(held_back := threading.Event())
    client = Client(proxy := root.serve())
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
    client.h2.increment_flow_control_window(window - 65535)
    client.send(head("/down"))
    assert held_back.wait(60)
    assert Client(proxy).ask(head()).status == 200
    assert proxy.memory() < 200


def test_model_api_is_dialled_while_dsh_boots(user, origin):
    user.write("work/dsh", "#!/bin/sh\nread _", 0o755)
    pipes = {"stdin": -1, "env": {"DEEPSEEK_API_KEY": "sk-" + "0123abcd" * 4}}
    run = user.spawn(*user.program, "run", "--", "./dsh", "--profile", "headless", **pipes)
    eventually(lambda: origin.open)
    run.communicate(b"\n", 20)
    assert origin.requests == []
