"""Logins for package registries: npm, Yarn, Python's indexes, cargo and Maven."""

import base64
import configparser
import html
import io
import re
from collections.abc import Iterator
from typing import Any

from dsh_egress.secrets.findings import Findings
from dsh_egress.secrets.formats.keys import private_key
from dsh_egress.secrets.formats.logins import swap_logins
from dsh_egress.secrets.formats.text import decode_base64, dump_yaml, load_yaml, without_comments
from dsh_egress.secrets.secret import Service
from dsh_egress.secrets.services import NPM_VARIABLES, cargo_registry, npm_registries, python_index, services

_NPM_LOGIN = re.compile(
    r"(?im)^(?P<start>[ \t]*(?:(?P<registry>//\S+):)?"
    r"(?P<key>_authToken|_auth|_password|key|keyfile)[ \t]*=)(?P<value>.*)"
)
_NPM_REGISTRY = re.compile(r"(?im)^[ \t]*(@\S+:)?registry[ \t]*=[ \t]*[\"']?([^\s\"']+)")
_VARIABLE = re.compile(r"\$\{(\w+)[^}]*\}")


def npmrc(text: str, found: Findings) -> str:
    text = without_comments(text)
    registries = _NPM_REGISTRY.findall(text)
    unscoped = [url for scope, url in registries if not scope]
    for variable in NPM_VARIABLES:
        found.variables[variable] = list(unscoped)

    def login(match: re.Match[str]) -> str:
        key, value, registry = match["key"].lower(), match["value"].strip().strip("\"'"), match["registry"]
        places = unscoped
        if registry:  # it has no scheme, but the line that names the registry does
            places = [
                registry,
                *(url for _, url in registries if services(url.partition(":")[2]) == services(registry)),
            ]
        if variable := _VARIABLE.fullmatch(value):
            found.variables.setdefault(variable[1], []).extend(places)
            return match[0]
        if key == "keyfile":
            found.also_read(value, private_key)
            return match[0]
        if key == "key":
            found.watch(value.replace("\\n", "\n"))
            return ""
        belongs = _with_npm_defaults(services(*places), found)
        if key == "_authtoken":
            return match["start"] + found.swap(value, belongs)
        user, colon, password = (
            decode_base64(value).partition(":") if key == "_auth" else ("", "", decode_base64(value))
        )
        return match["start"] + base64.b64encode(f"{user}{colon}{found.swap(password, belongs)}".encode()).decode()

    return swap_logins(_NPM_LOGIN.sub(login, text), found)


def _with_npm_defaults(belongs: tuple[Service, ...], found: Findings) -> tuple[Service, ...]:
    """A login with no registry is for npm's default one, and Yarn 1 sends that login to its own alias."""
    defaults = npm_registries(found.context.environ.get("PATH"))
    if belongs and not set(belongs) & set(services(*defaults)):
        return belongs
    return belongs + found.accepted("npm", defaults)


def yarnrc(text: str, found: Findings) -> str:
    config = load_yaml(text)
    for registry, section in _yarn_sections(config):
        for key in section.keys() & {"npmAuthToken", "npmAuthIdent"}:
            value = str(section[key])
            if variable := _VARIABLE.fullmatch(value):
                found.variables.setdefault(variable[1], []).extend(filter(None, [registry]))
                continue
            belongs = _with_npm_defaults(services(registry), found)
            if key == "npmAuthToken":
                section[key] = found.swap(value, belongs)
            else:
                user, _, password = (value if ":" in value else decode_base64(value)).partition(":")
                section[key] = f"{user}:{found.swap(password, belongs)}"
    return dump_yaml(config)


def _yarn_sections(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    default = config.get("npmRegistryServer", "")
    yield default, config
    yield from (config.get("npmRegistries") or {}).items()
    for scope in (config.get("npmScopes") or {}).values():
        yield scope.get("npmRegistryServer", default), scope


def pypirc(text: str, found: Findings) -> str:
    config = configparser.RawConfigParser(strict=False)
    config.read_string(text)
    for name, section in config.items():
        if password := section.get("password"):
            section["password"] = found.swap(password, services(section.get("repository") or python_index(name)))
    copy = io.StringIO()
    config.write(copy)
    return swap_logins(copy.getvalue(), found)


def cargo(text: str, found: Findings) -> str:
    """credentials.toml. A registry's address is in config.toml beside it, or in a variable."""
    import tomllib

    credentials = tomllib.loads(text)
    settings = found.path.with_name("config.toml")
    indexes = tomllib.loads(settings.read_text("utf-8-sig")).get("registries", {}) if settings.is_file() else {}
    lines = []
    if token := credentials.get("registry", {}).get("token"):
        lines += ["[registry]", _cargo_token(token, services(cargo_registry()), "cargo", found)]
    for name, registry in credentials.get("registries", {}).items():
        variable = f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_INDEX"
        index = found.context.environ.get(variable) or indexes.get(name, {}).get("index", "")
        belongs = found.accepted(f"cargo:{name}", [index.removeprefix("sparse+")] if index else [])
        found.watch(registry.get("secret-key", ""))
        if token := registry.get("token"):
            lines += [f"[registries.{name}]", _cargo_token(token, belongs, f"cargo:{name}", found)]
    found.watch(credentials.get("registry", {}).get("secret-key", ""))
    return "\n".join(lines) + "\n"


def _cargo_token(token: str, belongs: tuple[Service, ...], name: str, found: Findings) -> str:
    """It is the whole Authorization header, so it may start with a scheme."""
    scheme = "Bearer " if token.startswith("Bearer ") else ""
    return f'token = "{scheme}{found.swap(token.removeprefix(scheme), belongs, name)}"'


def maven(text: str, found: Findings) -> str:
    """settings.xml. A server is known by its id, which a mirror or a repository gives an address."""
    text = re.sub(r"(?s)<!--.*?-->", "", text)
    addresses: dict[str, list[str]] = {}
    for _, block in re.findall(r"(?s)<(mirror|repository|pluginRepository)>(.*?)</\1>", text):
        addresses.setdefault(_element(block, "id"), []).append(_element(block, "url"))

    def server(block: re.Match[str]) -> str:
        name = _element(block[0], "id")

        def secret(match: re.Match[str]) -> str:
            value = html.unescape(match[2].strip())
            if value.startswith(("${", "{")):  # a variable, or encrypted
                return match[0]
            stand_in = found.swap(value, services(*addresses.get(name, [])), f"maven:{name}")
            return f"<{match[1]}>{stand_in}</{match[1]}>"

        return re.sub(r"<(password|passphrase|value)>([^<]*)</\1>", secret, block[0])

    return re.sub(r"(?s)<(server|proxy)>.*?</\1>", server, text)


def _element(block: str, name: str) -> str:
    match = re.search(rf"<{name}>([^<]*)</{name}>", block)
    return html.unescape(match[1].strip()) if match else ""
