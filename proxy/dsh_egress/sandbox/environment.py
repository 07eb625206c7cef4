"""The variables that point programs at the proxy."""

import os
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsh_egress.config.settings import OUR_PROXY_VARIABLE
from dsh_egress.config.startup import Startup
from dsh_egress.model import dsh
from dsh_egress.model.url import Url, parse_url
from dsh_egress.net.roots import BUNDLE_FILE, certificates_in, system_bundle
from dsh_egress.policy.layers import Policy
from dsh_egress.sandbox import npm_roots, trust

BASH_STARTUP = "bash-env"
_SHORTEST_COPY = 12  # a dummy key such as "x" is in every variable
# pnpm opens a connection for each request to a proxy, but keeps direct ones, which lead to us too. It knows no "*".
DIRECT_FOR_PNPM = ",com,org,net,io,dev,cn,internal,test"
# Node needs [::1] in brackets, which httpx cannot parse as an entry. Node also splits at spaces, and httpx does not.
IPV6_LOOPBACK_FOR_NODE = ",127.0.0.1/32 [::1]"
_DESKTOP = ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS", "SESSION_MANAGER")
# curl reads only the lower-case http_proxy. The npm names outrank a company proxy in .npmrc.
_PROXY = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")
_NPM_PROXY = ("npm_config_proxy", "npm_config_https_proxy")
_NO_PROXY = ("NO_PROXY", "no_proxy", "npm_config_noproxy")
_CA = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    npm_roots.VARIABLE,
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "DENO_CERT",
)


def pointing_at(
    authority: str, trust_dir: Path, no_proxy: str, policy: Policy, collector: Url | None
) -> dict[str, str]:
    variables = dict.fromkeys((*_PROXY, *_NPM_PROXY, OUR_PROXY_VARIABLE), f"http://{authority}")
    variables |= dict.fromkeys(_NO_PROXY, no_proxy) | dict.fromkeys(_CA, str(trust_dir / BUNDLE_FILE))
    variables["NODE_USE_ENV_PROXY"] = "1"
    if policy.blocks_telemetry and not (collector and collector.host in policy.collectors):
        variables["DSH_TELEMETRY_DISABLED"] = "1"
    return variables


def local_names() -> str:
    """Those that lead to the command's own servers."""
    return f"localhost,.localhost,127.0.0.1,0.0.0.0,::1,{socket.gethostname()}"


def unreachable(inherited: Mapping[str, str], shared: Sequence[Path]) -> list[str]:
    """Variables that name a socket which is closed inside. DSH, for one, would try a dialog on that display."""

    def is_shared(value: str) -> bool:
        display = re.fullmatch(r":(\d+)(\.\d+)?", value)
        return any(path.name in (f"X{display[1]}" if display else value) for path in shared)

    return [name for name in (*_DESKTOP, "SSH_AUTH_SOCK") if not is_shared(inherited.get(name, ""))]


def inherited_roots(inherited: Mapping[str, str]) -> bytes:
    """What the user's tools trusted already. They still need it for a tunnel, or for a server of their own."""
    files = {Path(inherited[name]) for name in _CA[1:] if os.path.isfile(inherited.get(name, ""))}
    usual = Path(named) if (named := inherited.get(_CA[0])) else system_bundle()
    others = [path for path in sorted(files) if path != usual and os.access(path, os.R_OK)]
    return b"".join(pem for path in others for pem in certificates_in(path.read_bytes()))


def java_options(inherited: Mapping[str, str], trust_dir: Path, port: int | None = None) -> str:
    """A JDK can lie anywhere, with roots of its own. Where nothing catches its direct connections, give the `port`."""
    properties = {"javax.net.ssl.trustStore": str(trust_dir / trust.JAVA_STORE)}
    for scheme in ("http", "https") if port else ():
        properties |= {f"{scheme}.proxyHost": "127.0.0.1", f"{scheme}.proxyPort": str(port)}
    ours = shlex.join(f"-D{name}={value}" for name, value in properties.items())
    return f"{inherited.get('JAVA_TOOL_OPTIONS', '')} {ours}".strip()


def for_command(inherited: Mapping[str, str], ours: Mapping[str, str], startup: Startup) -> dict[str, str]:
    """No real key and no login to the parent proxy is left in it, under any name."""
    replaced = {name.lower() for name in (*ours, "DSH_EGRESS_PARENT_PROXY")}
    login = startup.parent.login if startup.parent else ""
    password = login.partition(":")[2]
    variables = {
        name: value
        for name, value in inherited.items()
        if name.lower() not in replaced
        and not (password and (f"{login}@" in value or (len(password) >= 8 and password in value)))
    }
    hidden = hidden_variables(inherited, startup)
    variables = {name: value for name, value in variables.items() if name not in hidden}
    for secret in startup.vault.current:
        if secret.placeholder and len(secret.value) >= _SHORTEST_COPY:
            real = secret.value.decode()
            variables = {name: value.replace(real, secret.placeholder) for name, value in variables.items()}
    return variables | startup.secrets.variables | _git_logins(inherited, startup) | dict(ours)


def hidden_variables(inherited: Mapping[str, str], startup: Startup) -> dict[str, str]:
    """Those that belong to a hidden store, each with the store's name."""
    stores = startup.secrets.inventory.guarded if startup.secrets.inventory else []
    return {name: store.name for store in stores for name in store.variables if inherited.get(name)}


def bash_startup(inherited: Mapping[str, str], startup: Startup) -> bytes:
    """DSH keeps variables with a secret's name from its bash tool. Placeholders are harmless, so bash gets them back.

    Model keys stay out, unless a policy names them: DSH's tools have no business with the model API.
    """
    named = {entry.variable for entry in startup.sources.policy.credentials}
    model_keys = {dsh.KEY_VARIABLE, *startup.setup.providers.values()}
    lines = [
        f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}'
        for name, value in startup.secrets.variables.items()
        if name.isidentifier() and name.isascii() and (name in named or name not in model_keys)
    ]
    if own := inherited.get("BASH_ENV"):
        lines.append(f"[ ! -r {shlex.quote(own)} ] || . {shlex.quote(own)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _git_logins(inherited: Mapping[str, str], startup: Startup) -> dict[str, str]:
    """git reads no token from a variable, so it is given a helper for GitHub, unless it has a login there."""
    github = parse_url("https://github.com")
    logins = [secret for secret in startup.vault.current if secret.placeholder and secret.belongs_to(github)]
    tokens = [secret for secret in logins if secret.name in ("GH_TOKEN", "GITHUB_TOKEN")]
    if not tokens or any(secret.name.startswith(("git:", "netrc:")) for secret in logins):
        return {}
    helper = f"!f() {{ echo username=x-access-token; echo password={tokens[0].placeholder}; }}; f"
    # The empty value drops other helpers for this host, one of which could store the placeholder.
    settings = [f"'credential.https://github.com.helper={value}'" for value in ("", helper)]
    return {"GIT_CONFIG_PARAMETERS": " ".join(filter(None, [inherited.get("GIT_CONFIG_PARAMETERS"), *settings]))}
