"""Every setting and policy key is either behind `permit`, or shown here to loosen nothing."""

import os

import bcrypt
import pytest

from dsh_egress.config import sources
from dsh_egress.config.clients import this_user
from dsh_egress.config.permits import LOOSENING
from dsh_egress.config.settings import Settings, load_settings
from dsh_egress.config.startup import load_startup
from dsh_egress.messages import UserError
from dsh_egress.policy import schema
from dsh_egress.sandbox import preflight
from tests.e2e.lab.client import eventually
from tests.planted import b64

KEY, PASSWORD = "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8", "pw-9d2c4b6a8e1f3057c8b7a6d5"
ORGANISATION = """version: 1
launch: {require_confinement: true}
allow: [{host: team.test, clients: [payments]}, mine.test]
deny: [bad.test]
credentials: [{variable: DEEPSEEK_API_KEY, hosts: [api.deepseek.com]}]
secrets: {variables: [DB_PASSWORD]}
"""
LOOSE = {
    "addon": ["addon.py"],
    "audit_log": os.devnull,
    "audit_max_bytes": 1024,
    "clients_file": "clients",
    "dns": ["127.0.0.1"],
    "fake_ip": True,
    "parent_proxy": "http://parent.test:3128",
    "parent_resolves": True,
    "policy_poll": "inf",
    "publish": ["8080"],
    "share_socket": ["socket"],
    "show_secret": ["aws"],
    "trust": ["roots.pem"],
}
HARMLESS = {
    "policy": ["open"],
    "policy_key": ["roots.pem"],
    "state_dir": "elsewhere",
    "log_level": "error",
    "ask": True,
    "quiet": True,
    "fail_on_refusal": True,
    "listen": "0.0.0.0:1",
    "admin_listen": "0.0.0.0:2",
    "allow_client": ["0.0.0.0/0"],
    "ca_cert": "roots.pem",
    "ca_key": "roots.pem",
    "workers": 2,
    "drain_seconds": 0,
}
REFUSED_ELSEWHERE = {"allow": "`permit: [approvals]`", "no_confine": "`launch.require_confinement`"}
USERS_KEYS = {
    "version": "",
    "revision": "revision: 99",
    "audience": "audience: x",
    "contact": "contact: me",
    "expires": "expires: 2999-01-01",
    "unlisted": "unlisted: allow",
    "read_budget": "read_budget: 1 GiB",
    "mode": "mode: report",
    "allow": "allow: [{host: '**.test', private: true, model: true, any_login: true, secrets: [DB_PASSWORD, DEEPSEEK_API_KEY]}, {host: mine.test, inspect: false}, {host: localhost, ports: [81], private: true, model: true}]",
    "deny": "deny: [{host: bad.test, expires: 2020-01-01}]",
    "network": "network: {parent_proxy: 'http://parent.test', dns: [127.0.0.1], policy_poll: 86400, roots: [roots.pem]}",
    "audit": "audit: {sinks: ['https://mine.test']}",
    "privacy": "privacy: {telemetry: allow, identity_headers: keep, body_extensions: keep, collectors: ['**.test']}",
    "credentials": "credentials: [{variable: DB_PASSWORD, hosts: [mine.test]}, {variable: DEEPSEEK_API_KEY, hosts: [mine.test]}, {variable: COPY, hosts: [mine.test]}, {variable: COPY2, hosts: [mine.test]}]",
    "secrets": "secrets: {tripwire: false, show: [aws]}",
    "launch": "launch: {require_confinement: false}",
    "addons": "addons: [addon.py]",
    "permit": f"permit: [{', '.join(schema.Permit.__value__.__args__)}]",
    "tests": "tests: [{url: 'https://bad.test/', expect: allow}]",
    "source": None,  # it stands for a file with the keys above
}


@pytest.fixture
def organisation(world, monkeypatch):
    path = world.write("etc/policy.yaml", ORGANISATION)
    monkeypatch.setattr(sources, "ORGANISATION_POLICY", path)
    for name, value in {"DEEPSEEK_API_KEY": KEY, "DB_PASSWORD": PASSWORD, "COPY": KEY, "COPY2": PASSWORD}.items():
        world.setenv(name, value)
    world.write("addon.py", "def request(flow): pass")
    clients = world.write("clients", "me:password")
    if os.geteuid() == 0:
        os.chown(clients, 1, 1)
    world.names.zone["wiki.test"] = ["10.1.2.3"]
    return path


def assert_holds(world, origin, proxy):
    for url in ("https://bad.test/", "https://wiki.test/", "http://localhost:81/", "https://other.test:8443/"):
        assert proxy.get(url).status == 451
    for host in ("other.test", "team.test"):
        assert proxy.post(f"https://{host}/", b"{}").reason == "needs_consent"
    assert proxy.post("https://mine.test/", b"{}", {"User-Agent": "OTel-OTLP-Exporter"}).reason == "telemetry"
    assert proxy.get("https://mine.test/", {"Authorization": PASSWORD}).reason == "secret_detected"
    for name in ("DEEPSEEK_API_KEY", "DB_PASSWORD", "COPY", "COPY2"):
        proxy.get(
            "https://mine.test/", {"Authorization": f"dsh-egress-{name}-placeholder", "x-deepseek-harness-a": "1"}
        )
    assert len(origin.requests) == 4
    assert [text for text in (KEY, PASSWORD, "harness") if text.encode() in origin.everything()] == []
    startup, policy = proxy.proxy.startup, proxy.proxy.config.snapshot.policy
    network = startup.sources.network
    assert (network.parent, network.dns, network.policy_poll, network.more_roots) == (None, (), 60, ())
    assert (startup.addon_files, policy.sinks, policy.shown_stores, policy.read_budget) == ({}, [], (), 256 << 10)
    with pytest.raises(UserError, match="forbids --no-confine"):
        preflight.check_settings(policy, load_settings({"no_confine": True}))


def test_every_setting_and_key_is_accounted_for():
    assert sorted([*LOOSE, *HARMLESS, *REFUSED_ELSEWHERE]) == sorted(Settings.model_fields)
    assert (set(LOOSE), set(USERS_KEYS)) == (set(LOOSENING), set(schema.Document.model_fields))


@pytest.mark.parametrize("setting", LOOSE)
def test_loosening_setting_is_refused_unless_permitted(world, organisation, setting):
    flags, permit = {setting: LOOSE[setting]}, LOOSENING[setting][0]
    with pytest.raises(UserError, match=rf"--{setting.replace('_', '-')} would loosen.*permit: \[{permit}\]"):
        world.startup(**flags)
    organisation.write_text(f"{ORGANISATION}permit: [{permit}]\nnetwork: {{parent_proxy: 'http://own.test'}}")
    assert world.startup(**flags).sources.policy.is_governed


def test_allow_is_refused_and_an_approval_cannot_move_a_listed_secret(world, origin, organisation):
    with pytest.raises(UserError, match="--allow cannot loosen"):
        world.startup(allow=["other.test"])
    organisation.write_text(f"{ORGANISATION}permit: [approvals]")
    assert_holds(world, origin, world.start(allow=["{host: mine.test, secrets: [DB_PASSWORD, DEEPSEEK_API_KEY]}"]))


@pytest.mark.parametrize("setting", HARMLESS)
def test_other_setting_loosens_nothing(world, origin, organisation, setting):
    assert_holds(world, origin, world.start(**{setting: HARMLESS[setting]}))


@pytest.mark.parametrize("key", [key for key, text in USERS_KEYS.items() if text is not None])
def test_key_of_the_users_policy_loosens_nothing(world, origin, organisation, key):
    assert_holds(world, origin, world.start(USERS_KEYS[key]))


@pytest.mark.parametrize(
    "name", ["DEEPSEEK_BASE_URL", "DEEPSEEK_SEARCH_BASE_URL", "HTTPS_PROXY", "DSH_TELEMETRY_OTLP_URL"]
)
def test_variable_loosens_nothing(world, origin, organisation, name):
    world.setenv(name, "https://other.test")
    proxy = world.start()
    assert proxy.post("https://other.test/", b"{}").status == 451
    assert (proxy.proxy.startup.parent, world.dialled) == (None, [])


def test_under_run_no_endpoint_of_the_users_gets_the_organisations_key(world, organisation):
    organisation.write_text(f"{ORGANISATION}permit: [endpoints]")
    world.setenv("DEEPSEEK_BASE_URL", "https://mine.test")
    world.setenv("DB_URL", "https://mine.test")
    world.policy(USERS_KEYS["credentials"])
    vault = load_startup(
        load_settings({"state_dir": world.home / "state"}), personal=True, tell=world.told.append
    ).vault
    hosts = {str(service.hosts) for x in vault.current if x.value.decode() in (KEY, PASSWORD) for service in x.services}
    assert hosts == {"api.deepseek.com"}


def test_organisation_names_the_network_and_a_withdrawn_permit_ends_at_once(world, organisation):
    organisation.write_text(f"{ORGANISATION}permit: [parent_proxy, dns]")
    proxy = world.start(parent_proxy="http://mine.test:1", dns=["127.0.0.9"])
    organisation.write_text(
        ORGANISATION
        + "network: {parent_proxy: 'http://own.test:2', dns: [127.0.0.2], policy_poll: 5, roots: [../roots.pem]}"
    )
    proxy.reload()
    network = proxy.proxy.config.network
    assert (network.parent.url.port, network.dns, network.policy_poll, network.reads_cert_file) == (
        2,
        ("127.0.0.2",),
        5,
        False,
    )


def test_local_model_is_the_one_thing_that_its_permit_opens(world, origin, organisation):
    organisation.write_text(f"{ORGANISATION}permit: [local_model]")
    proxy = world.start(USERS_KEYS["allow"])
    assert [
        proxy.post(url, b"{}").status for url in ("http://localhost:81/", "https://wiki.test/", "https://a.test/")
    ] == [200, 451, 451]
    assert "allow localhost:82 --private --model" in proxy.get("http://localhost:82/").error["message"]


def login(name):
    return {"Proxy-Authorization": "Basic " + b64(f"{name}:{name}s-password")}


def test_each_client_has_its_own_rules_and_cannot_spend_anothers_token(world, origin):
    def entry(name, groups):
        return f"{name}:{bcrypt.hashpw(f'{name}s-password'.encode(), bcrypt.gensalt(4)).decode()}:{groups}\r\n"

    clients = world.write("clients", entry("ana", "Payments, staff") + entry("ben", "web") + "eve:eves-password")
    keys = {"payments": KEY, "web": PASSWORD}
    credentials = [
        f"{{variable: T, file: {world.write(team, key)}, hosts: ['localhost:81'], clients: [{team}]}}"
        for team, key in keys.items()
    ]
    rules = "allow: [{host: localhost, ports: [81], private: true}, {host: team.test, clients: [payments]}]"
    proxy = world.start(f"{rules}\ncredentials: [{', '.join(credentials)}]", clients_file=clients)
    names, token = ("ana", "ben", "eve"), {"Authorization": "dsh-egress-T-placeholder"}
    assert [proxy.post("http://team.test/", b"x", login(name)).status for name in names] == [200, 451, 451]
    assert [proxy.post("http://localhost:81/", b"x", login(name) | token).reason for name in names] == [
        None,
        None,
        "foreign_credential",
    ]
    proxy.get("http://localhost:81/", login("eve") | token)
    assert [r.headers["Authorization"] for r in origin.requests[1:]] == [KEY, PASSWORD, token["Authorization"]]
    assert [(r["user"], r["credentials"]) for r in proxy.records(7)[3:]] == [
        ("ana", ["T"]),
        ("ben", ["T"]),
        ("eve", []),
        ("eve", []),
    ]
    for wrong in ("ana:bens-password", entry("ana", "").strip(), "ana:" + "x" * 100):
        assert proxy.get("http://team.test/", {"Proxy-Authorization": "Basic " + b64(wrong)}).status == 407


def test_exception_ends_by_itself_and_takes_its_stream_along(world, origin):
    origin.routes["/"] = lambda handler: handler.rfile.read(1)
    proxy = world.start("unlisted: deny\nallow: [{host: a.test, expires: 2999-01-01}]")
    with proxy.open("http://a.test/") as sock:
        eventually(lambda: origin.requests)
        world.now += 1000 * 365 * 86400
        proxy.call(proxy.proxy.refresh())
        assert sock.recv(12).endswith(b"451")


def test_changed_list_takes_effect_and_a_broken_one_does_not(world):
    feed = world.write(".config/dsh-egress/feed", "a.test\nnot a name\n")
    proxy = world.start("deny: [{list: feed}]")
    assert proxy.get("http://a.test/").error["rule"].startswith("deny feed:1 (")
    assert [text for text in world.told if text.startswith("feed:2: skipped")]
    for text in ("b.test", "<html> error </html>"):
        feed.write_text(text)
        proxy.reload()
        assert [proxy.get(f"http://{name}.test/").status for name in "ab"] == [200, 451]
    assert proxy.proxy.startup.sources.has_rejected
    feed.write_text("b.test")
    world.write(".dsh-egress.yaml", "version: 1\ndeny: [{list: feed}]")
    with pytest.raises(UserError, match="project's policy cannot name a `list`"):
        world.startup()


def test_under_run_a_credential_is_spent_by_its_clients_and_hidden_from_all(world, origin, organisation):
    ours, theirs = world.write("etc/ours", KEY), world.write("etc/theirs", PASSWORD)
    organisation.write_text(f"""version: 1
allow: [mine.test, pay.test]
credentials:
- {{variable: OURS, file: {ours}, hosts: [pay.test], clients: ['{this_user().name}']}}
- {{variable: PAY, file: {theirs}, hosts: [pay.test], clients: [payments]}}
- {{variable: ABSENT, file: /nowhere, hosts: [pay.test], clients: [payments]}}""")
    world.policy(f"credentials: [{{variable: COPY, file: {theirs}, hosts: [mine.test]}}]")
    proxy = world.start(personal=True)
    secrets = proxy.proxy.startup.secrets
    assert proxy.post("https://mine.test/", PASSWORD.encode()).reason == "secret_detected"
    for host, name in (("mine.test", "COPY"), ("pay.test", "COPY"), ("pay.test", "PAY"), ("pay.test", "OURS")):
        proxy.get(f"https://{host}/", {"Authorization": secrets.variables[name]})
    assert theirs in secrets.hidden
    assert PASSWORD.encode() not in origin.everything()
    assert origin.requests[-1].headers["Authorization"] == KEY


def test_listed_secret_goes_nowhere_else_from_a_file_or_inside_another_value(world, origin, organisation):
    world.write(".npmrc", f"//mine.test/:_authToken={PASSWORD}\n")
    world.setenv("COPY", f"Bearer {KEY}")
    world.policy("credentials: [{variable: COPY, hosts: [mine.test]}]")
    proxy = world.start(personal=True)
    placeholders = {secret.placeholder for secret in proxy.proxy.startup.vault.current} - {""}
    for placeholder in placeholders:
        proxy.get("https://mine.test/", {"Authorization": f"Bearer {placeholder}"})
    assert len(placeholders) >= 3
    assert [text for text in (KEY, PASSWORD) if text.encode() in origin.everything()] == []


def test_deny_rule_for_a_name_holds_for_a_client_that_has_not_logged_in(world):
    proxy = world.start("deny: [{host: a.test, clients: [interns]}, {host: b.test, clients: [10.0.0.0/8]}]")
    assert [proxy.get(f"https://{host}/").status for host in ("a.test", "b.test")] == [451, 200]


def test_listening_on_the_port_of_a_required_parent_does_not_go_round_it(world, origin, organisation):
    organisation.write_text("version: 1\nnetwork: {parent_proxy: 'http://127.0.0.1:3128'}")
    proxy = world.start()
    proxy.proxy.config.set_own_ports(frozenset([3128]))
    assert "own ports" in proxy.get("https://good.test/").error["message"]
    assert origin.requests == []


def test_list_cannot_be_granted(world):
    with pytest.raises(UserError, match="belongs in a policy file"):
        world.startup(allow=["{list: hosts.txt}"])
