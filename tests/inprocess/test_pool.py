"""Connections to origins outlive the client's, for the same login alone, and are judged again."""

import base64

from tests.e2e.lab.client import eventually


def connections(origin):
    return len({request.connection for request in origin.requests})


def settled(proxy, url, **options):
    """Its connection is in the pool once the proxy has seen the client go."""
    reply = proxy.get(url, **options)
    eventually(lambda: not proxy.open_connections)
    return reply


def test_separate_commands_use_one_connection(world, origin):
    proxy = world.start("allow: [good.test]")
    for options in ({}, {"method": "POST", "body": b"data"}, {}):
        assert settled(proxy, "https://good.test/", **options).status == 200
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


def test_post_that_the_origin_has_read_is_never_repeated(world, origin):
    origin.routes["/crash"] = lambda handler: setattr(handler, "close_connection", True)
    proxy = world.start("allow: [good.test]")
    settled(proxy, "https://good.test/")
    assert proxy.post("https://good.test/crash", b"pay").status == 502
    assert [request.path for request in origin.requests] == ["/", "/crash"]
    assert connections(origin) == 1
