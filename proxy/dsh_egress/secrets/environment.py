"""The secrets in the environment that started `run`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from dsh_egress.model import dsh
from dsh_egress.secrets.findings import Context, Findings
from dsh_egress.secrets.formats.logins import swap_logins
from dsh_egress.secrets.formats.variables import key_services
from dsh_egress.secrets.guessing import LOGIN_IN_URL, has_secret_name, secrets_in
from dsh_egress.secrets.placeholders import FITS_A_HEADER, is_placeholder, placeholder
from dsh_egress.secrets.secret import Secret, Service
from dsh_egress.secrets.services import AWS, NPM_VARIABLES, endpoints_beside, npm_registries, publishing_hosts, services
from dsh_egress.secrets.shapes import shape_of

_SHORTEST_SWAPPED = 16  # a shorter value is a dummy for a local server, which may well compare it


def read_environment(context: Context, uses: Mapping[str, list[str]]) -> tuple[list[Secret], dict[str, str]]:
    """The secrets, and the variables whose values the command gets changed.

    `uses` are the places that credential files send each variable to.
    """
    secrets: list[Secret] = []
    changed: dict[str, str] = {}
    for name, value in context.environ.items():
        value = value.strip()
        if is_placeholder(value) or name.lower().endswith("proxy") or not value.isprintable():
            secrets += _watched(name, value, context) if "PRIVATE KEY-----" in value else []
        elif (login := LOGIN_IN_URL.search(value)) and login["scheme"].endswith(("http", "https")):
            found = Findings(context, name, Path(f"${name}"))
            changed[name] = swap_logins(value, found, name)
            secrets += found.secrets
        elif belongs := _services_to_fill(name, value, context, uses.get(name, [])):
            changed[name] = placeholder(name, context.salt)
            secrets.append(Secret(value.encode(), f"${name}", belongs, name=name, placeholder=changed[name]))
        else:
            secrets += _watched(name, value, context)
    return secrets, changed


def _services_to_fill(name: str, value: str, context: Context, uses: Iterable[str]) -> tuple[Service, ...]:
    """Empty unless we know that it travels in a header, and to where."""
    is_model_key = name == dsh.KEY_VARIABLE or name in context.setup.providers.values()
    if not FITS_A_HEADER.fullmatch(value) or (len(value) < _SHORTEST_SWAPPED and not is_model_key):
        return ()
    if not (is_model_key or has_secret_name(name)):
        return ()
    if is_model_key:
        context.consent(dsh.STORED_KEYS, [])  # the user has a key, so none that DSH stores from now on is the first
    environ, from_files = context.environ, list(uses)
    belongs = key_services(name, value, context) + services(*publishing_hosts(name, environ))
    if name in NPM_VARIABLES:
        from_files += npm_registries(environ.get("PATH"))
        belongs += services(environ.get("npm_config_registry"), environ.get("NPM_CONFIG_REGISTRY"))
    elif name.startswith("CARGO_REGISTRIES_"):
        belongs += services(environ.get(name.removesuffix("TOKEN") + "INDEX", "").removeprefix("sparse+"))
    belongs += services(*context.consent(name, from_files))
    if name != dsh.KEY_VARIABLE and (belongs or name.endswith("_ENTERPRISE_TOKEN")):
        belongs += services(*endpoints_beside(name, environ))
    return belongs


def _watched(name: str, value: str, context: Context) -> list[Secret]:
    belongs = services(*endpoints_beside(name, context.environ))
    if name in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"):
        endpoints = [url for key, url in context.environ.items() if key.startswith("AWS_ENDPOINT_URL")]
        belongs = services(*AWS, *endpoints)
    values = secrets_in(name, value)
    if shape := shape_of(value):
        values, belongs = [value], belongs + services(*shape.hosts)
    return [Secret(one.encode(), f"${name}", belongs, name=name) for one in values]
