"""A home directory full of made-up credentials, each in its tool's own format."""

import base64
import hashlib
import json


def value(name):
    return hashlib.sha256(name.encode()).hexdigest()[:36]


def b64(text):
    return base64.b64encode(text.encode()).decode()


# Name: (file, its text, a host that the value belongs to)
PLANTED = {
    "aws": (
        ".aws/credentials",
        f"[default]\naws_access_key_id = AKIAEXAMPLE\naws_secret_access_key = {value('aws')}\naws_session_token={value('session')}\n",
        None,
    ),
    "session": (".aws/credentials", None, "s3.eu-west-1.amazonaws.com"),
    "gcloud": (
        ".config/gcloud/application_default_credentials.json",
        json.dumps({"refresh_token": value("gcloud")}),
        "oauth2.googleapis.com",
    ),
    "kube": (
        ".kube/config",
        f"clusters:\n- cluster: {{server: 'https://kube.test'}}\n  name: c\nusers:\n- name: u\n  user: {{token: {value('kube')}}}\ncontexts: [{{name: x, context: {{cluster: c, user: u}}}}]\ncurrent-context: x\n",
        "kube.test",
    ),
    "netrc": (
        ".netrc",
        f"# a comment\nmachine files.corp.test\n  login me\n  password {value('netrc')}\nmachine short.test login me password hunter2\n",
        "files.corp.test",
    ),
    "git": (".git-credentials", f"https://me:{value('git')}@git.test\n", "git.test"),
    "npm": (".npmrc", f"//npm.test/:_authToken={value('npm')}\n", "npm.test"),
    "pypi": (
        ".pypirc",
        f"[corp]\nrepository = https://index.test/legacy/\nusername = __token__\npassword = {value('pypi')}\n",
        "index.test",
    ),
    "gh": (".config/gh/hosts.yml", f"github.com:\n    user: me\n    oauth_token: {value('gh')}\n", "api.github.com"),
    "docker": (
        ".docker/config.json",
        json.dumps({"auths": {"https://index.hub.test/v1/": {"auth": b64(f"me:{value('docker')}")}}}),
        "auth.hub.test",
    ),
    "hf": (".cache/huggingface/token", value("hf") + "\n", "huggingface.co"),
    "cargo": (".cargo/credentials.toml", f'[registries.corp]\ntoken = "Bearer {value("cargo")}"\n', "crates.test"),
    "maven": (
        ".m2/settings.xml",
        f"<settings><servers><server><id>corp</id><username>me</username><password>{value('maven')}</password></server></servers>\n<mirrors><mirror><id>corp</id><mirrorOf>corp</mirrorOf><url>https://nexus.test/</url></mirror></mirrors></settings>",
        "nexus.test",
    ),
    "yarn": (".yarnrc.yml", f"npmRegistries:\n  //berry.test:\n    npmAuthToken: {value('yarn')}\n", "berry.test"),
    "conda": (".condarc", f"channels: ['https://me:{value('conda')}@conda.test/main']\n", "conda.test"),
    "login": (".aws/login/cache/a.json", json.dumps({"accessToken": {"secretAccessKey": value("login")}}), None),
    "azure": (
        ".azure/msal_token_cache.json",
        json.dumps({"AccessToken": {"x": {"secret": value("azure")}}}),
        "management.azure.com",
    ),
    "provider": (".dsh/.credentials.yaml", f"ACME_KEY: {value('provider')}\n", "llm.acme.test"),
}
DSH_SETTINGS = "llm-pi-ai:\n  providers:\n    acme: {apiKeyEnv: ACME_KEY, baseURL: 'https://llm.acme.test/v1'}\n"
CARGO_CONFIG = '[registries.corp]\nindex = "sparse+https://crates.test/"\n'
HIDDEN = ("aws", "session", "gcloud", "login", "azure")
# Stores that have no reader, and are only hidden.
OPAQUE = [
    ".gnupg/private-keys-v1.d/A.key",
    ".local/share/keyrings/login.keyring",
    ".password-store/bank.gpg",
    ".mozilla/firefox/a.default/logins.json",
    ".config/google-chrome/Default/Cookies",
    ".pki/nssdb/key4.db",
    ".ethereum/keystore/UTC--1",
    ".bash_history",
    ".local/share/fish/fish_history",
    ".pgpass",
    ".vault-token",
    ".netrc.bak",
    ".docker/key.pem",
    ".claude/.credentials.json",
]


def plant(home, spelling=lambda text: text):
    files = {name: text for name, text, _ in PLANTED.values() if text} | {".dsh/settings.yaml": DSH_SETTINGS}
    files |= {".cargo/config.toml": CARGO_CONFIG} | {name: value(name) for name in OPAQUE}
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(spelling(text).encode())
        (home / name).chmod(0o600)
