import json

import pytest

from dsh_egress.model import dsh
from dsh_egress.model.url import parse_url
from dsh_egress.secrets import formats, harvest
from dsh_egress.secrets.secret import Secret
from tests.planted import PLANTED, b64, plant, value


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "spelling", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")], ids=["clean", "Windows"]
)
def test_each_tools_file_gives_its_value_and_its_home(home, spelling):
    plant(home, spelling)
    secrets = {secret.value.decode(): secret for secret in harvest.from_home({}, dsh.read_setup({}))}
    for name, (file, _, host) in PLANTED.items():
        secret = secrets[value(name)]
        assert secret.source == f"~/{file}"
        assert secret.at_home(parse_url(f"https://{host}/")) if host else not secret.homes
        assert not secret.at_home(parse_url("https://elsewhere.test/"))
        assert value(name) not in repr(secret)


def test_damaged_file_is_named_but_not_quoted_and_the_rest_is_read(home, capfd):
    plant(home)
    (home / ".kube/config").write_text("users: [{token: do-not-print")
    assert value("npm").encode() in {secret.value for secret in harvest.from_home({}, dsh.read_setup({}))}
    error = capfd.readouterr().err
    assert ("~/.kube/config" in error, "do-not-print" in error) == (True, False)


@pytest.mark.parametrize(
    ("reader", "text", "values"),
    [
        (formats.git_credentials, "https://tok%2Ben@a.test\nhttps://tok:x-oauth-basic@a.test", ["tok+en", "tok"]),
        (
            lambda text: formats.npmrc(text, {"T": "from-env"}),
            f"//a.test/:_authToken=${{T}}\n//a.test/:_auth={b64('me:a:b')}\n;//a/:_auth=x",
            ["from-env", "a:b"],
        ),
        (formats.netrc, 'default login password password "two words"', ["two words"]),
        (formats.netrc, "default login anonymous password me@example.test", []),
        (formats.gcloud, "SQLite\0\1" + json.dumps({"refresh_token": "1//x", "client_secret": "public"}), ["1//x"]),
        (
            formats.any_file,
            "# no\nexport A='one'\nb: two\ndGhyZWU==\nURL=https://a.test/\nDB=pg://me:four@db/x",
            ["one", "two", "dGhyZWU==", "", "four"],
        ),
    ],
)
def test_formats(reader, text, values):
    assert [found.value for found in reader(text)] == values


def test_aws_login_may_go_in_a_body_only_to_its_own_token_endpoint():
    [found] = formats.aws_cache(json.dumps({"region": "eu-west-1", "refreshToken": "x"}))
    secret = Secret(b"x", "", found.homes, found.token_paths)
    urls = ["https://oidc.eu-west-1.amazonaws.com/token", "https://anyone.s3.amazonaws.com/token"]
    assert [secret.at_token_endpoint(parse_url(url)) for url in urls] == [True, False]
    assert not Secret(b"x", "", formats.aws_homes()).at_home(parse_url("http://anyone.compute.amazonaws.com/"))
