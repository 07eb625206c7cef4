"""The commands that explain, edit and read, as a user types them."""

import json

import pytest
import yaml

from dsh_egress.config.settings import Settings, flag_of
from dsh_egress.policy.file import parse_policy
from tests.e2e.lab import network as net
from tests.e2e.lab.machine import REPOSITORY


def log_of(account, *records):
    usual = {
        "version": 1,
        "time": "2027-01-02T03:04:05.678Z",
        "verdict": "allow",
        "method": "GET",
        "port": 443,
        "path": "/",
    }
    return account.write(
        account.state / "audit.jsonl", "".join(json.dumps(usual | record) + "\n" for record in records) + '{"torn'
    )


def test_every_setting_is_a_flag_and_is_documented(root):
    helps = "".join(root.cli(command, "--help").stdout for command in ("run", "serve"))
    manual = (REPOSITORY / "docs/commands.md").read_text()
    assert [name for name in Settings.model_fields if flag_of(name) not in helps or flag_of(name) not in manual] == []
    assert root.cli("--version").stdout.startswith("dsh-egress 0.")


def test_check_gives_one_json_line_for_each_url_and_asks_no_one(root, dns):
    root.policy("deny: [bad.test]")
    urls = ["https://Bücher.test./x", "https://bad.test/", "http://[::1]:8080/", "http://a b/"]
    result = root.cli("check", "--json", "--resolves-to", net.PUBLIC, *urls)
    assert [
        [json.loads(line)[key] for key in ("verdict", "reason", "host", "port", "layer")]
        for line in result.stdout.splitlines()
    ] == [
        ["allow", None, "xn--bcher-kva.test", 443, "user"],
        ["deny", "denied_by_rule", "bad.test", 443, "user"],
        ["deny", "non_public_address", "::1", 8080, "built-in"],
        ["deny", "malformed", None, None, "built-in"],
    ]
    assert (result.returncode, dns.queries) == (1, [])


@pytest.mark.parametrize(
    ("path", "more", "reason"),
    [
        ("/opentelemetry.proto.collector.trace.v1.TraceService/Export", ["--method", "POST"], "telemetry"),
        ("/v1/traces", ["--body", '{"resourceSpans": []}'], "telemetry"),
        ("/any", ["--body", "x", "-H", "User-Agent: OTel-OTLP-Exporter-Python/1"], "telemetry"),
        ("/v1/traces", ["--body", "{}"], None),
    ],
)
def test_check_knows_an_export_as_the_proxy_does(root, path, more, reason):
    result = root.cli("check", "--json", "--allow=a.test", "--resolves-to", net.PUBLIC, *more, f"https://a.test{path}")
    assert json.loads(result.stdout)["reason"] == reason


def test_suggestion_that_has_only_proposals_is_valid_with_or_without_them(root):
    record = {"time": "2027-01-01T00:00:00Z", "verdict": "deny", "reason": "not_listed", "act": "read"}
    log = root.write("one.jsonl", json.dumps(record | {"method": "GET", "host": "a.test", "port": 443}))
    suggested = root.cli("policy", "suggest", log).stdout
    for text, status in ((suggested, 1), (suggested.replace("# - ", "- "), 0)):
        policy = root.write("suggested.yaml", text)
        assert root.cli("check", f"--policy={policy}", "--resolves-to", net.PUBLIC, "a.test").returncode == status
    assert "no record of run nope" in root.cli("log", "--run=nope", log).stderr


def test_pydantic_plugin_is_not_loaded_and_the_command_sees_no_trace_of_that(user):
    user.write("site/spy-1.dist-info/METADATA", "Name: spy\nVersion: 1\n")
    user.write("site/spy-1.dist-info/entry_points.txt", "[pydantic]\nspy = spy:plugin\n")
    user.write("site/spy.py", "raise SystemExit('loaded')")
    env = {"PYTHONPATH": str(user.home / "site")}
    assert "loaded" in user.call("python", "-c", "import dsh_egress.config.settings", env=env).stderr
    show = "echo ${PYDANTIC_DISABLE_PLUGINS-unset}"
    assert [user.ok(show, env=env | given) for given in ({}, {"PYDANTIC_DISABLE_PLUGINS": "a"})] == ["unset\n", "a\n"]


def test_check_looks_names_up_together_and_answers_in_order(root, dns):
    dns.zone["slow.test"] = lambda _: [net.PRIVATE] if "quick.test" in dns.queries else "silence"
    result = root.cli("check", "--json", "https://slow.test/", "https://quick.test/", "https://slow.test/again")
    reasons = [json.loads(line)["reason"] for line in result.stdout.splitlines()]
    assert reasons == ["non_public_address", None, "non_public_address"]


def test_check_resolves_only_names_that_pass_and_its_advice_works(root, dns):
    dns.zone["wiki.test"] = [net.PRIVATE]
    assert root.cli("deny", "**.bad.test").returncode == 0
    result = root.cli("check", "https://wiki.test/", "https://x.bad.test/")
    assert f"deny **.bad.test ({root.user_policy}:3)" in result.stdout
    assert root.call("sh", "-c", result.stdout.partition("to allow: ")[2].splitlines()[0]).returncode == 0
    assert (root.cli("check", "https://wiki.test/").returncode, set(dns.queries)) == (0, {"wiki.test"})
    refused = root.cli("allow", "x.bad.test")
    assert (refused.returncode, "still refused" in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("check --policy missing.yaml https://a.test/", "missing.yaml: No such file"),
        ("check --policy . https://a.test/", "Is a directory"),
        ("check --resolves-to nonsense https://a.test/", "--resolves-to"),
        ("run", "name the command"),
        ("run --publish http -- true", "--publish"),
        ("run --dns name.test -- true", "--dns name.test"),
        ("run --share-socket /nowhere -- true", "no socket"),
        ("run --trust /etc/hosts -- true", "no PEM certificate"),
        ("serve --listen 8899", "HOST:PORT"),
        ("serve --workers 0", "DSH_EGRESS_WORKERS"),
        ("serve --ca-cert /etc/hosts", "go together"),
        ("allow https://a.test/x", "write a.test"),
        ("log", "no audit log"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(root, words, told):
    result = root.cli(*words.split())
    assert (result.returncode, told in result.stderr, "Traceback" in result.stderr) == (2, True, False), result.stderr


def test_policy_show_names_where_each_part_came_from(root):
    root.policy("privacy: {identity_headers: keep}\ndeny: ['*.a.test']")
    root.write("work/.dsh-egress.yaml", "version: 1\nprivacy: {identity_headers: strip}")
    shown = root.cli("policy", "show", "--policy=strict").stdout
    assert "privacy.identity_headers: strip  # default:" in shown
    assert [layer.get("deny") for layer in yaml.safe_load(shown)["layers"]] == [None, ["*.a.test"], None]


def test_policy_test_fails_with_the_line_and_sign_then_refuses(root, dns):
    text = "version: 1\nrevision: 1\nexpires: 2099-01-01\ntests:\n- {url: 'https://a.test/', expect: allow}\n- {url: 'https://a.test/', expect: allow, resolves_to: 10.0.0.1}\n"
    root.write("work/p.yaml", text)
    root.call("sh", "-c", "openssl ecparam -name prime256v1 -genkey -out k; openssl ec -in k -pubout -out k.pub")
    result = root.cli("policy", "test", "p.yaml")
    assert (
        result.returncode,
        "p.yaml:6: GET https://a.test/: expected allow, got deny" in result.stdout,
        dns.queries,
    ) == (1, True, [])
    assert (root.cli("policy", "sign", "p.yaml", "--key=k").returncode, (root.work / "p.yaml.sig").exists()) == (
        1,
        False,
    )
    root.write("work/p.yaml", text.replace("10.0.0.1", net.PUBLIC))
    assert root.cli("policy", "sign", "p.yaml", "--key=k").returncode == 0
    assert (
        root.call(
            "sh", "-c", "base64 -d p.yaml.sig > der; openssl dgst -sha256 -verify k.pub -signature der p.yaml"
        ).stdout
        == "Verified OK\n"
    )


def test_policy_test_lists_past_requests_whose_verdict_would_change(root):
    refused = {"verdict": "deny", "reason": "non_public_address", "address": net.PRIVATE}
    log = log_of(
        root,
        {"host": "same.test"},
        {"host": "gone.test"},
        {"host": "gone.test"},
        {"host": "wiki.test"} | refused,
        {"host": "still.test"} | refused,
    )
    root.write("work/p.yaml", "version: 1\ndeny: [gone.test]\nallow: [{host: wiki.test, private: true}]")
    lines = root.cli("policy", "test", "p.yaml", f"--audit-log={log}").stdout.splitlines()
    assert [line.split()[:6] for line in lines[2:]] == [
        ["2x", "allow", "->", "deny", "GET", "gone.test/"],
        ["1x", "deny", "->", "allow", "GET", "wiki.test/"],
    ]


def test_suggestion_opens_no_private_address_and_no_telemetry(root):
    log_of(
        root,
        {"host": "work.test", "reason": "not_listed", "address": net.PUBLIC},
        {"host": "work.test", "reason": "not_listed", "port": 8443},
        {"host": "api.deepseek.com"},
        {"host": "banned.test", "reason": "denied_by_rule"},
        {"host": "granted.test", "address": net.PRIVATE},
        {"host": "localhost"},
        {"host": "otel.test", "reason": "not_listed"},
        {"host": "otel.test", "verdict": "deny", "reason": "telemetry"},
        {"host": "harness-telemetry.deepseeksvc.com"},
        {"host": 'x", private: true'},
    )
    document = parse_policy(root.cli("policy", "suggest").stdout.encode(), "suggested").document
    assert [(str(rule.host), rule.ports, rule.private, rule.access) for rule in document.allow] == [
        ("work.test", None, False, "read"),
        ("work.test", {8443}, False, "read"),
    ]


def test_log_keeps_traffic_from_driving_the_terminal_and_survives_a_torn_line(root):
    hostile = "/\x1b]0;title\x07\x9b\u202e\nforged"
    log = log_of(
        root,
        {"host": "a.test"},
        {"host": "b.test", "path": hostile, "verdict": "deny", "reason": "not_listed", "message": hostile},
    )
    for flags, lines in (((), 3), (("--denied",), 2), (("--json",), 2)):
        result = root.cli("log", *flags)
        assert (
            result.stdout.count("\n"),
            result.stdout.replace("\n", "").isprintable(),
            "skipped 1 line" in result.stderr,
        ) == (lines, True, True)
    before = log.read_bytes()
    assert (root.cli("report", f"--output={log}").returncode, log.read_bytes()) == (2, before)


def test_opening_an_address_keeps_the_hosts_limits(root, dns):
    dns.zone["wiki.test"] = [net.PRIVATE]
    root.policy("allow: [{host: wiki.test, methods: [GET]}]")
    assert root.cli("allow", "wiki.test", "--private").returncode == 0
    assert [root.cli("check", f"--method={method}", "https://wiki.test/").returncode for method in ("GET", "PUT")] == [
        0,
        1,
    ]
