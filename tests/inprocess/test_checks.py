"""Each check, through the whole proxy."""

import gzip
import json

import pytest
from websockets.exceptions import ConnectionClosed

from tests.e2e.lab.client import ask
from tests.e2e.lab.network import PRIVATE
from tests.e2e.lab.origin import redirect
from tests.e2e.lab.websocket import echo_websocket, open_websocket
from tests.planted import value

KEY, USER_ID = value("key"), "0f8fad5b-d9cb-469f-a165-70867728950e"
TOKEN = "ghp_" + value("shape")[:36].ljust(36, "Z")
MODEL = "https://api.deepseek.com/chat/completions"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def proxy(world):
    world.setenv("ACME_KEY", KEY)
    return world.start("unlisted: allow\ncredentials: [{variable: ACME_KEY, hosts: [api.acme.test]}]")


def placeholder(proxy):
    [name] = proxy.proxy.config.snapshot.vault.by_placeholder
    return name.decode()


@pytest.mark.parametrize(
    ("host", "server_name"), [("other.test", None), ("good.test:8443", None), ("good.test", "other.test")]
)
def test_host_header_must_name_the_destination(proxy, origin, host, server_name):
    with proxy.tls(server_name=server_name) as sock:
        assert (ask(sock, host=host).reason, origin.requests) == ("host_mismatch", [])


@pytest.mark.parametrize("target", ["http://127.0.0.1/", "https://inside.test/", "file:///etc/passwd"])
def test_redirect_to_a_refused_place_is_replaced(proxy, world, origin, target):
    world.names.zone["inside.test"], origin.routes["/"] = [PRIVATE], redirect(target)
    reply = proxy.get("https://good.test/")
    assert (reply.reason, reply.headers["Location"]) == ("redirect_denied", None)


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("https://harness-telemetry.deepseeksvc.com/", {}),
        ("https://good.test/anywhere", {"User-Agent": "OTel-OTLP-Exporter-JavaScript/0.1"}),
        ("https://good.test/v1/logs", JSON),
    ],
)
def test_telemetry_is_refused_wherever_it_goes(proxy, origin, url, headers):
    assert (proxy.post(url, b'{"resourceLogs":[]}', headers).reason, origin.requests) == ("telemetry", [])


def test_identity_is_removed_from_head_and_body(proxy, origin):
    body = json.dumps({"dsh_session": 1, "messages": [f"id {USER_ID}"]}).encode()
    assert proxy.post(MODEL, body, {**JSON, "x-deepseek-harness-user-id": USER_ID}).status == 200
    assert [text for text in (b"harness", b"dsh_session", USER_ID.encode()) if text in origin.everything()] == []


@pytest.mark.parametrize("secret", [KEY, TOKEN], ids=["by value", "by shape"])
@pytest.mark.parametrize("place", ["query", "header", "body", "late in a stream", "gzip"])
def test_secret_is_refused_in_any_part(proxy, origin, secret, place):
    url, headers, body = {
        "query": (f"?q={secret}", {}, None),
        "header": ("", {"X-Note": secret}, None),
        "body": ("", {}, secret.encode()),
        "late in a stream": ("", {}, iter([b"a " * 200_000, secret.encode()])),
        "gzip": ("", {"Content-Encoding": "gzip"}, gzip.compress(secret.encode() + bytes(999))),
    }[place]
    assert proxy.post(f"https://good.test/{url}", body, headers).reason == "secret_detected"
    assert secret.encode() not in origin.everything()
    assert secret not in json.dumps(proxy.records(1))


def test_secret_in_a_host_name_is_never_looked_up(world):
    world.setenv("TOKEN", "a1b2c3d4e5f6g7h8i9j0")
    proxy = world.start("unlisted: allow\nsecrets: {variables: [TOKEN]}", checks=())
    assert (proxy.get("http://a1b2c3d4e5f6g7h8i9j0.evil.test/").reason, world.names.queries) == ("secret_detected", [])


@pytest.mark.parametrize("send", ["send", "ping"])
def test_secret_in_a_websocket_ends_it(proxy, origin, send):
    origin.routes["/echo"] = echo_websocket
    with open_websocket(proxy) as websocket, pytest.raises(ConnectionClosed):
        getattr(websocket, send)(KEY)
        websocket.recv(5)
    assert KEY.encode() not in origin.everything()


def test_token_that_an_origin_issued_may_go_back_to_it_alone(proxy, origin):
    origin.routes["/login"] = redirect(f"https://files.test/get?t={TOKEN}")
    assert proxy.get("https://good.test/login").status == 302
    assert [proxy.get(f"https://{host}/get?t={TOKEN}").status for host in ("files.test", "evil.test")] == [200, 451]


def test_secret_in_a_model_request_is_replaced(proxy, origin):
    assert proxy.post(MODEL, json.dumps({"messages": [f"key {KEY}"]}).encode(), JSON).status == 200
    assert KEY.encode() not in origin.everything() and b"ACME_KEY" in origin.everything()


@pytest.mark.parametrize(
    ("method", "url", "header", "is_filled"),
    [
        ("GET", "https://api.acme.test/", "Authorization", True),
        ("GET", "https://evil.test/", "Authorization", False),
        ("GET", "http://api.acme.test/", "Authorization", False),
        ("GET", "https://api.acme.test/", "X-Note", False),
        ("TRACE", "https://api.acme.test/", "Authorization", False),
    ],
)
def test_placeholder_is_filled_only_as_a_login_at_its_own_host(proxy, origin, method, url, header, is_filled):
    assert proxy.get(url, {header: f"Bearer {placeholder(proxy)}"}, method).status == 200
    assert (KEY.encode() in origin.everything()) == is_filled


def test_only_websocket_may_upgrade(proxy, origin):
    reply = proxy.get("https://good.test/", {"Connection": "upgrade", "Upgrade": "spdy/3"})
    assert (reply.reason, origin.requests) == ("protocol_not_allowed", [])
    origin.routes["/"] = lambda handler: handler.start(101, {"Upgrade": "raw"})
    assert proxy.get("https://good.test/").reason == "protocol_not_allowed"
