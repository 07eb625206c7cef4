"""The shape of a policy file. policies/policy.schema.json is generated from it.

A key that the file omits is None, because a base and a tightening layer read omission differently.
"""

import json
import re
from collections.abc import Callable, Set
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)
from pydantic_core import PydanticCustomError

from dsh_egress.model.addresses import Network
from dsh_egress.model.client import Client, ClientSet, described_client, parse_clients
from dsh_egress.model.host import Address, parse_authority
from dsh_egress.model.pattern import Pattern, parse_network, parse_pattern
from dsh_egress.model.ports import Ports, parse_ports
from dsh_egress.model.sink_url import SinkUrl, parse_sink_url
from dsh_egress.model.verdict import Reason
from dsh_egress.policy.paths import check_pattern

WEB_PORTS = frozenset({80, 443})
_WITH_PORT = re.compile(r"(\[.*\]|[^:/]*):([0-9]+(?:-[0-9]+)?)")


def _from_text(parse: Callable[[str], Any]) -> PlainValidator:
    def validate(value: object) -> Any:
        if not isinstance(value, str):
            raise ValueError("one piece of text belongs here")
        return parse(value)

    return PlainValidator(validate, json_schema_input_type=str)


def _host(text: str) -> Pattern:
    if _WITH_PORT.fullmatch(text):
        raise ValueError("a port does not belong in this host: in a rule, write it under `ports`")
    return parse_pattern(text)


def _from_list(parse: Callable[[list[str]], Any]) -> PlainValidator:
    def validate(value: object) -> Any:
        if not isinstance(value, list):
            raise PydanticCustomError("tuple_type", "it takes a list")
        if not value:
            raise PydanticCustomError("too_short", "it is empty")
        if not all(isinstance(item, str) for item in value):
            raise ValueError("each entry is one piece of text")
        return parse(value)

    return PlainValidator(validate, json_schema_input_type=list[int | str])


def is_method(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z-]{1,32}", text) is not None


def _method(text: str) -> str:
    if not is_method(text):
        raise ValueError("not an HTTP method: write a list such as [GET, HEAD]")
    return text.upper()


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("not a date or time: write 2030-01-31 or 2030-01-31T12:00:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _private(value: object) -> bool | tuple[Network, ...]:
    if isinstance(value, str) and value.lower() in ("true", "false", "yes", "no"):
        return TypeAdapter(bool).validate_python(value)
    return tuple(parse_network(str(text)) for text in (value if isinstance(value, list) else [value]))


def _endpoint(text: str) -> tuple[Pattern, int | None]:
    match = _WITH_PORT.fullmatch(text)
    return (parse_pattern(match[1]), parse_authority(f"x:{match[2]}")[1]) if match else (_host(text), None)


def _expand(value: object) -> object:
    """A rule may be just `host` or `host:port`."""
    if not isinstance(value, str):
        return value
    match = _WITH_PORT.fullmatch(value)
    return {"host": match[1], "ports": [match[2]]} if match else {"host": value}


_ONE_OR_MANY = BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[str])
_FOLD = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
type HostPattern = Annotated[Pattern, _from_text(_host)]
type Endpoint = Annotated[tuple[Pattern, int | None], _from_text(_endpoint)]
type Method = Annotated[str, AfterValidator(_method)]
type PortList = Annotated[Ports, _from_list(parse_ports)]
type Clients = Annotated[ClientSet, _from_list(parse_clients)]
type Moment = Annotated[datetime, _from_text(_moment)]
type Permit = Literal[
    "addons",
    "approvals",
    "audit_log",
    "clients_file",
    "dns",
    "endpoints",
    "fake_ip",
    "local_model",
    "parent_proxy",
    "parent_resolves",
    "policy_poll",
    "publish",
    "share_socket",
    "show_secret",
    "sinks",
    "trust",
]
type AllowOrDeny = Annotated[Literal["allow", "deny"], _FOLD]
type StripOrKeep = Annotated[Literal["strip", "keep"], _FOLD]
type Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Rule(Section):
    host: HostPattern = Field(
        default_factory=Pattern, description='A name, "*.name", "**.name", "api-*.name", an address or a range.'
    )
    list: str | None = Field(None, description="In place of `host`: a file, or an https URL, with one host to a line.")
    sha256: Annotated[str, _FOLD, Field(pattern="^[0-9a-f]{64}$")] | None = Field(None, description="Of that list.")
    ports: PortList | None = Field(
        None, description="Ports, and ranges such as 8000-8099. Default: 80 and 443 under allow, all under deny."
    )
    methods: frozenset[Method] | None = Field(None, min_length=1)
    paths: tuple[Annotated[str, AfterValidator(check_pattern)], ...] | None = Field(
        None, min_length=1, description="`*` stays inside a segment; `**` is any number of segments."
    )
    reason: str | None = Field(None, max_length=500, description="Why. A deny rule's refusal shows it.")
    clients: Clients | None = Field(None, description="Only for these logins, groups or address ranges.")
    expires: Moment | None = Field(None, description="From then on the rule is as if it were not there.")

    def applies(self, client: Client, now: float) -> bool:
        return self._is_for(client) and not (self.expires and now >= self.expires.timestamp())

    def _is_for(self, client: Client) -> bool:
        return self.clients is None or client in self.clients

    @model_validator(mode="after")
    def _names_hosts_once(self) -> Self:
        if (self.list is None) == (self.host == Pattern()):
            raise ValueError("`host` is missing: add it" if self.list is None else "give `host` or `list`, not both")
        if self.list and "://" in self.list and not (self.list.startswith("https://") and self.sha256):
            raise ValueError("a list at a URL needs https, and its `sha256`")
        if self.sha256 and self.list is None:
            raise ValueError("`sha256` belongs to a `list`")
        return self

    @property
    def reads_requests(self) -> bool:
        return self.methods is not None or self.paths is not None


class DenyRule(Rule):
    mode: Annotated[Literal["enforce"], _FOLD] | None = Field(None, description="It holds under `mode: report` too.")

    def _is_for(self, client: Client) -> bool:
        """A client that has not logged in could be anyone."""
        is_anonymous = client.address is not None and not client.names
        return super()._is_for(client) or bool(is_anonymous and self.clients and self.clients.names)


class AllowRule(Rule):
    private: Annotated[
        bool | tuple[Network, ...], PlainValidator(_private, json_schema_input_type=bool | list[str])
    ] = Field(False, description="Ranges that this host may resolve into, or true for any private range.")
    inspect: bool = Field(True, description="false relays an opaque tunnel, still address-checked.")
    secrets: frozenset[str] = Field(frozenset(), description="Secrets that belong to this host, by name.")
    access: Annotated[Literal["read", "send"], _FOLD] | None = Field(
        None,
        description="read: only reads, with no budget. send: these methods and paths, leaving the rest to `unlisted`.",
    )
    model: bool = Field(False, description="A model API: secrets in its requests are replaced, and not refused.")
    any_login: bool = Field(False, description="Let a login through that is not the one we hold for this host.")

    @property
    def reads_requests(self) -> bool:
        return super().reads_requests or self.access == "read" or self.model

    @property
    def allowed_ports(self) -> Set[int]:
        return self.ports or WEB_PORTS

    @model_validator(mode="after")
    def _opaque_has_no_requests(self) -> Self:
        if not self.inspect and self.reads_requests:
            raise ValueError("`methods`, `paths`, `access: read` and `model` cannot be checked with `inspect: false`")
        return self


class Privacy(Section):
    telemetry: Annotated[Literal["block", "allow"], _FOLD] | None = None
    collectors: tuple[HostPattern, ...] = Field((), description="The only exemption from the telemetry block.")
    identity_headers: StripOrKeep | None = None
    body_extensions: StripOrKeep | None = None


class Launch(Section):
    dsh_versions: tuple[str, ...] | None = Field(None, description="`run` starts only these DSH versions.")
    require_confinement: bool = Field(False, description="Forbids --no-confine.")


class Credential(Section):
    variable: Variable = Field(description="The agent gets a placeholder in this variable.")
    hosts: tuple[Endpoint, ...] = Field(min_length=1, description="Where the real value may go: host[:port].")
    file: str | None = Field(None, description="Read the real value here instead of from the variable.")
    headers: tuple[Annotated[str, Field(pattern=r"^[\w-]+$")], ...] = Field(
        (), description="Headers to fill in, beside those whose names speak of a key, a token or authentication."
    )
    clients: Clients | None = Field(None, description="Only for these logins, groups or address ranges.")


class Secrets(Section):
    tripwire: bool | None = None
    files: tuple[str, ...] = ()
    variables: tuple[Variable, ...] = ()
    show: tuple[Annotated[str, _FOLD], ...] = Field((), description="Stores that the command may read, such as aws.")
    hide: tuple[str, ...] = Field((), description="More files and directories to hide from the command.")


class Source(Section):
    url: str = Field(pattern="^https://", description="The https URL of the signed policy.")
    keys: tuple[str, ...] = Field(min_length=1, description="Public keys: PEM text, or paths to it.")
    audience: str | None = Field(None, description="Take only a policy that lists this under `audience`.")


class NetworkSettings(Section):
    parent_proxy: str | None = Field(None, repr=False, description="http[s]://[user:password@]host:port, or none.")
    no_proxy: tuple[str, ...] = Field((), description="Hosts that are reached without it.")
    dns: tuple[str, ...] = Field((), description="Name servers, each as for --dns.")
    roots: tuple[str, ...] = Field((), description="Roots to trust beside the system's: PEM text, or paths to it.")
    policy_poll: float | None = Field(None, ge=0.1, le=86400, description="Seconds between polls of a signed policy.")


class Sink(Section):
    url: Annotated[SinkUrl, _from_text(parse_sink_url)] = Field(
        description="https://HOST/v1/logs for OTLP, or syslog+tls://HOST:6514."
    )
    headers: dict[str, str] = Field(default_factory=dict, description="For OTLP. The agent can read these.")
    token_file: str | None = Field(None, description="For OTLP: a bearer token, which is hidden from the agent.")
    certificate: str | None = Field(None, description="A client certificate and its key, in one PEM file, likewise.")


def _expand_sink(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class Audit(Section):
    sinks: tuple[Annotated[Sink, BeforeValidator(_expand_sink, json_schema_input_type=str | Sink)], ...] = ()


class Test(Section):
    url: str
    method: Method = "GET"
    headers: dict[str, str] = Field(default_factory=dict)
    body: str = ""
    expect: AllowOrDeny
    reason: Annotated[Reason, _FOLD] | None = None
    resolves_to: Annotated[tuple[Annotated[Address, _from_text(ip_address)], ...], _ONE_OR_MANY] = ()
    client: Annotated[Client, _from_list(described_client), _ONE_OR_MANY] | None = Field(
        None, description="The login, groups and address of whoever asks."
    )


class Document(Section):
    """A dsh-egress policy."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    revision: int | None = Field(None, ge=0, description="Required when signed. It must grow with each change.")
    audience: Annotated[tuple[str, ...], _ONE_OR_MANY] = Field(
        (), description="When signed: the URLs, or the names under `source`, that it is meant for."
    )
    contact: str | None = Field(None, max_length=200, description="Where to ask. Refusals show it.")
    expires: Moment | None = Field(None, description="Required when signed. From then on all traffic is refused.")
    source: Source | None = Field(None, description="Stands for a signed policy at a URL.")
    unlisted: Annotated[Literal["read", "allow", "deny"], _FOLD] | None = Field(
        None, description="For hosts that no allow rule names. read: reads pass, within the budget; sends do not."
    )
    read_budget: Annotated[ByteSize, Field(ge=0, lt=1 << 62)] | None = Field(
        None, description="What reads of unlisted hosts may carry in an hour, for each run or client: 256 KiB."
    )
    mode: Annotated[Literal["enforce", "report"], _FOLD] | None = Field(
        None, description="report logs what allow, deny and unlisted would refuse, and passes it."
    )
    allow: tuple[Annotated[AllowRule, BeforeValidator(_expand, json_schema_input_type=str | AllowRule)], ...] = ()
    deny: tuple[Annotated[DenyRule, BeforeValidator(_expand, json_schema_input_type=str | DenyRule)], ...] = ()
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    audit: Audit = Field(default_factory=Audit)
    privacy: Privacy = Field(default_factory=Privacy)
    credentials: tuple[Credential, ...] = ()
    secrets: Secrets = Field(default_factory=Secrets)
    launch: Launch = Field(default_factory=Launch)
    addons: tuple[str, ...] = Field((), description="mitmproxy addons to load at start. Not in a project's policy.")
    permit: frozenset[Annotated[Permit, _FOLD]] = Field(
        frozenset(), description="In the organisation's policy: what users may loosen."
    )
    tests: tuple[Test, ...] = ()

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires.timestamp()


def json_schema() -> str:
    return json.dumps(
        {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Document.model_json_schema(), indent=2
    )
