"""Rules for some clients, for some time, and from lists."""

import io
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.model.client import described_client
from dsh_egress.model.host import Host, parse_host
from dsh_egress.model.pattern import parse_pattern
from dsh_egress.policy.file import PolicyError
from dsh_egress.policy.host_list import HostList, compile_list
from tests.policies import file_of, policy_of, verdict_of


@pytest.mark.parametrize(
    ("client", "allowed"),
    [
        (["Ana"], "a"),
        (["ben", "payments"], "ab"),
        (["10.1.2.3"], "c"),
        (["::ffff:10.1.2.3"], "c"),
        (["eve", "10.2.0.1"], ""),
    ],
)
def test_rule_applies_to_its_clients_alone(client, allowed):
    rules = "[{host: a.test, clients: [ana, PAYMENTS]}, {host: b.test, clients: [payments]}, {host: c.test, clients: [10.1.0.0/16]}]"
    allowing, denying = (
        policy_of(text).for_client(described_client(client))
        for text in (f"unlisted: deny\nallow: {rules}", f"deny: {rules}")
    )
    assert "".join(name for name in "abc" if verdict_of(allowing, f"https://{name}.test/").allowed) == allowed
    denied = allowed if described_client(client).names else "abc"  # with no login, it could be anyone
    assert "".join(name for name in "abc" if not verdict_of(denying, f"https://{name}.test/").allowed) == denied


def test_deny_holds_in_report_mode_only_if_it_says_so_and_names_the_contact():
    policy = "mode: report\ncontact: '#security'\ndeny: ['**.test', {host: a.test, mode: enforce}, {host: 44.128.0.9, mode: enforce}]"
    assert [verdict_of(policy, f"https://{name}.test/").allowed for name in "ab"] == [False, True]
    assert verdict_of(policy, "https://b.test/", at=["44.128.0.9"]).why.endswith("Contact: #security")


def test_rule_that_has_ended_is_as_if_it_were_not_there():
    policy = "unlisted: deny\nallow: [{host: a.test, expires: 2020-01-01}, {host: b.test, expires: 2999-01-01}]"
    assert [verdict_of(policy, f"https://{name}.test/").reason for name in "ab"] == ["not_listed", None]


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        (
            "api-*.example.test",
            "api-eu.example.test",
            "api-eu.evil.example.test x.api-eu.example.test api.example.test",
        ),
        ("s3.*.example.test", "s3.eu.example.test", "s3.a.b.example.test s3.example.test s3.eu.example.test.evil.test"),
        ("**.*-prod.example.test", "a.b-prod.example.test b-prod.example.test", "b-prodxexample.test"),
    ],
)
def test_wildcard_stays_inside_its_label(pattern, inside, outside):
    policy = f"unlisted: deny\nallow: ['{pattern}']"
    assert [
        host for host in f"{inside} {outside}".split() if verdict_of(policy, f"https://{host}/").allowed
    ] == inside.split()


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        ("'exam*.test'", "the last two none"),
        ("'a*b*.example.test'", "one wildcard"),
        ("{host: a.test, list: feed}", "not both"),
        ("{list: 'https://a.test/feed'}", "sha256"),
        ("{host: a.test, clients: [10.1.0.0/33]}", "a range such as"),
        ("{host: a.test, clients: []}", "`clients` is empty"),
        ("{host: a.test, clients: ana}", "write [ana]"),
        ("{host: a.test, ports: [90-80]}", "lowest first"),
        ("{host: a.test, mode: report}", "'enforce'"),
    ],
)
def test_bad_rule_says_how_to_mend_it(rule, told):
    with pytest.raises(PolicyError) as error:
        file_of(f"deny: [{rule}]")
    assert told in str(error.value)


def list_of(data):
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace")
    return HostList(b"".join(compile_list(lines, len(data), "feed", "", "")))


FEED = """\ufeff# A feed
127.0.0.1 localhost
::1 ip6-localhost ip6-loopback
0.0.0.0 0.0.0.0
0.0.0.0\tHosts.Test second.test # two names

.squid.test
! adblock's comment
||adblock.test^
*.below.test
44.128.7.0/24 ; SBL1
2000:dead::/48
bücher.test.
https://url.test/a
two words
after.test
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_list_reads_as_it_is_published_and_a_bad_line_voids_nothing(ending):
    found = list_of(FEED.replace("\n", ending).encode())
    named = "hosts.test second.test squid.test a.b.squid.test x.adblock.test a.below.test 44.128.7.9 2000:dead::1 bücher.test after.test"
    assert [found.line_of(parse_host(host)) for host in named.split()] == [5, 5, 7, 7, 9, 10, 11, 12, 13, 16]
    others = "localhost a.hosts.test below.test xsquid.test 44.128.8.1 url.test test"
    assert {found.line_of(parse_host(host)) for host in others.split()} == {0}
    assert found.line_of_address(ip_address("64:ff9b::2c80:709")) == 11
    assert [problem.partition(" ")[0] for problem in found.problems] == ["feed:14:", "feed:15:"]


NAMES = st.lists(st.sampled_from(["a", "b", "ab", "1a"]), min_size=1, max_size=3).map(
    lambda labels: ".".join([*labels, "test"])
)


@given(st.lists(st.tuples(st.sampled_from(["", "*.", "**."]), NAMES).map("".join), max_size=40), NAMES)
def test_list_names_what_the_same_patterns_would(patterns, name):
    expected = any(parse_pattern(pattern).matches(Host(name)) for pattern in patterns)
    assert bool(list_of("\n".join(patterns).encode()).line_of(Host(name))) == expected


@given(st.binary(max_size=200) | st.text("ab.*|^#;![]:/01 \t\nü\x00%", max_size=60).map(str.encode))
def test_no_text_keeps_the_next_line_from_being_read(data):
    assert list_of(data + b"\nlast.test\n").line_of(Host("last.test"))
