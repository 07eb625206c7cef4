"""Connections to origins outlive the client's, for the same login alone, and are judged again."""

import base64

import pytest

from tests.e2e.lab.client import ask, eventually, read_reply, send_request


def connections(origin):
    return len({request.connection for request in origin.requests})


def settled(proxy, url, **options):
    """Its connection is in the pool once the proxy has seen the client go."""
    reply = proxy.get(url, **options)
    eventually(lambda: not proxy.open_connections)
    return reply


def test_separate_commands_use_one_connection(world, origin):
    proxy = world.start("allow: [good.test]")
    assert settled(proxy, "https://good.test/").status == 200
    assert settled(proxy, "https://good.test/git-upload-pack", method="POST", body=b"0000").status == 200
    assert settled(proxy, "https://good.test/", headers={"Connection": "close"}).headers["Connection"] == "close"
    assert settled(proxy, "https://good.test/").status == 200
    assert connections(origin) == 1


def test_connection_is_never_another_logins(world, origin):
    proxy = world.start("", clients_file=world.write("clients", "ann:password\nbob:password"))
    for name in ("ann", "bob", "ann"):
        login = base64.b64encode(f"{name}:password".encode()).decode()
        settled(proxy, "http://good.test/", headers={"Proxy-Authorization": f"Basic {login}"})
    ann, bob, again = (request.connection for request in origin.requests)
    assert ann == again != bob


def test_connection_that_has_logged_in_is_not_kept(world, origin):
    proxy = world.start("allow: [good.test]")
    settled(proxy, "https://good.test/", headers={"Authorization": "NTLM TlRMTVNTUAAB"})
    settled(proxy, "https://good.test/")
    assert connections(origin) == 2


def test_kept_connection_is_judged_again_by_policy_and_by_address(world, origin):
    world.names.zone["wiki.test"] = ["10.1.2.3"]
    proxy = world.start("allow: [{host: wiki.test, private: true}]")
    assert [settled(proxy, f"https://{host}/").status for host in ("wiki.test", "good.test")] == [200, 200]
    world.policy("allow: [wiki.test]")
    proxy.reload()
    world.names.zone["good.test"] = ["10.1.2.3"]
    assert [settled(proxy, f"https://{host}/").status for host in ("wiki.test", "good.test")] == [451, 451]
    assert len(origin.requests) == 2


def test_connection_that_the_origin_has_closed_fails_no_request(world, origin):
    proxy = world.start("allow: [good.test]")
    for number in range(20):
        options = {"method": "POST", "body": b"%d" % number} if number % 2 else {}
        assert settled(proxy, "https://good.test/", **options).status == 200
        origin.hang_up()
    assert len(origin.requests) == 20


def test_send_gets_no_idle_connection_which_might_have_gone_silent(world, origin):
    proxy = world.start("allow: [good.test]")
    settled(proxy, "https://good.test/")
    assert proxy.post("https://good.test/pay", b"once").status == 200
    assert connections(origin) == 2


def test_post_that_the_origin_has_read_is_never_repeated(world, origin):
    origin.routes["/crash"] = lambda handler: setattr(handler, "close_connection", True)
    with world.start("allow: [good.test]").tls() as sock:
        assert ask(sock).status == 200
        send_request(sock, "POST", "/crash", {"Host": "good.test"}, b"pay")
        assert read_reply(sock).status == 502
    assert [request.path for request in origin.requests] == ["/", "/crash"]
    assert connections(origin) == 1


@pytest.mark.parametrize(("query", "headers"), [("?_method=DELETE", {}), ("", {"X-HTTP-Method-Override": "POST"})])
def test_send_that_is_spelt_get_is_never_repeated(world, origin, query, headers):
    origin.routes["/crash"] = lambda handler: setattr(handler, "close_connection", True)
    proxy = world.start("allow: [good.test]")
    settled(proxy, "https://good.test/")
    assert proxy.get(f"https://good.test/crash{query}", headers).status == 502
    assert len(origin.requests) == 2


def test_connection_stays_with_its_login_when_the_client_changes_login(world, origin):
    proxy = world.start("", clients_file=world.write("clients", "ann:password\nbob:password"))
    with proxy.connect() as sock:
        for name in ("ann", "bob", "ann"):
            login = base64.b64encode(f"{name}:password".encode()).decode()
            send_request(
                sock, "GET", "http://good.test/", {"Host": "good.test", "Proxy-Authorization": f"Basic {login}"}
            )
            assert read_reply(sock).status == 200
    ann, bob, again = (request.connection for request in origin.requests)
    assert ann == again != bob
