"""The services that secrets belong to: as tools write them, and as the names of variables imply."""

import mmap
import re
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from dsh_egress.model import dsh
from dsh_egress.model.pattern import parse_pattern
from dsh_egress.secrets.secret import Service

GITHUB = ("**.github.com", "**.githubusercontent.com", "**.githubcopilot.com", "ghcr.io")
AWS = ("**.amazonaws.com", "**.amazonaws.com.cn", "**.api.aws")
HUGGING_FACE = ("**.huggingface.co", "**.hf.co")

# By the words before _API_KEY, _AUTH_TOKEN or _TOKEN. DSH's providers are added to these.
_BY_VENDOR = {
    "exa": ("**.exa.ai",),
    "gemini": (dsh.PROVIDER_HOSTS["google"],),
    "gh": GITHUB,
    "github": GITHUB,
    "gitlab": ("**.gitlab.com",),
    "hf": HUGGING_FACE,
    "hugging-face-hub": HUGGING_FACE,
    "kimi": (dsh.PROVIDER_HOSTS["kimi-coding"], dsh.PROVIDER_HOSTS["moonshotai"], dsh.PROVIDER_HOSTS["moonshotai-cn"]),
    "moonshot": (dsh.PROVIDER_HOSTS["moonshotai"], dsh.PROVIDER_HOSTS["moonshotai-cn"]),
    "perplexity": ("api.perplexity.ai",),
}
_VENDOR = re.compile(r"(.+?)(?:_API|_AUTH|_ACCESS|_SECRET|_PERSONAL_ACCESS)?_(?:KEY|TOKEN)")
_ENDPOINT_SUFFIXES = ("BASE_URL", "API_BASE", "API_URL", "API_HOST", "ENDPOINT", "SERVER_URL", "HOST", "URL")
NPM_VARIABLES = ("NPM_TOKEN", "NPM_AUTH_TOKEN", "NODE_AUTH_TOKEN", "YARN_NPM_AUTH_TOKEN")
_PYTHON_VARIABLES = {
    "TWINE_PASSWORD": "TWINE_REPOSITORY_URL",
    "UV_PUBLISH_TOKEN": "UV_PUBLISH_URL",
    "PYPI_TOKEN": "TWINE_REPOSITORY_URL",
    "PYPI_API_TOKEN": "TWINE_REPOSITORY_URL",
}

# For each tool: the file that defines its default registry, from its package's root, and how to find it there.
_DEFAULT_REGISTRIES = {
    "npm": (
        "node_modules/@npmcli/config/lib/definitions/definitions.js",
        rb"new Definition\('registry', \{\s*default: '([^']+)'",
    ),
    "yarn": ("lib/cli.js", rb"exports\.YARN_REGISTRY = '([^']+)'"),
}


def services(*places: object) -> tuple[Service, ...]:
    """From hosts or URLs as tools write them. One that we cannot read is no service."""
    found: list[Service] = []
    for place in filter(None, places):
        text = str(place).strip()
        try:
            parts = urlsplit(text if "//" in text else f"//{text}")
            hosts = GITHUB if parts.hostname in ("github.com", "api.github.com") else [parts.hostname or ""]
            cleartext = parts.scheme == "http"
            port = parts.port or (80 if cleartext else None)
            found += [Service(parse_pattern(host), port, cleartext) for host in hosts]
        except ValueError:
            continue
    return tuple(dict.fromkeys(found))


def vendor_hosts(variable: str) -> tuple[str, ...]:
    """The service that a variable such as OPENAI_API_KEY is for by convention, if we know it."""
    if not (match := _VENDOR.fullmatch(variable.upper())):
        return ()
    vendor = match[1].lower().replace("_", "-")
    if vendor in _BY_VENDOR:
        return _BY_VENDOR[vendor]
    return tuple(host for name, host in dsh.PROVIDER_HOSTS.items() if name in (vendor, f"{vendor}-cn"))


def endpoints_beside(variable: str, variables: Mapping[str, str]) -> list[str]:
    """ACME_BASE_URL and the like say where ACME_API_KEY goes."""
    if not (match := _VENDOR.fullmatch(variable.upper())):
        return []
    is_github = match[1].removesuffix("_ENTERPRISE") in ("GH", "GITHUB")
    vendors = ("GH", "GITHUB") if is_github else (match[1],)
    names = [f"{vendor}_{suffix}" for vendor in vendors for suffix in _ENDPOINT_SUFFIXES]
    return [variables[name] for name in names if variables.get(name)]


def publishing_hosts(variable: str, environ: Mapping[str, str]) -> list[str]:
    """For the variables of cargo, twine and uv."""
    if variable in _PYTHON_VARIABLES:
        return [environ.get(_PYTHON_VARIABLES[variable]) or python_index("pypi")]
    if variable == "CARGO_REGISTRY_TOKEN":
        return [cargo_registry()]
    return []


def python_index(section: str) -> str:
    """The public indexes need no `repository` in .pypirc: their sections are named after their domain."""
    return f"**.{section.removeprefix('test')}.org" if section in ("pypi", "testpypi") else ""


def cargo_registry(name: str = "crates-io") -> str:
    """cargo likewise names its default registry after its domain."""
    return "**." + name.replace("-", ".")


@cache
def npm_registries(path: str | None) -> list[str]:
    """npm's default registry and then Yarn 1's alias of it, as the tools on this PATH define them.

    Their files are read, never run: the command may have been able to write them.
    """
    found = []
    for tool, (name, pattern) in _DEFAULT_REGISTRIES.items():
        if not (program := shutil.which(tool, path=path)):
            continue
        try:
            with (Path(program).resolve().parent.parent / name).open("rb") as file:
                match = re.search(pattern, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        except (OSError, ValueError):
            continue
        if match:
            found.append(match[1].decode(errors="replace"))
    return found
