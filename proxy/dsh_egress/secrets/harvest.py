"""Learns the user's secret values, in memory only. docs/secrets.md lists what is read."""

import configparser
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import yaml

from dsh_egress.messages import say
from dsh_egress.model import dsh
from dsh_egress.model.pattern import Pattern
from dsh_egress.secrets import formats
from dsh_egress.secrets.formats import Found
from dsh_egress.secrets.secret import Secret

type Reader = Callable[[str], Iterable[Found]]

USER_ID_SOURCE = "DSH's user id"
_LARGEST_FILE = 1 << 20
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD")  # what DSH itself keeps from its tools


def read_text(path: Path) -> str:
    """A file that is absent, or that we cannot read, cannot be read by the agent either."""
    try:
        if not path.is_file():
            return ""
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_LARGEST_FILE)
    except OSError:
        return ""


def from_file(path: Path, reader: Reader) -> list[Secret]:
    source = f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)
    text, secrets = read_text(path), []
    try:
        for found in reader(text) if text.strip() else ():
            secrets.append(Secret(found.value.strip().encode(), source, found.homes, found.token_paths))
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError, configparser.Error):
        # The parser's own message would quote the file.
        say(f"{source} is not in its usual format, so the tripwire may not know its secrets")
    return secrets


def from_home(environ: Mapping[str, str], setup: dsh.Setup) -> list[Secret]:
    endpoints = [value for name, value in environ.items() if name.startswith("AWS_ENDPOINT_URL")]
    secrets = [secret for path, reader in _files(environ, setup, endpoints) for secret in from_file(path, reader)]
    github = formats.homes("github.com", environ.get("GH_HOST"), environ.get("GITHUB_SERVER_URL"))
    variables = {
        "AWS_SECRET_ACCESS_KEY": (),
        "AWS_SESSION_TOKEN": formats.aws_homes(*endpoints),
        "GH_TOKEN": github,
        "GITHUB_TOKEN": github,
    }
    variables |= {name: _key_homes(name, setup) for name in setup.providers.values()}
    secrets += [Secret(environ[name].encode(), f"${name}", at) for name, at in variables.items() if name in environ]
    user_id = read_text(setup.home / ".anonymous-user-id").strip()
    return [*secrets, Secret(user_id.encode(), USER_ID_SOURCE)]


def _files(environ: Mapping[str, str], setup: dsh.Setup, aws_endpoints: list[str]) -> Iterator[tuple[Path, Reader]]:
    home = Path.home()
    config = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")

    def places(usual: Path, variable: str = "") -> list[Path]:
        moved = [Path(os.path.expanduser(part)) for part in environ.get(variable, "").split(":") if part]
        return list(dict.fromkeys([usual, *moved]))

    def inside(directories: list[Path], *globs: str) -> list[Path]:
        return [path for directory in directories for glob in globs for path in sorted(directory.glob(glob))]

    def named_in(paths: list[Path], pattern: str) -> list[Path]:
        names = [(path, name) for path in paths for name in re.findall(pattern, read_text(path))]
        return [path.parent / re.sub(r"^~(?=/)", lambda _: str(home), name.strip("\"'")) for path, name in names]

    aws = places(home / ".aws/credentials", "AWS_SHARED_CREDENTIALS_FILE")
    aws += places(home / ".aws/config", "AWS_CONFIG_FILE")
    endpoints = [url for path in aws for url in re.findall(r"endpoint_url\s*=\s*(\S+)", read_text(path))]
    gcloud = places(config / "gcloud", "CLOUDSDK_CONFIG")
    kube = places(home / ".kube/config", "KUBECONFIG")
    keys = inside([home / ".ssh"], "*", "*/*")
    keys += named_in([home / ".ssh/config"], r"(?im)^\s*IdentityFile[\s=]+(.*\S)")
    keys += named_in(kube, r"client-key:[ \t]*(.*\S)")
    table: list[tuple[list[Path], Reader]] = [
        (list(dict.fromkeys(keys)), lambda text: [Found(text)] if "PRIVATE KEY-----" in text else []),
        (aws, partial(formats.aws, endpoints=endpoints + aws_endpoints)),
        (inside([home / ".aws"], "sso/cache/*.json", "cli/cache/*.json"), formats.aws_cache),
        (inside(gcloud, "*.json", "credentials.db", "legacy_credentials/*/adc.json"), formats.gcloud),
        (places(home, "GOOGLE_APPLICATION_CREDENTIALS")[1:], formats.gcloud),
        (kube, formats.kube),
        (places(home / ".netrc", "NETRC"), formats.netrc),
        ([home / ".git-credentials", config / "git/credentials"], formats.git_credentials),
        (places(home / ".npmrc", "NPM_CONFIG_USERCONFIG"), partial(formats.npmrc, environ=environ)),
        ([home / ".pypirc"], formats.pypirc),
        (inside(places(config / "gh", "GH_CONFIG_DIR"), "hosts.yml"), formats.gh),
        (inside(places(home / ".docker", "DOCKER_CONFIG"), "config.json"), formats.docker),
        ([setup.home / ".credentials.yaml"], lambda text: _dsh_keys(yaml.safe_load(text) or {}, setup)),
        ([setup.home / ".env"], lambda _: _dsh_keys(_secret_variables(setup.home), setup)),
    ]
    return ((path, reader) for paths, reader in table for path in paths)


def _secret_variables(home: Path) -> dict[str, str | None]:
    return {name: value for name, value in dsh.read_dotenv(home).items() if _SECRET_NAME.search(name.upper())}


def _dsh_keys(keys: Mapping[str, object], setup: dsh.Setup) -> Iterator[Found]:
    for name, value in keys.items():
        if isinstance(value, dict):
            yield from _dsh_keys(value, setup)
        elif isinstance(value, str):
            yield Found(value, _key_homes(name, setup))


def _key_homes(name: str, setup: dsh.Setup) -> tuple[Pattern, ...]:
    """The providers that DSH's settings send this key to; failing that, any that it could be meant for."""
    hosts = [url.host.authority() for url, key in setup.providers.items() if key == name]
    if name == dsh.KEY_VARIABLE:
        hosts += [url.host.authority() for url in setup.deepseek]
    if not hosts:
        word = name.partition("_")[0].lower()  # OPENAI_API_KEY, GITHUB_TOKEN, EXA_API_KEY
        hosts = [url.host.authority() for url in (*setup.deepseek, *setup.providers)]
        hosts += [host for provider, host in dsh.PROVIDER_HOSTS.items() if provider.startswith(word)]
        hosts += dsh.SERVICE_HOSTS.get(word, [])
    return formats.homes(*hosts)
