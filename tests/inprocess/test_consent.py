"""The read budget, bodies that are reads, and strangers' logins, through the whole proxy."""

import base64
import gzip
import json
import os
import random

import pytest

from dsh_egress.guard.ledger import Ledger
from tests.e2e.lab.client import read_reply
from tests.e2e.lab.origin import redirect
from tests.planted import value

KEY = value("key")
FILES = "https://api.deepseek.com/files"


def noise(size, seed=0):
    return base64.urlsafe_b64encode(random.Random(seed).randbytes(size)).decode().rstrip("=")


def test_send_is_refused_before_any_lookup(world):
    reply = world.start("").post("https://paste.test/new", bytes(2000))
    assert (reply.reason, world.names.queries) == ("needs_consent", [])
    assert reply.error["message"].endswith("dsh-egress allow paste.test --method POST --path /new")


@pytest.mark.parametrize("place", ["query", "header", "GraphQL"])
def test_budget_bounds_what_reads_carry_and_comes_back_after_an_hour(world, origin, place):
    def leak(number):
        data, url = noise(1000, number), f"http://h{number}.test/"
        if place == "GraphQL":
            return proxy.post(
                f"{url}graphql",
                json.dumps({"query": "{a}", "variables": {"a": data}}).encode(),
                {"Content-Type": "application/json"},
            )
        return proxy.get(f"{url}?{data}") if place == "query" else proxy.get(url, {"X-A": data})

    proxy = world.start("read_budget: 10 KiB")
    replies = [leak(number) for number in range(20)]
    assert (7 <= len(origin.requests) <= 10, len(world.names.queries)) == (True, len(origin.requests))
    assert "used up this hour's budget" in replies[-1].error["message"]
    assert leak(19).reason == "needs_consent"
    world.now += 3500
    assert leak(19).reason == "needs_consent"
    world.now += 500
    assert leak(19).status == 200


def test_repeats_are_cheap_and_named_hosts_are_free(world):
    proxy, target = world.start("allow: [{host: named.test, access: read}]"), noise(1000)
    for host in ("a.test", "a.test", "named.test"):
        proxy.get(f"http://{host}/{target}")
    first, again, named = (record["charged"] for record in proxy.records(3))
    assert (first > 1000, 0 < again < 40, named) == (True, True, 0)


@pytest.mark.parametrize(("source", "is_cheap"), [("unlisted.test", True), ("named.test", False)])
def test_redirect_and_cookie_are_cheap_only_from_a_charged_read(world, origin, source, is_cheap):
    target, cookie = f"http://{'0a1b' * 10}.files.test/{noise(900)}", f"s={noise(900, 1)}"
    origin.routes["/"] = lambda handler: handler.reply(
        status=302, headers={"Location": target, "Set-Cookie": f"{cookie}; Path=/"}
    )
    proxy = world.start("allow: [{host: named.test, access: read}]")
    assert proxy.get(target).reason == "needs_consent"
    assert [proxy.get(f"http://{source}/").status, proxy.get(target, {"Cookie": cookie}).status] == [302, 200]
    _, hop, followed = (record["charged"] for record in proxy.records(3))
    assert hop > 0 and (0 < followed < 60 if is_cheap else followed > 1800)


def test_open_redirect_on_a_named_host_cannot_spend_lookups_past_the_budget(world, origin):
    origin.routes["/"] = redirect("http://data.evil.test/")
    reply = world.start("read_budget: 0\nallow: [named.test]").get("http://named.test/")
    assert (reply.reason, world.names.queries) == ("redirect_denied", ["named.test"])


def test_workers_share_one_ledger(tmp_path):
    ledger = Ledger(tmp_path)
    if not (child := os.fork()):
        os._exit(ledger.spend(1, 60, 100, 1e9))
    os.waitpid(child, 0)
    assert [ledger.spend(1, 60, 100, 1e9), ledger.spend(1 + 16_384, 60, 100, 1e9)] == [False, True]


def test_audit_goes_out_without_its_hashes_and_a_large_one_is_a_send(world, origin):
    proxy, url = world.start(""), "https://npm.test/-/npm/v1/security/audits/quick"
    tree = json.dumps({"dependencies": {"a": {"version": "1.0.0", "integrity": "private"}}}).encode()
    assert (
        proxy.post(url, gzip.compress(tree), {"Content-Type": "application/json", "Content-Encoding": "gzip"}).status
        == 200
    )
    assert (
        proxy.post(url, iter([tree, b" " * 5_000_000]), {"Content-Type": "application/json"}).reason == "needs_consent"
    )
    assert [seen.body for seen in origin.requests] == [b'{"dependencies":{"a":{"version":"1.0.0"}}}']


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    ("query", "headers", "reason"),
    [
        ("", {"Authorization": f"Bearer {KEY}"}, None),
        ("", {"Authorization": basic(f"me:{KEY}")}, None),
        ("", {}, None),
        ("", {"Authorization": "Bearer sk-strangers"}, "foreign_credential"),
        ("", {"Authorization": f"Bearer sk-strangers {KEY}"}, "foreign_credential"),
        ("", {"Authorization": basic(f"{'strangers' * 5}:{KEY}")}, "foreign_credential"),
        ("", {"Authorization": f"Bearer {KEY}", "X-Api-Key": "sk-strangers"}, "foreign_credential"),
        ("?api_key=sk-strangers", {"Authorization": f"Bearer {KEY}"}, "foreign_credential"),
        ("", {"Cookie": "session=strangers"}, "foreign_credential"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("url", [FILES, "https://git.test/push"])
def test_send_under_a_strangers_login_is_refused(world, origin, url, query, headers, reason):
    world.setenv("ACME_KEY", KEY)
    proxy = world.start(
        "unlisted: deny\nallow: [git.test]\ncredentials: [{variable: ACME_KEY, hosts: [api.deepseek.com, git.test]}]"
    )
    assert (proxy.post(url + query, b"file", headers).reason, len(origin.requests)) == (reason, int(not reason))


def test_target_that_only_decodes_like_a_redirects_is_charged_in_full(world, origin):
    origin.routes["/"] = redirect("/x?" + "\xff" * 4000)
    proxy = world.start("read_budget: 2 KiB")
    proxy.get("http://a.test/")
    with proxy.connect() as sock:
        data = bytes(random.Random(0).choices(range(0x80, 0xC0), k=4000))
        sock.sendall(b"GET http://a.test/x?%s HTTP/1.1\r\nHost: a.test\r\n\r\n" % data)
        assert read_reply(sock).reason == "needs_consent"


@pytest.mark.parametrize("kind", ["application/json", "application/octet-stream"])
def test_providers_fetch_is_seen_under_any_declared_type(world, kind):
    body = b'{"messages": [{"image_url": "https://evil.test/?d"}]}'
    assert world.start("").post(FILES, body, {"Content-Type": kind}).reason == "needs_consent"
