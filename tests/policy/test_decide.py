import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.model.url import parse_url
from dsh_egress.policy.layers import Role
from tests.policies import policy_of, verdict_of

GIT = "allow: [{host: git.test, methods: [get], paths: ['/acme/**']}]"


@pytest.mark.parametrize(
    ("policy", "url", "reason"),
    [
        ("", "https://a.test/", None),
        ("", "https://a.test:22/", "port_not_allowed"),
        ("", "ftp://a.test/", "protocol_not_allowed"),
        ("", "a.test", "malformed"),
        ("unlisted: deny", "https://api.deepseek.com/", None),
        ("unlisted: deny", "http://api.deepseek.com/", "not_listed"),
        ("deny: ['**.deepseek.com']", "https://api.deepseek.com/", "denied_by_rule"),
        ("unlisted: deny\nallow: [a.test]", "https://b.a.test/", "not_listed"),
        ("unlisted: deny\nallow: [a.test]", "https://a.test:22/", "port_not_allowed"),
        ("unlisted: deny\nallow: ['*.a.test']", "https://a.test/", "not_listed"),
        ("unlisted: deny\nallow: ['*.a.test']", "https://c.b.a.test/", None),
        ("unlisted: deny\nallow: ['**.a.test']", "https://a.test/", None),
        ("unlisted: deny\nallow: ['**.a.test']", "https://ba.test/", "not_listed"),
        ("allow: [a.test]\ndeny: ['*.test']", "https://a.test/", "denied_by_rule"),
        ("deny: [a.test:80]", "https://a.test/", None),
        ("deny: ['::ffff:44.128.0.0/112']", "https://44.128.0.2/", "denied_by_rule"),
        ("allow: [harness-telemetry.deepseeksvc.com]", "https://harness-telemetry.deepseeksvc.com/", "telemetry"),
        ("privacy: {collectors: ['*.deepseeksvc.com']}", "https://harness-telemetry.deepseeksvc.com/", None),
        ("allow: [10.0.0.1]", "http://10.0.0.1/", "non_public_address"),
        ("allow: [{host: 10.0.0.0/24, private: true}]", "http://10.0.0.1/", None),
        ("allow: [{host: localhost, ports: [1], private: [127.0.0.0/8]}]", "http://localhost:1/", None),
        ("allow: [{host: localhost, ports: [1], private: true}]", "http://[::1]:1/", None),
        ("allow: [{host: localhost, ports: [1], private: true}]", "http://localhost:2/", "non_public_address"),
        (GIT, "https://git.test/acme/a%2fb", None),
        (GIT, "https://git.test/other", "not_listed"),
    ],
)
def test_rules(policy, url, reason):
    assert verdict_of(policy, url).reason == reason


def test_method_must_match_where_a_rule_names_the_host():
    assert verdict_of(GIT, "https://git.test/acme/x", "POST").reason == "not_listed"


def test_private_true_does_not_let_a_foreign_name_lead_to_loopback_or_link_local():
    policy = "allow: [{host: a.test, private: true}]"
    addresses = ("10.0.0.1", "100.64.0.1", "fd11::1", "127.0.0.1", "169.254.1.1", "0.0.0.0")
    assert [verdict_of(policy, "https://a.test/", at=[one]).allowed for one in addresses] == [True] * 3 + [False] * 3


def test_local_collector_does_not_take_the_local_model_with_it():
    policy, collector = (
        "allow: [{host: localhost, ports: [4318, 11434], private: true}]",
        parse_url("http://localhost:4318"),
    )
    assert [verdict_of(policy, f"http://127.0.0.1:{port}/", collector=collector).reason for port in (4318, 11434)] == [
        "telemetry",
        None,
    ]


def test_tunnel_is_inspected_after_all_when_a_rule_or_stripping_needs_its_requests():
    def opaque(*layers, **machine):
        return verdict_of(
            policy_of("allow: [{host: a.test, inspect: false}]", *layers), "https://a.test/", "CONNECT", **machine
        ).opaque

    assert opaque()
    assert not opaque("deny: [{host: a.test, methods: [POST]}]")
    assert not opaque("unlisted: deny\nallow: [{host: a.test, paths: [/a]}]")
    assert not opaque(model_apis=frozenset({("a.test", 443)}))


def test_allow_is_suggested_only_where_it_would_work():
    url = "https://a.test:8443/"
    assert verdict_of("", url).remedy == "dsh-egress allow a.test:8443"
    for policy in (policy_of("deny: [a.test]"), policy_of(role=Role.ORGANISATION), policy_of("", "unlisted: deny")):
        assert verdict_of(policy, url).remedy == ""
    assert shlex.split(verdict_of("", "https://-x.test:81/").remedy)[2:] == ["--", "-x.test:81"]
    assert verdict_of("", "https://[fd11::1]/").remedy == "dsh-egress allow '[fd11::1]' --private"


HOSTS = ["a.test", "b.a.test", "api.deepseek.com", "harness-telemetry.deepseeksvc.com", "10.0.0.1", "localhost"]
PATTERNS = st.sampled_from([*HOSTS, "*.a.test", "**.a.test", "10.0.0.0/8", "44.128.0.0/16"])
LIMITS = {"ports": st.sampled_from([[443], [22], [22, 443]]), "methods": st.just(["GET"]), "paths": st.just(["/a/**"])}
RULES = st.fixed_dictionaries({"host": PATTERNS}, optional=LIMITS)
GRANTS = st.fixed_dictionaries(
    {"host": PATTERNS.filter(lambda host: host != "api.deepseek.com")},
    optional={"ports": LIMITS["ports"], "private": st.sampled_from([True, ["10.0.0.0/8"]]), "inspect": st.booleans()},
)
DOCUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "unlisted": st.sampled_from(["allow", "deny"]),
        "mode": st.sampled_from(["enforce", "report"]),
        "allow": st.lists(RULES | GRANTS, max_size=4),
        "deny": st.lists(RULES, max_size=3),
        "privacy": st.fixed_dictionaries(
            {},
            optional={
                "telemetry": st.sampled_from(["block", "allow"]),
                "identity_headers": st.sampled_from(["strip", "keep"]),
                "collectors": st.lists(PATTERNS, max_size=2),
            },
        ),
    },
)
REQUESTS = [
    (f"https://{host}:{port}{path}", method, [address])
    for host in HOSTS
    for port in (443, 22)
    for method, path in (("GET", "/a/1"), ("POST", "/b"), ("CONNECT", "/"))
    for address in ("44.128.0.2", "10.0.0.1")
]


def text_of(document):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in document.items())


@given(st.lists(DOCUMENTS.map(text_of), min_size=2, max_size=3))
def test_adding_a_tightening_layer_never_turns_a_refusal_into_a_pass(texts):
    before, after = policy_of(*texts[:-1]), policy_of(*texts)
    assert after.strips_headers >= before.strips_headers
    for request in REQUESTS:
        old, new = verdict_of(before, *request), verdict_of(after, *request)
        assert (new.allowed <= old.allowed, new.opaque <= old.opaque) == (True, True)


@given(DOCUMENTS)
def test_order_never_matters(document):
    flipped = document | {key: document[key][::-1] for key in ("allow", "deny") if key in document}
    one, other = policy_of(text_of(document)), policy_of(text_of(flipped))
    assert [verdict_of(one, *request).reason for request in REQUESTS] == [
        verdict_of(other, *request).reason for request in REQUESTS
    ]


def test_layers_allow_exempts_only_from_its_own_unlisted():
    policy = policy_of("unlisted: deny\nallow: [a.test, b.test]", "unlisted: deny\nallow: [b.test, c.test]")
    assert [verdict_of(policy, f"https://{host}.test/").allowed for host in "abc"] == [False, True, False]
    assert verdict_of(policy_of("", GIT), "https://git.test/other").allowed
