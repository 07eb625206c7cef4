import json
import random
import string

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.config.dsh_setup import read_setup
from dsh_egress.model import limits
from dsh_egress.model.url import parse_url
from dsh_egress.secrets.dsh_credentials import save_changes
from dsh_egress.secrets.environment import read_environment
from dsh_egress.secrets.findings import Context, Findings
from dsh_egress.secrets.formats import clouds, kube, logins, packages, variables
from dsh_egress.secrets.inventory import Inventory, Treatment, read_file
from dsh_egress.secrets.tripwire import Tripwire
from tests.planted import HIDDEN, PLANTED, b64, plant, value


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def context(**environ):
    return Context(environ, read_setup({}), "salt-", lambda _, places: places)


def files(shown=()):
    inventory = Inventory(context(), shown, [])
    return inventory.files(inventory.hidden())


def read(reader, text, path, **environ):
    found = Findings(context(**environ), "store", path / "file")
    return reader(text, found), found


def belongs(secret, url):
    return secret.belongs_to(parse_url(url))


@pytest.mark.parametrize(
    "spelling",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), lambda text: text.replace("\n", "\r")],
    ids=["clean", "Windows", "carriage returns"],
)
@pytest.mark.parametrize("name", PLANTED)
def test_each_tools_file_gives_its_value_its_service_and_a_copy_without_it(home, spelling, name):
    plant(home, spelling)
    path, _, host = PLANTED[name]
    file = files()[home / path]
    secrets = [secret for secret in file.found.secrets if secret.value.decode() == value(name)]
    assert {secret.source for secret in secrets} == {f"~/{path}"}
    assert any(belongs(secret, f"https://{host}/") for secret in secrets) if host else not secrets[0].services
    assert not any(belongs(secret, "https://elsewhere.test/") for secret in secrets)
    assert value(name) not in repr(secrets)
    assert value(name).encode() not in file.copy
    assert bool(secrets[0].placeholder) == (name not in HIDDEN)


def test_placeholder_outlasts_a_refresh_of_its_value(home):
    def placeholder(token):
        (home / ".netrc").write_text(f"machine a.test password {token}")
        return files()[home / ".netrc"].found.secrets[0].placeholder

    assert placeholder("one") == placeholder("another")


def test_damaged_file_is_hidden_and_named_but_not_quoted(home):
    plant(home)
    (home / ".kube/config").write_text("users: [{token: do-not-print")
    file = files()[home / ".kube/config"]
    assert file.treatment is Treatment.HIDDEN
    assert file.problem == "~/.kube/config is not in its usual format"


def test_large_file_is_read_whole_and_one_past_the_limit_is_hidden(home):
    plant(home)
    config = home / ".kube/config"
    config.write_text(f"preferences: {{padding: {'x' * (2 << 20)}}}\n" + config.read_text())
    assert [secret.value.decode() for secret in files()[config].found.secrets] == [value("kube")]
    config.write_text("#" * (limits.CREDENTIAL_FILE_BYTES + 1))
    assert files()[config].treatment is Treatment.HIDDEN
    assert "over 16 MiB" in files()[config].problem


@pytest.mark.parametrize("target", [".bash_history", ".netrc"])
def test_planted_link_makes_no_reader_copy_out_another_stores_file(home, target):
    (home / target).write_text(f"machine a.test password kept-secret\ngit clone https://me:{value('x')}@git.test/a\n")
    (home / ".git-credentials").symlink_to(target)
    assert files()[home / ".git-credentials"].treatment is Treatment.HIDDEN
    assert not [secret for file in files().values() for secret in file.found.secrets if secret.placeholder]


def test_ssh_include_does_not_uncover_another_store(home):
    plant(home)
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(f"Include {home}/.netrc\n")
    assert value("netrc").encode() not in files()[home / ".netrc"].copy
    assert files()[home / ".netrc"].treatment is Treatment.SWAPPED


@pytest.mark.parametrize(
    ("reader", "text", "values"),
    [
        (
            logins.urls,
            f"https://{value('a')}@a.test\nhttps://{value('b')}:x-oauth-basic@a.test",
            [value("a"), value("b")],
        ),
        (logins.urls, "https://firstname-lastname@git.test\nhttps://me:p%40ss@a.test", ["p@ss"]),
        (packages.npmrc, f"//a.test/:_authToken=${{T}}\n//a.test/:_auth={b64('me:a:b')}\n;//a/:_auth=x", ["a:b"]),
        (logins.netrc, 'default login password password "two words"', ["two words"]),
        (logins.netrc, "machine a.test login me password me account other", ["me", "other"]),
        (logins.netrc, "default login anonymous password me@example.test", []),
        (clouds.gcloud, "SQLite\0\1" + json.dumps({"refresh_token": "1//x", "client_secret": "public"}), ["1//x"]),
        (
            variables.named_file,
            f"# no\nexport A_TOKEN='one1x'\nb: {value('b')}\ndGhyZWU==\nURL=https://a.test/\nDB=pg://me:f0ur@db/x",
            ["one1x", value("b"), "dGhyZWU==", "f0ur", "me:f0ur@"],
        ),
        (variables.named_file, "CONTENT_TYPE=application/json\nAPI_HOST=registry.good.test\n", []),
        (
            variables.project_dotenv,
            "CACHE_KEY=application-cache\nJWT_SECRET=change-me-in-production\nTOKEN_URL=https://a.test/token\n"
            f"NEXT_PUBLIC_KEY={value('a')}\nKEY_FILE=/etc/app/key.pem\nDB=postgres://postgres:postgres@db/x\n"
            f"COMMIT={value('b')}\nSTRIPE_KEY={value('c')}\nDB_PASSWORD=correct-horse-battery",
            [value("c"), "correct-horse-battery"],
        ),
    ],
)
def test_formats(home, reader, text, values):
    assert [secret.value.decode() for secret in read(reader, text, home)[1].secrets] == values


def test_commented_out_token_is_not_in_the_copy(home):
    copy, _ = read(packages.npmrc, "# //a.test/:_authToken=old-one\n//a.test/:_authToken=new-one\n", home)
    assert "-one" not in copy


def test_every_secret_field_of_a_kubeconfig_is_known_and_gone_from_the_copy(home):
    oidc = {name: value(name) for name in ("id-token", "refresh-token", "client-secret")}
    users = [
        {"token": value("token"), "client-key-data": b64(value("key"))},
        {"username": "me", "password": value("password")},
        {"auth-provider": {"name": "oidc", "config": oidc | {"idp-issuer-url": "https://id.test"}}},
        {
            "exec": {
                "env": [{"name": "CLIENT_SECRET", "value": value("env")}],
                "args": [f"--client-secret={value('arg')}"],
            }
        },
    ]
    cluster = {"server": "https://kube.test:6443", "certificate-authority-data": b64("its CA")}
    config = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user} for user in users]}
    copy, found = read(kube.kubeconfig, yaml.safe_dump(config), home)
    planted = {value(name) for name in ("token", "key", "password", "env", "arg", *oidc)}
    assert {secret.value.decode() for secret in found.secrets} == planted
    assert [secret for secret in (*planted, b64(value("key"))) if secret in copy] == []
    assert {service.roots for secret in found.secrets if secret.placeholder for service in secret.services} == {
        b"its CA"
    }


@pytest.mark.parametrize(
    ("reader", "text", "url"),
    [
        (logins.gh, "github.com: {oauth_token: x}", "https://ghcr.io/token"),
        (clouds.gcloud, '{"refresh_token": "x", "token_url": "https://sts.test/v1/oauthtoken"}', "https://sts.test/"),
        (
            variables.dsh_credentials,
            "records: {account/deepseek: {payload: {token: x}}}",
            "https://platform.deepseek.com",
        ),
    ],
)
def test_login_is_at_home_on_its_services_other_hosts(home, reader, text, url):
    assert any(belongs(secret, url) for secret in read(reader, text, home)[1].secrets)


def test_only_the_secret_fields_of_dshs_records_are_swapped(home):
    payload = {"token": value("t"), "issuer": "https://platform.deepseek.com", "device_id": value("d")}
    copy, found = read(variables.dsh_credentials, json.dumps({"records": {"a/deepseek": {"payload": payload}}}), home)
    assert [secret.value.decode() for secret in found.secrets] == [value("t")]
    assert yaml.safe_load(copy)["records"]["a/deepseek"]["payload"] == payload | {"token": found.secrets[0].placeholder}


def test_aws_login_may_go_in_a_body_only_to_its_own_token_endpoint(home):
    [secret] = read(clouds.aws_cache, json.dumps({"region": "eu-west-1", "refreshToken": "x"}), home)[1].secrets
    assert secret.may_be_in_body(parse_url("https://oidc.eu-west-1.amazonaws.com/token"))
    assert not secret.may_be_in_body(parse_url("https://anyone.s3.amazonaws.com/token"))


def test_variables_are_swapped_where_their_service_is_known_and_watched_otherwise(home):
    environ = {name: value(name) for name in ("OPENAI_API_KEY", "HF_TOKEN", "DATABASE_PASSWORD", "COMMIT_SHA")}
    environ |= {"PIP_INDEX_URL": f"https://me:{value('pip')}@index.test/", "OPENAI_BASE_URL": "https://llm.test/v1"}
    secrets, changed = read_environment(context(**environ), {})
    assert changed.keys() == {"OPENAI_API_KEY", "HF_TOKEN", "PIP_INDEX_URL"}
    assert value("pip") not in changed["PIP_INDEX_URL"]
    assert {secret.name for secret in secrets} == {*changed, "DATABASE_PASSWORD"}
    assert belongs(secrets[0], "https://llm.test/")


def test_generated_passwords_with_symbols_are_all_learned(home):
    generator, alphabet = random.Random(1), string.ascii_letters + string.digits + "!#$%&*@^-_+=?" * 4
    passwords = ["".join(generator.choices(alphabet, k=16)) for _ in range(200)]
    text = "".join(f"machine h{number}.test password {password}\n" for number, password in enumerate(passwords))
    tripwire = Tripwire(read(logins.netrc, text, home)[1].secrets)
    assert [password for password in passwords if not tripwire.secret_in(f"p={password}&".encode())] == []


READERS = [logins.netrc, logins.urls, logins.gh, logins.docker, logins.hugging_face, kube.kubeconfig, packages.npmrc]
READERS += [packages.yarnrc, packages.pypirc, packages.cargo, packages.maven, variables.dsh_credentials, clouds.gcloud]


@given(st.sampled_from(READERS), st.sampled_from([text for _, text, _ in PLANTED.values() if text]), st.data())
def test_no_damage_to_a_file_makes_its_reader_fail(tmp_path_factory, reader, text, data):
    at = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_text(
        text[:at] + data.draw(st.text(":[]{}\"'\n -&*=/@\\1", max_size=4)) + text[at + data.draw(st.integers(0, 9)) :]
    )
    assert read_file(path, reader, context(), "store").treatment in Treatment


@pytest.mark.parametrize(
    ("after", "saved"),
    [
        ("A: dsh-egress-a-placeholder\nB: typed\n", {"A": "real", "HOSTS": "added", "B": "typed"}),
        ("A: replaced\n", {"A": "replaced", "HOSTS": "added"}),
        ("{}", {"HOSTS": "added"}),
        ("B: dsh-egress-a-placeholder\n", {"A": "real", "HOSTS": "added"}),
        ("A: dsh-egress-other-placeholder\n", {"A": "real", "HOSTS": "added"}),
        ("A: '[secret from x removed by dsh-egress]'\n", {"A": "real", "HOSTS": "added"}),
        ("A: [", {"A": "real", "HOSTS": "added"}),
    ],
)
def test_only_real_changes_to_dshs_keys_are_saved(home, after, saved):
    (home / "real").write_text("# mine\nA: real\nHOSTS: added\n")
    save_changes(home / "real", b"A: dsh-egress-a-placeholder\n", after.encode())
    assert yaml.safe_load((home / "real").read_text()) == saved
    assert "# mine" in (home / "real").read_text()
