"""Logins for hosts in general: .netrc, git, gh, Docker, and files that hold one token."""

import base64
import json
import re
from urllib.parse import unquote

from dsh_egress.secrets.findings import Findings
from dsh_egress.secrets.formats.text import decode_base64, dump_yaml, load_yaml, without_comments
from dsh_egress.secrets.guessing import LOGIN_IN_URL, is_words
from dsh_egress.secrets.services import HUGGING_FACE, services

_NETRC_PAIR = re.compile(
    r'(?i)(?<!\S)(?:default(?!\S)|(?P<key>machine|login|password|account)\s+(?P<value>"(?:[^"\\]|\\.)*"|\S+))'
)
_REGISTRY_TOKEN_PATHS = ("/token", "/v2/token", "/oauth2/token", "/oauth2/exchange", "/jwt/auth", "/service/token")
_SHORTEST_TOKEN = 20


def netrc(text: str, found: Findings) -> str:
    """Not the standard library's reader, which takes a path and gives up on a file with one slip."""
    machine = login = ""

    def pair(match: re.Match[str]) -> str:
        nonlocal machine, login
        key, value = (match["key"] or "default").lower(), match["value"] or ""
        if len(value) > 1 and value[0] == value[-1] == '"':
            value = re.sub(r"\\(.)", r"\1", value[1:-1])
        if key in ("machine", "default"):
            machine, login = value, ""
        elif key == "login":
            login = value
            if _is_token(value):
                return f"login {found.swap(value, services(machine))}"
        elif login not in ("anonymous", "ftp") and value != "x-oauth-basic":  # the first two give an email address
            return f"{key} {found.swap(value, services(machine))}"
        return match[0]

    return _NETRC_PAIR.sub(pair, without_comments(text))


def urls(text: str, found: Findings) -> str:
    """Any file that holds logins inside URLs: git's credentials and configuration, pip's, uv's and conda's."""
    return swap_logins(without_comments(text), found)


def swap_logins(text: str, found: Findings, name: str = "") -> str:
    def login(match: re.Match[str]) -> str:
        scheme, user, password = match["scheme"], match["user"], match["password"] or ""
        if not scheme.endswith(("http", "https")) or password.startswith("$"):  # the last is a variable's name
            return match[0]
        belongs = services(f"{scheme.rpartition('+')[2]}://{unquote(match['host'])}")
        if password not in ("", "x-oauth-basic"):
            return f"{scheme}://{user}:{found.swap(unquote(password), belongs, name)}@{match['host']}"
        if _is_token(unquote(user)):
            return match[0].replace(user, found.swap(unquote(user), belongs, name), 1)
        return match[0]

    return LOGIN_IN_URL.sub(login, text)


def gh(text: str, found: Findings) -> str:
    hosts = load_yaml(text)
    for host, entry in hosts.items():
        for login in (entry or {}, *((entry or {}).get("users") or {}).values()):
            if login and login.get("oauth_token"):
                login["oauth_token"] = found.swap(str(login["oauth_token"]), services(host, f"*.{host}"))
    return dump_yaml(hosts)


def docker(text: str, found: Findings) -> str:
    config = json.loads(text)
    for registry, entry in (config.get("auths") or {}).items():
        belongs = services(registry)
        # A hub's login goes to sibling hosts: its registry and its token service.
        if hub := re.match(r"(?:\w+://)?(?:index|registry)\.([^/]+\.[^/]+)", registry):
            belongs += services(f"**.{hub[1]}")
        if entry.get("auth"):
            user, _, password = decode_base64(entry["auth"]).partition(":")
            login = f"{user}:{found.swap(password, belongs, token_paths=_REGISTRY_TOKEN_PATHS)}"
            entry["auth"] = base64.b64encode(login.encode()).decode()
        for key in entry.keys() & {"password", "identitytoken", "registrytoken"}:
            entry[key] = found.swap(entry[key], belongs, f"docker:{registry}:{key}", _REGISTRY_TOKEN_PATHS)
    return swap_logins(json.dumps(config, indent=2), found)


def hugging_face(text: str, found: Findings) -> str:
    """`token` holds one value, and `stored_tokens` an INI section for each."""
    belongs = services(*HUGGING_FACE, found.context.environ.get("HF_ENDPOINT"))
    if not text.lstrip().startswith("["):
        return found.swap(text.strip(), belongs)
    pattern = r"(?m)^(\s*\w*token\s*=\s*)(\S+)"
    return re.sub(pattern, lambda match: match[1] + found.swap(match[2], belongs), without_comments(text))


def _is_token(user: str) -> bool:
    """Some services take a token in place of the user's name."""
    return len(user) >= _SHORTEST_TOKEN and "@" not in user and not is_words(user)
