"""Reads secrets out of each tool's own file format."""

import base64
import configparser
import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import yaml

from dsh_egress.model.host import Malformed
from dsh_egress.model.pattern import Pattern, parse_pattern

_GITHUB = ("**.github.com", "**.githubusercontent.com", "**.githubcopilot.com")
_AWS = ("**.amazonaws.com", "**.amazonaws.com.cn", "**.api.aws")
_GOOGLE = ("oauth2.googleapis.com", "www.googleapis.com", "accounts.google.com")
_GOOGLE_TOKEN_PATHS = ("/token", "/revoke", "/oauth2/v4/token", "/o/oauth2/token")
_REGISTRY_TOKEN_PATHS = ("/token", "/v2/token", "/oauth2/token", "/oauth2/exchange", "/jwt/auth", "/service/token")


@dataclass(frozen=True, slots=True, repr=False)
class Found:
    value: str
    homes: tuple[Pattern, ...] = ()
    token_paths: tuple[str, ...] = ()


def homes(*places: object) -> tuple[Pattern, ...]:
    """Patterns for hosts or URLs as tools write them. One that we cannot read is no home."""
    patterns: list[Pattern] = []
    for place in (str(place) for place in places if place):
        with contextlib.suppress(Malformed, ValueError):
            host = urlsplit(place if "//" in place else f"//{place}").hostname or ""
            patterns += map(parse_pattern, _GITHUB if host in ("github.com", "api.github.com") else [host])
    return tuple(patterns)


def aws_homes(*endpoints: object) -> tuple[Pattern, ...]:
    return homes(*_AWS, *endpoints)


def aws(text: str, endpoints: list[str]) -> Iterator[Found]:
    for name, value in re.findall(r"(?im)^\s*aws_(secret_access_key|se\w+_token)\s*[=:]\s*(\S+)", text):
        # The secret key signs requests and is itself never sent.
        yield Found(value, aws_homes(*endpoints) if name.lower().endswith("token") else ())


def aws_cache(text: str) -> Iterator[Found]:
    yield from map(Found, _json_strings(text, "SecretAccessKey"))
    yield from (Found(value, aws_homes()) for value in _json_strings(text, "SessionToken|accessToken"))
    oidc = [f"oidc.{region}.{domain[3:]}" for region in _json_strings(text, "region") for domain in _AWS]
    for value in _json_strings(text, "refreshToken|clientSecret"):
        yield Found(value, homes(*oidc), ("/token", "/device_authorization"))


def gcloud(text: str) -> Iterator[Found]:
    """JSON, alone or inside gcloud's SQLite file."""
    yield from map(Found, _json_strings(text, "private_key"))
    for value in _json_strings(text, "refresh_token"):
        yield Found(value, homes(*_GOOGLE, *_json_strings(text, "token_uri")), _GOOGLE_TOKEN_PATHS)


def kube(text: str) -> Iterator[Found]:
    config = yaml.safe_load(text) or {}
    servers = homes(*(entry["cluster"].get("server") for entry in config.get("clusters") or []))
    for entry in config.get("users") or []:
        user = entry.get("user") or {}
        oidc = (user.get("auth-provider") or {}).get("config") or {}
        yield Found(_decoded(user.get("client-key-data", "")))
        for value in (user.get("token"), user.get("password"), oidc.get("id-token"), oidc.get("access-token")):
            yield Found(str(value or ""), servers)


def netrc(text: str) -> Iterator[Found]:
    """Not the standard library's reader, which takes a path and gives up on a file with one slip."""
    machine = login = ""
    words = iter(re.findall(r'"(?:[^"\\]|\\.)*"|\S+', re.sub(r"(?m)^\s*#.*", "", text)))
    for word in (word.lower() for word in words):
        value = next(words, "").strip('"') if word in ("machine", "login", "password", "account") else ""
        if word in ("machine", "default"):
            machine, login = value, ""
        elif word == "login":
            login = value
        elif word == "password" and login not in ("anonymous", "ftp"):  # theirs is an email address
            yield Found(value, homes(machine))


def git_credentials(text: str) -> Iterator[Found]:
    for login, host in re.findall(r"(?m)^\s*\w+://(\S*)@([^/\s]+)", text):
        user, _, password = login.partition(":")
        token_as_user = password in ("", "x-oauth-basic") and "%40" not in user
        yield Found(unquote(user if token_as_user else password), homes(unquote(host)))


def npmrc(text: str, environ: Mapping[str, str]) -> Iterator[Found]:
    text = re.sub(r"\$\{(\w+)\??\}", lambda match: environ.get(match[1], ""), text)
    default = re.findall(r"(?im)^\s*registry\s*=\s*[\"']?([^\s\"']+)", text)
    for registry, key, value in re.findall(r"(?im)^\s*(?:(//\S+):)?_(authToken|auth|password)[ \t]*=(.*)", text):
        value = value.strip().strip("\"'")
        if key.lower() != "authtoken":
            value = _decoded(value).split(":", key.lower() == "auth")[-1]
        yield Found(value, homes(registry) if registry else homes(*default))


def pypirc(text: str) -> Iterator[Found]:
    config = configparser.RawConfigParser(strict=False)
    config.read_string(text)
    for name, section in config.items():
        # The two public indexes need no `repository`: their sections are named after their domain.
        implied = f"**.{name.removeprefix('test')}.org" if name in ("pypi", "testpypi") else ""
        yield Found(section.get("password", ""), homes(section.get("repository") or implied))


def gh(text: str) -> Iterator[Found]:
    for host, entry in (yaml.safe_load(text) or {}).items():
        for login in (entry or {}, *((entry or {}).get("users") or {}).values()):
            yield Found(str((login or {}).get("oauth_token", "")), homes(host, f"*.{host}"))


def docker(text: str) -> Iterator[Found]:
    for registry, entry in (json.loads(text).get("auths") or {}).items():
        places = homes(registry)
        # A hub's login goes to sibling hosts: its registry and its token service.
        hubs = [p.name.partition(".")[2] for p in places if re.match(r"(index|registry)\..+\.", p.name)]
        places += homes(*(f"**.{hub}" for hub in hubs))
        password = _decoded(entry.get("auth", "")).partition(":")[2]
        for value in (password, entry.get("password", ""), entry.get("identitytoken", "")):
            yield Found(value, places, _REGISTRY_TOKEN_PATHS)


def any_file(text: str) -> Iterator[Found]:
    """A file that the policy names: a key, one value to a line, or `name = value` lines."""
    if "PRIVATE KEY-----" in text:
        yield Found(text.replace("\\n", "\n"))
        return
    for line in (line.strip() for line in text.splitlines()):
        pair = re.fullmatch(r"""(?:export\s+)?["']?[\w.-]+["']?\s*(?:=(?!=*$)|:(?!//))\s*(.*?),?""", line)
        value = (pair[1] if pair else line).strip("\"'")
        if url := re.match(r"\w[\w+]*://(?:[^/:@]*:([^/@]*)@|[^/]*/?$)", value):
            value = unquote(url[1] or "")  # a bare address is no secret, but its password is
        if not line.startswith("#"):
            yield Found(value)


def _json_strings(text: str, names: str) -> list[Any]:
    return [json.loads(raw) for raw in re.findall(rf'"(?:{names})"\s*:\s*("(?:[^"\\\x00-\x1f]|\\.)*")', text)]


def _decoded(text: str) -> str:
    return base64.b64decode(text + "==").decode(errors="replace")
