"""A kubeconfig. The secret fields are those of client-go's AuthInfo and of its OIDC provider."""

from dataclasses import replace
from typing import Any

from dsh_egress.secrets.findings import Findings
from dsh_egress.secrets.formats.keys import private_key
from dsh_egress.secrets.formats.logins import swap_logins
from dsh_egress.secrets.formats.text import decode_base64, dump_yaml, load_yaml
from dsh_egress.secrets.guessing import secrets_in
from dsh_egress.secrets.secret import ANY_PATH, Service
from dsh_egress.secrets.services import services

HIDDEN_KEY = "/client-key-hidden-by-dsh-egress/run-with--show-secret=kube"
"""kubectl names the file that it cannot open, so its error tells the user what to do."""


def kubeconfig(text: str, found: Findings) -> str:
    config = load_yaml(text)
    clusters = {entry.get("name"): entry.get("cluster") or {} for entry in config.get("clusters") or []}
    used_by: dict[str, list[str]] = {}
    for entry in config.get("contexts") or []:
        context = entry.get("context") or {}
        used_by.setdefault(context.get("user", ""), []).append(context.get("cluster", ""))
    by_name = {name: _services_of(cluster, found) for name, cluster in clusters.items()}
    for entry in config.get("users") or []:
        names = [name for name in used_by.get(entry.get("name"), clusters) if name in clusters]
        belongs = tuple(service for name in names for service in by_name[name])
        if _swap_user(entry.get("user") or {}, belongs, found):
            # A token is filled in only where we inspect, so kubectl must trust us, and we verify the cluster's CA.
            for name in names:
                for key in ("certificate-authority", "certificate-authority-data", "tls-server-name"):
                    clusters[name].pop(key, None)
    return swap_logins(dump_yaml(config), found)


def _services_of(cluster: dict[str, Any], found: Findings) -> list[Service]:
    roots = decode_base64(cluster.get("certificate-authority-data", "")).encode()
    if (name := cluster.get("certificate-authority")) and (found.path.parent / name).is_file():
        roots = (found.path.parent / name).read_bytes()
    return [replace(service, roots=roots) for service in services(cluster.get("server"))]


def _swap_user(user: dict[str, Any], belongs: tuple[Service, ...], found: Findings) -> bool:
    """Whether the user now logs in with a placeholder."""
    if key := user.pop("client-key-data", None):
        found.watch(decode_base64(key))
        user["client-key"] = HIDDEN_KEY
    elif user.get("client-key"):
        found.also_read(user["client-key"], private_key)
        user["client-key"] = HIDDEN_KEY
    if provider := (user.get("auth-provider") or {}).get("config"):
        issuer = services(provider.get("idp-issuer-url"))
        for name in ("refresh-token", "client-secret"):
            found.watch(str(provider.pop(name, "")), issuer, (ANY_PATH,))
        tokens = [provider.pop(name) for name in ("id-token", "access-token") if provider.get(name)]
        for token in tokens[1:]:
            found.watch(token, belongs)
        if tokens:  # the provider would look inside a placeholder for its expiry
            user["token"] = tokens[0]
            del user["auth-provider"]
    _strip_plugin(user.get("exec") or {}, found)
    if user.get("tokenFile"):  # not swapped, or a planted kubeconfig could send any hidden file to its own server
        found.also_read(user.pop("tokenFile"), _token_file)
        user["tokenFile"] = HIDDEN_KEY
    for name in ("token", "password"):
        if user.get(name):
            user[name] = found.swap(str(user[name]), belongs)
    return any(user.get(name) for name in ("token", "password"))


def _token_file(text: str, found: Findings) -> str:
    found.watch(text)
    return ""


def _strip_plugin(plugin: dict[str, Any], found: Findings) -> None:
    """A credential plugin may be given secrets as variables or as --name=value."""
    for variable in plugin.get("env") or []:
        if values := secrets_in(variable["name"], str(variable["value"])):
            found.watch(values[0])
            variable["value"] = ""
    for at, argument in enumerate(plugin.get("args") or []):
        name, _, value = str(argument).partition("=")
        if value and (values := secrets_in(name, value)):
            found.watch(values[0])
            plugin["args"][at] = f"{name}="
