"""Reads DSH's own configuration. The command can write it, so an endpoint in it counts only once accepted."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dsh_egress.config.accepted import Accepted
from dsh_egress.config.dsh_catalogue import base_urls
from dsh_egress.model import dsh
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import Url, parse_url
from dsh_egress.secrets.formats.variables import read_dotenv


def read_setup(environ: Mapping[str, str], accepted: Accepted | None = None, agents: Sequence[str] = ()) -> dsh.Setup:
    home = Path(os.path.expanduser(environ.get("DSH_HOME") or "~/.dsh")).absolute()
    variables: dict[str, str] = {}
    settings: Any = {}
    # A damaged file is DSH's to report. For us it names no provider, which is the stricter reading.
    with contextlib.suppress(OSError):
        if (home / ".env").is_file():
            variables = read_dotenv((home / ".env").read_text("utf-8-sig", "replace"))
    with contextlib.suppress(OSError, yaml.YAMLError):
        if (home / "settings.yaml").is_file():
            settings = yaml.load((home / "settings.yaml").read_bytes(), yaml.CSafeLoader)
    entries = _plugin_entries(home)
    patched = [{entry["id"]: entry.get("config")} for entry in entries if isinstance(entry.get("id"), str)]
    named = [_providers(sections, environ.get("PATH")) for sections in (*patched, settings)]
    providers, awaited = {url: key for found in named for url, key in found.items()}, {}
    for name in ("DEEPSEEK_BASE_URL", "DEEPSEEK_SEARCH_BASE_URL"):
        if name not in environ and (url := _url(variables.get(name))):
            providers[url] = dsh.KEY_VARIABLE
    urls = [_url(entry.get("url")) for entry in entries if entry.get("transport") == "streamable-http"]
    servers = [url for url in urls if url]
    if accepted:
        models = {f"{url.origin_text} with {key or 'no key'}": url for url, key in providers.items()}
        tools = {f"the MCP server {url.origin_text}{url.path}": url for url in servers}
        if accepted.started_with_no_key:
            well_known = [entry for entry, url in models.items() if url.host.text in dsh.PROVIDER_HOSTS.values()]
            accepted.take(subject_of(home), well_known)
        kept = accepted.among(subject_of(home), [*models, *tools])
        awaited = {url: providers[url] for entry, url in models.items() if entry not in kept}
        providers = {url: providers[url] for entry, url in models.items() if entry in kept}
        servers = [url for entry, url in tools.items() if entry in kept]
    for variable, usual, keys in map(dsh.AGENT_APIS.__getitem__, agents):
        # Only with a key that we hold, since we could not tell a stranger's login from any other.
        if (key := next(filter(environ.get, keys), None)) and (url := _url(environ.get(variable) or usual)):
            providers[url] = key
    return dsh.Setup(
        home,
        _url(environ.get("DEEPSEEK_BASE_URL")),
        _url(environ.get("DEEPSEEK_SEARCH_BASE_URL")),
        _url(environ.get("DSH_TELEMETRY_OTLP_URL") or variables.get("DSH_TELEMETRY_OTLP_URL")),
        providers,
        tuple(servers),
        awaited,
        tuple(agents),
        "HTTPS_PROXY" in map(str.upper, variables),
    )


def subject_of(home: Path) -> str:
    return f"DSH's configuration in {home}"


def setup_files(home: Path) -> list[Path]:
    return [home / ".env", home / "settings.yaml", *_plugin_files(home)]


def _plugin_files(home: Path) -> list[Path]:
    return [home / "cordis.patch.yml", *sorted(home.glob("profiles/*/cordis*.yml"))]


def _plugin_entries(home: Path) -> list[dict[str, Any]]:
    """Every mapping in the files that configure DSH's plugins, at any depth."""
    waiting: list[Any] = []
    for path in filter(os.path.isfile, _plugin_files(home)):
        with contextlib.suppress(OSError, yaml.YAMLError, RecursionError):
            waiting.append(yaml.load(path.read_bytes(), yaml.CBaseLoader))  # which ignores DSH's own tags
    found, seen = [], set()
    for value in waiting:  # it grows as we go, and an alias can lead to one value many times
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if isinstance(value, dict) else value)
            if isinstance(value, dict):
                found.append(value)
    return found


def _providers(settings: Any, path: str | None) -> dict[Url, str]:
    profiles = _section(_section(settings, "llm-pi-ai"), "providers")
    for own in ("llm-deepseek", "web-search-deepseek"):
        if _section(settings, own).get("baseURL"):
            profiles[own] = {"apiKeyEnv": dsh.KEY_VARIABLE} | _section(settings, own)
    found = {}
    for name in profiles:
        profile = _section(profiles, name)
        for url in filter(
            None, map(_url, [profile["baseURL"]] if profile.get("baseURL") else base_urls(str(name), path))
        ):
            found[url] = str(profile.get("apiKeyEnv", ""))
    return found


def _section(mapping: Any, key: str) -> dict[str, Any]:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return dict(value) if isinstance(value, dict) else {}


def _url(text: object) -> Url | None:
    try:
        return parse_url(text.strip()) if isinstance(text, str) else None
    except Malformed:
        return None
