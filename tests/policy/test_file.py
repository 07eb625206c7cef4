import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.policy.file import SHIPPED, PolicyError, parse_policy, read_policy
from dsh_egress.policy.schema import Document, json_schema
from dsh_egress.tools import lint, trial
from tests.policies import file_of, verdict_of

EXAMPLE = (SHIPPED / "organisation.example.yaml").read_text()


def errors(text):
    with pytest.raises(PolicyError) as caught:
        parse_policy(text if isinstance(text, bytes) else text.encode(), "p.yaml")
    return str(caught.value).splitlines()


def test_every_error_is_reported_with_its_line_and_fix():
    text = "version: 1\nalow: []\ndeny:\n  - *.example.com\n  - https://a.test/x\n\t- b.test\n  - {host: c.test, port: 1}\nmode: report\nmode: report\n"
    expected = [
        (2, "did you mean `allow`?"),
        (4, 'write "*.example.com" in quotes'),
        (5, "write a.test"),
        (6, "indent with spaces"),
        (7, "did you mean `ports`?"),
        (9, "already on line 8"),
    ]
    found = errors(text)
    assert len(found) == len(expected)
    for error, (line, fix) in zip(found, expected, strict=True):
        assert error.startswith(f"p.yaml:{line}: ") and fix in error


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "version: 1"),
        ("# only a comment", "version: 1"),
        ("mode: report", "add `version: 1`"),
        ("version: 1\nunlisted:", "`unlisted` is empty"),
        ("version: 1\nsource:", "`source` is empty"),
        ("version: 1\nlaunch: {dsh_versions: }", "`dsh_versions` is empty"),
        ("version: 1\ndeny:\n- a.test\n-b.test\n", "p.yaml:4:"),
        ("version: 1\ndeny: [.a.test]", '"*.a.test"'),
        ("version: 2", "should be 1"),
        ("version: 1\n---\nversion: 1", "one YAML document"),
        ("version: 1\nallow: a.test", "write [a.test]"),
        ("version: 1\nallow:\n-", "empty"),
        ("version: 1\nallow: [{host: a.test, paths: }]", "`paths` is empty"),
        ("version: 1\nallow: [{host: a.test, ports: []}]", "`ports` is empty"),
        ("version: 1\nallow: [a.test:99999]", "65535"),
        ("version: 1\nallow: ['a*.test']", "the last two none"),
        ("version: 1\nallow: [{host: a.test, paths: [x]}]", 'write "/x"'),
        ("version: 1\nallow: [{host: a.test, inspect: false, paths: [/x]}]", "cannot be checked"),
        ("version: 1\nallow: [{host: '*.deepseek.com', inspect: false}]", "model API"),
        ("version: 1\ndeny: [{host: a.test, private: true}]", "unknown key `private`"),
        ("version: 1\nexpires: 01/02/2030", "2030-01-31"),
        ("version: 1\nsource: {url: 'https://u', keys: [k]}\ndeny: [a.test]", "beside `source`"),
        (b"version: 1\n# caf\xe9", "p.yaml:2: this is not text"),
        ("version: 1\nallow: " + "[" * 100_000, "nest"),
        ("version: 1\nallow: " + "[" * 17 + "]" * 17, "nested more than 16"),
        ("version: 1\n#" + "x" * (8 << 20), "larger than"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases expanded"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_file_gets_one_clear_error(text, told):
    [error] = errors(text)
    assert told in error


@pytest.mark.parametrize(
    "saved",
    [
        ("\ufeff" + EXAMPLE).encode(),
        EXAMPLE.replace("\n", "\r\n").encode(),
        EXAMPLE.encode("utf-16"),
        ("\n\n" + EXAMPLE.replace("\n", "  \n\n")).encode(),
        EXAMPLE.replace("- host: git.example.com", "- Host: GIT.Example.COM.")
        .replace("unlisted: deny", "Unlisted: DENY")
        .encode(),
        EXAMPLE.replace("[GET, HEAD]", "[get, Head]").replace(": false", ": False").encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "blank lines", "hosts and keys", "values"],
)
def test_file_as_people_save_it_reads_like_a_clean_one(saved):
    assert parse_policy(saved, "p").document == parse_policy(EXAMPLE.encode(), "p").document


def test_words_that_yaml_would_convert_stay_text():
    document = file_of("deny: [no, 1e3.test]\nlaunch: {dsh_versions: [1.10]}\nallow:\n# nothing yet").document
    assert ([str(rule.host) for rule in document.deny], document.launch.dsh_versions) == (["no", "1e3.test"], ("1.10",))


def test_fifty_thousand_hosts_load():
    text = "unlisted: deny\nallow:\n" + "".join(
        f"- {{host: '*.h{n}.test', ports: [443], methods: [GET]}}\n" for n in range(50_000)
    )
    assert verdict_of(text, "https://a.h49999.test/").rule == "allow *.h49999.test (policy.yaml:50003)"


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_policies_are_clean_and_fit_the_schema(path):
    file = read_policy(str(path))
    assert [text for text in lint.warnings(file) if "has passed" not in text] == []
    assert all(outcome.passed for outcome in trial.run_tests(file))
    jsonschema.validate(
        json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str)), json.loads(json_schema())
    )


def test_mistyped_url_does_not_pass_as_a_refusal():
    file = file_of("tests: [{url: paste.test, expect: deny}, {url: 'http://a b/', expect: deny, reason: malformed}]")
    assert [outcome.passed for outcome in trial.run_tests(file)] == [False, True]


def test_schema_is_the_one_that_the_model_generates():
    assert json.loads((SHIPPED / "policy.schema.json").read_text()) == json.loads(json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"version": 1, "allow": [{"hots": "a.test"}]}, json.loads(json_schema()))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("allow: [a.b.test]\ndeny: ['*.b.test']", "deny wins"),
        ("allow: ['*.a.b.test']\ndeny: ['**.b.test']", "deny wins"),
        ("allow: ['**.b.test']\ndeny: ['*.b.test']", None),
        ("allow: [a.test]\ndeny: [a.test:80, {host: a.test, methods: [POST]}]", None),
        ("allow: [a.test, {host: a.test, methods: [GET]}]", "every method"),
        ("deny: [{host: a.test, methods: [GTE]}]", "GTE"),
        ("deny: [{host: a.test, paths: [/a/../b]}]", "`..`"),
        ("allow: [{host: a.test, inspect: false}]\ndeny: [{host: a.test, paths: [/a]}]", "inspected"),
        ("deny: [a.test, A.test.]", "repeats"),
        ("allow: [10.0.0.1]", "private: true"),
        ("allow: [harness-telemetry.deepseeksvc.com]", "privacy.collectors"),
    ],
)
def test_rules_that_can_never_apply_are_warned_of(text, told):
    assert [told in warning for warning in lint.warnings(file_of(text))] == ([True] if told else [])


KEYS = st.sampled_from(
    [*Document.model_fields, "host", "ports", "paths", "methods", "private", "hosts", "url", "collectors"]
)
VALUES = st.recursive(
    st.none() | st.text(max_size=8) | st.sampled_from(["a.test", "1", "true", "a:1", "/x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)
DAMAGED = st.builds(
    lambda at, cut, junk: (EXAMPLE[:at] + junk + EXAMPLE[at + cut :]).encode(),
    st.integers(0, len(EXAMPLE)),
    st.integers(0, 9),
    st.text("*&!-:[]{}'\"\t\n#?|%, a\0", max_size=4),
)


@given(
    st.binary()
    | DAMAGED
    | st.dictionaries(KEYS, VALUES, max_size=3).map(lambda d: json.dumps({"version": 1} | d).encode())
)
def test_any_bytes_give_a_policy_or_an_error_with_a_line(data):
    try:
        file = parse_policy(data, "p")
    except PolicyError as error:
        assert str(error).split(":")[1].isdigit()
    else:
        assert all(warning.startswith("p:") for warning in lint.warnings(file))
