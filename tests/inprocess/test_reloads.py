"""A change of policy or logins, and the passing of time, apply to what is already open."""

import base64
import threading
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest

from dsh_egress.config.clients import read_clients
from dsh_egress.model.verdict import Refused
from tests.e2e.lab.client import ask, read_reply, read_to_end, send_request, start_reply


def login(text):
    return {"Proxy-Authorization": "Basic " + base64.b64encode(text.encode()).decode()}


@pytest.fixture
def endless(origin):
    over = threading.Event()

    def route(handler):
        handler.start_events()
        handler.chunk(b"first")
        over.wait(20)

    origin.routes["/stream"] = route
    yield
    over.set()


def open_stream(sock, host="good.test"):
    send_request(sock, "GET", "/stream", {"Host": host})
    assert start_reply(sock).read(5) == b"first"


def test_new_rule_ends_the_streams_that_it_refuses_and_no_others(world, endless):
    proxy = world.start("")
    with proxy.tls("bad.test") as doomed, proxy.tls() as spared:
        open_stream(doomed, "bad.test")
        open_stream(spared)
        world.policy("deny: [bad.test]")
        proxy.reload()
        assert read_to_end(doomed).strip() == b""
        assert [(r["host"], r["reason"], r["aborted"]) for r in proxy.records(1)] == [
            ("bad.test", "denied_by_rule", True)
        ]


def test_opaque_tunnel_ends_with_its_rule(world):
    proxy = world.start("allow: [{host: good.test, inspect: false}]")
    with proxy.tls(ca_file=world.home / "roots.pem") as sock:
        assert ask(sock).status == 200
        world.policy("")
        proxy.reload()
        assert read_to_end(sock) == b""
    assert proxy.records(1)[0]["reason"] == "protocol_not_allowed"


def test_broken_edit_leaves_the_last_good_policy(world):
    proxy = world.start("deny: [bad.test]")
    world.policy("deny: [")
    proxy.reload()
    assert (proxy.get("https://bad.test/").reason, "last good policy" in world.told[-1]) == ("denied_by_rule", True)


def test_expired_policy_refuses_everything(world):
    proxy = world.start(f"expires: {datetime.now(UTC) + timedelta(days=30):%Y-%m-%d}")
    assert proxy.get("https://good.test/").status == 200
    world.now += 31 * 86400
    proxy.call(proxy.proxy.refresh())
    assert (proxy.get("https://good.test/").reason, proxy.proxy.is_ready) == ("denied_by_rule", False)


@pytest.mark.parametrize("left", ["bob:two\n", ""], ids=["one of two", "the last"])
def test_removed_login_loses_its_tunnels_and_streams(world, origin, endless, left):
    clients = world.write("clients", "alice:one\nbob:two\n")
    proxy = world.start("", clients_file=clients)
    assert [proxy.get("http://good.test/", login(text)).status for text in ("alice:one", "alice:two")] == [200, 407]
    with (
        proxy.tunnel("good.test:80", login("alice:one")) as idle,
        proxy.tunnel("good.test:80", login("alice:one")) as busy,
    ):
        assert ask(idle).status == 200
        open_stream(busy)
        clients.write_text(left)
        proxy.reload()
        seen = len(origin.requests)
        assert (ask(idle).status, read_to_end(busy).strip(), len(origin.requests)) == (407, b"", seen)
    with proxy.open("http://good.test/") as anonymous:
        assert read_reply(anonymous).status == 407


def test_only_loopback_and_allowed_ranges_are_admitted():
    clients = read_clients(["10.1.0.0/16"], None)
    for address in ("127.0.0.1", "10.1.2.3", "::ffff:10.1.2.3"):
        clients.admit(ip_address(address))
    with pytest.raises(Refused):
        clients.admit(ip_address("10.2.0.1"))
