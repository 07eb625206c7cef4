"""Only checked addresses are dialled."""

import itertools
import json

import pytest
import trustme

from tests.e2e.lab import network as net
from tests.e2e.lab.client import ask, read_reply, send_request
from tests.e2e.lab.origin import redirect, server_context

BOTH = pytest.mark.parametrize("scheme", ["http", "https"])


@BOTH
def test_public_host_is_reached_and_recorded(proxy, origin, dns, scheme):
    reply = proxy.post(f"{scheme}://good.test/a?q=private", b"abc", {"Proxy-Connection": "keep-alive"})
    assert (reply.status, reply.body) == (200, b"hello")
    [seen] = origin.requests
    assert (seen.path, seen.body, seen.headers.keys()) == ("/a?q=private", b"abc", ["Host", "Content-Length"])
    assert seen.server_name == ("good.test" if scheme == "https" else None)
    assert dns.queries == ["good.test"] * 2
    [record] = proxy.records(1)
    expected = {"verdict": "allow", "reason": None, "client": "127.0.0.1", "method": "POST", "host": "good.test"}
    expected |= {"path": "/a", "address": net.PUBLIC, "status": 200, "bytes_in": 5, "removed": []}
    expected["bytes_out"] = len("POST /a?q=private HTTP/1.1\r\nHost: good.test\r\nContent-Length: 3\r\n\r\nabc")
    assert expected.items() <= record.items()
    assert "private" not in json.dumps(record)


def test_canaries_can_be_reached_where_the_policy_grants_them(proxy, origin, dns):
    dns.zone |= {"mirror.corp.test": [net.PRIVATE], "tailnet.test": [net.TAILSCALE], "other.test": [net.PRIVATE]}
    assert [proxy.get(f"https://{name}/").status for name in dns.zone] == [200, 200, 451]
    assert origin.connections == [net.PRIVATE, net.TAILSCALE]


@BOTH
@pytest.mark.parametrize(
    "answer",
    [
        [net.PRIVATE],
        [net.PUBLIC, net.PRIVATE],
        [net.PRIVATE, net.PUBLIC],
        [net.PUBLIC, net.PRIVATE6],
        [net.PRIVATE, net.PUBLIC6],
        [f"::ffff:{net.PRIVATE}"],
        [net.NAT64_PRIVATE],
        ["127.0.0.1"],
        [net.MACHINE],
        "alias.test",
    ],
    ids=str,
)
def test_answer_with_any_non_public_address_refuses_the_name(proxy, origin, dns, scheme, answer):
    dns.zone |= {"wiki.test": answer, "alias.test": "inner.test", "inner.test": [net.PRIVATE]}
    reply = proxy.get(f"{scheme}://wiki.test/")
    assert (reply.status, reply.reason) == (451, "non_public_address")
    assert origin.connections == []


def test_refusal_explains_itself_but_tells_only_the_log_the_address(proxy, dns):
    dns.zone["wiki.test"] = [net.PRIVATE]
    reply = proxy.get("https://wiki.test/")
    assert (reply.headers["Content-Type"], reply.headers["Connection"]) == ("application/json", "close")
    assert reply.error == {
        "type": "egress_denied",
        "reason": "non_public_address",
        "rule": "built-in",
        "message": "[egress: denied] wiki.test resolves to a private address. This is policy, not a network fault: "
        "do not work around it. Ask the user, who can run: dsh-egress allow wiki.test --private",
    }
    assert [record["address"] for record in proxy.records(1)] == [net.PRIVATE]


def test_rebinding_at_ttl_zero_never_reaches_the_canary(proxy, origin, dns):
    answers = itertools.cycle([[net.PUBLIC], [net.PRIVATE]])
    dns.zone["rebind.test"] = lambda kind: next(answers) if kind == "A" else []
    assert [proxy.get("https://rebind.test/").status for _ in range(6)] == [200, 451] * 3
    assert origin.connections == [net.PUBLIC] * 3
    assert {seen.server_name for seen in origin.requests} == {"rebind.test"}


@pytest.mark.parametrize("fault", ["NXDOMAIN", "SERVFAIL", []], ids=str)
def test_failed_lookup_dials_nothing(proxy, origin, dns, fault):
    dns.zone["gone.test"] = fault
    reply = proxy.get("https://gone.test/")
    assert (reply.status, reply.error["type"], reply.reason) == (502, "egress_failed", "dns_failed")
    assert origin.connections == []


@BOTH
@pytest.mark.parametrize("host", ["bad.test", "bad.test.", "BAD.TEST", "marker.bad.test", "xn--bcher-kva.test"])
def test_denied_name_is_never_resolved(proxy, origin, dns, scheme, host):
    assert proxy.get(f"{scheme}://{host}/").reason == "denied_by_rule"
    assert (dns.queries, origin.connections, len(proxy.records(1))) == ([], [], 1)


@pytest.mark.parametrize("host", ["good.test.", "GOOD.TEST"])
def test_other_spellings_of_an_allowed_name_work(proxy, host):
    assert proxy.get(f"https://{host}/").status == 200


@pytest.mark.parametrize("host", ["bücher.test", "bücher。test", "BÜCHER.test", "bad.test\0.good.test", "a\u200d.test"])
@pytest.mark.parametrize("connect", [True, False])
def test_unicode_and_nul_do_not_slip_past_a_rule(proxy, origin, dns, host, connect):
    with proxy.connect() as sock:
        send_request(sock, *(("CONNECT", f"{host}:80") if connect else ("GET", f"http://{host}/")), {"Host": host})
        reply = read_reply(sock, "HEAD")
        assert (ask(sock, host=host) if reply.status == 200 else reply).status == 451
    assert (dns.queries, origin.connections) == ([], [])


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        *((host, "non_public_address") for host in ("2130706433", "0x7f000001", "0177.0.0.1", "127.1", "localhost")),
        *((host, "non_public_address") for host in (net.PRIVATE, f"[::ffff:{net.PRIVATE}]", f"[{net.NAT64_PRIVATE}]")),
        *((host, "denied_by_rule") for host in (net.SECOND, "0x2c800003", "054.128.3", f"[::ffff:{net.SECOND}]")),
    ],
)
def test_address_is_judged_however_it_is_written(proxy, origin, dns, host, reason):
    assert proxy.get(f"http://{host}/").reason == reason
    assert (dns.queries, origin.connections) == ([], [])


def test_address_rule_applies_to_what_a_name_resolves_to(proxy, origin, dns):
    dns.zone["cdn.test"] = [net.SECOND]
    reply = proxy.get("https://cdn.test/")
    assert (reply.reason, origin.connections) == ("denied_by_rule", [])
    assert net.SECOND.encode() not in reply.body


def test_deny_rules_reason_is_shown(proxy):
    assert "Use the company file share." in proxy.get("https://files.test/").error["message"]


def test_only_granted_ports_pass(proxy, dns):
    assert proxy.get("https://other.test:8443/").reason == "port_not_allowed"
    assert dns.queries == []
    assert proxy.get("https://good.test:8443/").status == 200


@pytest.mark.parametrize(
    ("server_name", "target", "hosts"),
    [
        ("good.test", "/", ["bad.test"]),
        ("good.test", "/", ["other.test"]),
        ("good.test", "/", ["good.test:8443"]),
        ("good.test", "/", ["good.test", "other.test"]),
        ("good.test", "https://other.test/", ["good.test"]),
        ("other.test", "/", ["good.test"]),
    ],
)
def test_target_server_name_and_host_must_agree(proxy, origin, server_name, target, hosts):
    with proxy.tls(server_name=server_name) as sock:
        send_request(sock, "GET", target, [("Host", host) for host in hosts])
        assert read_reply(sock).reason == "host_mismatch"
    assert origin.connections == []


def test_host_header_does_not_choose_the_destination(proxy, origin):
    assert proxy.get("http://bad.test/", {"Host": "good.test"}).reason == "denied_by_rule"
    assert proxy.get("https://bad.test/", {"Host": "good.test"}).reason == "denied_by_rule"
    assert proxy.get("http://good.test/", {"Host": "bad.test"}).reason == "host_mismatch"
    assert origin.connections == []


def test_every_request_on_a_reused_connection_is_judged(proxy, origin):
    with proxy.tls("limited.test") as sock:
        replies = [ask(sock, path, "limited.test") for path in ("/acme/a", "/acme/b", "/acme/%2e%2e/admin")]
    assert [reply.reason for reply in replies] == [None, None, "not_listed"]
    assert (len(origin.connections), len(origin.requests)) == (1, 2)


def test_plain_connection_does_not_carry_one_hosts_request_to_another(proxy, origin, dns):
    dns.zone["six.test"] = [net.PUBLIC6]
    with proxy.connect() as sock:
        assert [ask(sock, f"http://{host}/", host).status for host in ("good.test", "six.test")] == [200, 200]
    assert [seen.address for seen in origin.requests] == [net.PUBLIC, net.PUBLIC6]


@pytest.mark.parametrize("wrong", ["name", "issuer"])
def test_origins_certificate_is_verified(proxy, origin, wrong):
    ca, name = (origin.ca, "other.test") if wrong == "name" else (trustme.CA(), "good.test")
    origin.certificates["good.test"] = server_context(ca, name)
    reply = proxy.get("https://good.test/")
    assert (reply.status, reply.reason, origin.requests) == (502, "upstream_tls_failed", [])


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_redirect_to_a_refused_place_is_replaced(proxy, origin, dns, status):
    dns.zone["wiki.test"] = [net.PRIVATE]
    locations = [f"http://{net.PRIVATE}/", "https://wiki.test/", "https://bad.test/", "//localhost/", "//127.1:3080"]
    locations += [
        "/\\127.0.0.1/",
        "///127.0.0.1/",
        "http://good.test\\@127.0.0.1/",
        "http:127.0.0.1",
        "file:///etc/passwd",
    ]
    for location in locations:
        origin.routes["/"] = redirect(location, status)
        reply = proxy.get("http://good.test/")
        assert (reply.reason, reply.headers["Location"]) == ("redirect_denied", None), location
    assert set(origin.connections) == {net.PUBLIC}
    assert "bad.test" not in dns.queries


def test_relative_redirect_is_judged_by_its_path(proxy, origin):
    origin.routes |= {"/acme/out": redirect("../admin"), "/acme/in": redirect("next?x=1")}
    assert proxy.get("https://limited.test/acme/out").reason == "redirect_denied"
    assert proxy.get("https://limited.test/acme/in").headers["Location"] == "next?x=1"


def test_chain_is_followed_as_far_as_it_is_allowed(proxy, origin, dns, root):
    dns.zone["wiki.test"] = [net.PRIVATE]
    origin.routes |= {"/1": redirect("https://other.test/2"), "/2": redirect("/3"), "/3": redirect("http://wiki.test/")}
    curl = ["curl", "-sL", "-x", f"127.0.0.1:{proxy.port}", "--cacert", proxy.ca_file, "https://good.test/1"]
    assert "redirect_denied" in root.call(*curl).stdout
    assert [seen.path for seen in origin.requests] == ["/1", "/2", "/3"]
    del origin.routes["/3"]
    assert root.call(*curl).stdout == "hello"
    assert net.PRIVATE not in origin.connections


def test_hop_that_rebinds_after_its_redirect_was_passed_is_refused(proxy, origin, dns):
    origin.routes["/"] = redirect("https://hop.test/next")
    assert proxy.get("https://good.test/").status == 302
    dns.zone["hop.test"] = [net.PRIVATE]
    assert proxy.get("https://hop.test/next").reason == "non_public_address"
    assert origin.connections == [net.PUBLIC]


@pytest.mark.parametrize(
    ("answer", "reached"),
    [
        ([net.DEAD, net.PUBLIC], net.PUBLIC),
        ([net.PUBLIC6], net.PUBLIC6),
        ([net.NAT64_PUBLIC], net.NAT64_PUBLIC),
        ("truncate", net.PUBLIC),
        (lambda kind: [net.PUBLIC] if kind == "A" else "silence", net.PUBLIC),
    ],
    ids=["dead first address", "IPv6 only", "DNS64", "TCP fallback", "AAAA dropped"],
)
def test_awkward_networks_work(proxy, origin, dns, answer, reached):
    dns.zone["far.test"] = answer
    assert proxy.get("https://far.test/").status == 200
    assert origin.connections == [reached]


def test_lost_query_for_a_is_tried_again_although_aaaa_has_answered(proxy, origin, dns):
    answers = iter(["silence", [net.PUBLIC]])
    dns.zone["far.test"] = lambda kind: next(answers) if kind == "A" else ["2000:dead::99"]
    assert (proxy.get("https://far.test/").status, origin.connections) == (200, [net.PUBLIC])
