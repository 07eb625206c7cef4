"""Settings. Each field is both a flag and a DSH_EGRESS_* variable; no .env file is read."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_config_path, user_state_path
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dsh_egress.messages import UserError
from dsh_egress.model import limits
from dsh_egress.model.host import Host, Malformed, parse_host
from dsh_egress.net.roots import BUNDLE_FILE

_PREFIX = "DSH_EGRESS_"
_SERVICE_LINK = re.compile(r"_SERVICE_(?:HOST|PORT)|_PORT(?:_\d+_\w+)?$")  # Kubernetes adds these for our Service
DEFAULT_STATE_DIR = user_state_path("dsh-egress")
OUR_PROXY_VARIABLE = "DSH_EGRESS_PROXY_URL"
INSIDE_RUN = Path("/run/dsh-egress")
"""Holds our files inside the confinement. Not under /tmp, which DSH's own sandbox hides."""
RUN_FLAGS = "flags.json"


def _split(value: object) -> object:
    """A comma inside braces belongs to a rule."""
    if not isinstance(value, str):
        return value
    return [part.strip() for part in re.findall(r"(?:\{.*?\}|[^,])+", value) if part.strip()]


_MANY = BeforeValidator(_split)  # in a variable, values are separated by commas


def port_mapping(text: object) -> tuple[int, int]:
    """The host's port, and the command's."""
    ports = str(text).split(":")
    if len(ports) > 2 or not all(port.isdecimal() and 0 < int(port) < 65536 for port in ports):
        raise ValueError("give a port, or the host's and the command's, such as 8080:3000")
    return int(ports[0]), int(ports[-1])


def _not_a_url(value: object) -> object:
    if isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]*://", value):
        raise ValueError("this takes a file. To deliver records to a URL, list it under `audit.sinks` in the policy")
    return value


def _setting(default: Any, metavar: str, description: str, **bounds: Any) -> Any:
    return Field(default, title=metavar, description=description, **bounds)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    policy: Annotated[list[str], _MANY] = _setting(
        [], "P", "a policy file, a shipped name (open, strict) or an https URL; later ones only tighten"
    )
    allow: Annotated[list[str], _MANY] = _setting(
        [], "HOST[:PORT]", "allow a host, or add a whole rule, for this start only; it extends --policy too"
    )
    policy_key: Annotated[list[Path], _MANY] = _setting([], "PEM", "a public key that may sign a policy from a URL")
    policy_poll: float | None = _setting(None, "SECONDS", "how often a policy URL is polled (default 60)", ge=0.1)
    state_dir: Path = _setting(DEFAULT_STATE_DIR, "D", "holds the CA, signed policies and the default audit log")
    audit_log: Annotated[Path | None, BeforeValidator(_not_a_url)] = _setting(
        None, "F", "the audit log (default audit.jsonl in the state directory)"
    )
    audit_max_bytes: int = _setting(
        limits.AUDIT_FILE_BYTES, "N", "the size at which the log rotates (default 64 MiB)", ge=1024
    )
    addon: Annotated[list[Path], _MANY] = _setting([], "FILE", "a mitmproxy addon, which may edit or refuse requests")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = _setting(
        "info", "LEVEL", "debug, info, warning or error; debug shows tracebacks (default info)"
    )

    dns: Annotated[list[str], _MANY] = _setting(
        [], "[DOMAIN=]SERVER", "a name server to use: an IP address, IP:PORT or a DNS-over-HTTPS URL"
    )
    fake_ip: bool = _setting(False, "", "let names resolve into a fake-IP pool (Clash, Surge, sing-box)")
    parent_proxy: str | None = _setting(None, "URL", "a parent proxy, or none (default: HTTPS_PROXY)", repr=False)
    parent_resolves: bool = _setting(False, "", "give the parent names, and leave address checks to it")
    trust: Annotated[list[Path], _MANY] = _setting([], "PEM", "another root to verify origins against")

    no_confine: bool = _setting(False, "", "only set proxy variables, which a program can ignore")
    ask: bool | None = _setting(
        None, "", "always, or never, hold a request for your answer (default: if you are there)"
    )
    quiet: bool = _setting(False, "", "say nothing of refusals until the command ends")
    fail_on_refusal: bool = _setting(False, "", "exit 3 if the command succeeds but was refused anything but telemetry")
    publish: Annotated[list[Annotated[tuple[int, int], BeforeValidator(port_mapping)]], _MANY] = _setting(
        [], "PORT[:INSIDE]", "make a port of the command reachable on the host's loopback"
    )
    share_socket: Annotated[list[Path], _MANY] = _setting(
        [], "PATH", "let the command reach a Unix socket, such as $SSH_AUTH_SOCK"
    )
    show_secret: Annotated[list[str], _MANY] = _setting(
        [], "NAME", "let the command read a credential store, such as aws; doctor lists them"
    )

    listen: str = _setting("127.0.0.1:8899", "HOST:PORT", "where the proxy listens (default 127.0.0.1:8899)")
    admin_listen: str | None = _setting(None, "HOST:PORT", "serve /healthz, /readyz and /metrics here")
    allow_client: Annotated[list[str], _MANY] = _setting([], "CIDR", "a range that clients may come from")
    clients_file: Path | None = _setting(None, "F", "name:password, or name:BCRYPT:groups, for each client's login")
    ca_cert: Path | None = _setting(None, "PEM", "sign with this CA instead of the one in the state directory")
    ca_key: Path | None = _setting(None, "PEM", "the private key of --ca-cert")
    workers: int = _setting(1, "N", "worker processes (default 1)", ge=1, le=64)
    drain_seconds: float = _setting(30, "SECONDS", "how long streams may run after SIGTERM (default 30)", ge=0)

    @property
    def audit_path(self) -> Path:
        return self.audit_log or self.state_dir / "audit.jsonl"


def is_inside_run() -> bool:
    return os.path.ismount(INSIDE_RUN) and (INSIDE_RUN / BUNDLE_FILE).exists()


def user_policy_path() -> Path:
    return user_config_path("dsh-egress") / "policy.yaml"


def listen_address(text: str, flag: str) -> tuple[Host, int]:
    """Port 0 lets the system choose."""
    host, _, port = text.rpartition(":")
    try:
        if port.isdecimal() and int(port) < 65536:
            return parse_host(host), int(port)
    except Malformed:
        pass
    raise UserError(f"{flag} takes HOST:PORT, such as 127.0.0.1:8899 or [::]:8899, not {text!r}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _reject_unknown_variables() -> None:
    """A misspelt variable would otherwise leave a default in force without a word."""
    known = [_PREFIX + name.upper() for name in Settings.model_fields]
    for name in map(str.upper, os.environ):
        if name.startswith(_PREFIX) and name not in (*known, OUR_PROXY_VARIABLE) and not _SERVICE_LINK.search(name):
            import difflib

            [nearest] = difflib.get_close_matches(name, known, 1, 0)
            raise UserError(f"{name} is not a setting: did you mean {nearest}?")


def load_settings(flags: Mapping[str, Any]) -> Settings:
    _reject_unknown_variables()
    variables = {name.upper(): value for name, value in os.environ.items()}
    inherited = {name: value for name in Settings.model_fields if (value := variables.get(_PREFIX + name.upper()))}
    try:
        return Settings.model_validate(inherited | dict(flags))
    except ValidationError as error:
        names = [(str(problem["loc"][0]), problem["msg"]) for problem in error.errors()]
        lines = [
            f"{flag_of(name)} ({_PREFIX}{name.upper()}): {message.removeprefix('Value error, ')}"
            for name, message in names
        ]
        raise UserError("\n".join(lines)) from None
