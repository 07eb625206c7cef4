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
from dsh_egress.model.host import Address, parse_authority
from dsh_egress.model.pattern import Pattern, parse_network, parse_pattern
from dsh_egress.model.ports import Ports, parse_ports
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


def _ports(value: object) -> Ports:
    if not isinstance(value, list):
        raise ValueError(f"it takes a list: write [{value if isinstance(value, str) else '...'}]")
    if not value:
        raise PydanticCustomError("too_short", "it is empty")
    return parse_ports(map(str, value))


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


_FOLD = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
type HostPattern = Annotated[Pattern, _from_text(_host)]
type Endpoint = Annotated[tuple[Pattern, int | None], _from_text(_endpoint)]
type Method = Annotated[str, AfterValidator(_method)]
type PortList = Annotated[Ports, PlainValidator(_ports, json_schema_input_type=list[int | str])]
type AllowOrDeny = Annotated[Literal["allow", "deny"], _FOLD]
type StripOrKeep = Annotated[Literal["strip", "keep"], _FOLD]
type Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Rule(Section):
    host: HostPattern = Field(description='A name, "*.name", "**.name", an address or a range.')
    ports: PortList | None = Field(
        None, description="Ports, and ranges such as 8000-8099. Default: 80 and 443 under allow, all under deny."
    )
    methods: frozenset[Method] | None = Field(None, min_length=1)
    paths: tuple[Annotated[str, AfterValidator(check_pattern)], ...] | None = Field(
        None, min_length=1, description="`*` stays inside a segment; `**` is any number of segments."
    )
    reason: str | None = Field(None, max_length=500, description="Why. A deny rule's refusal shows it.")

    @property
    def reads_requests(self) -> bool:
        return self.methods is not None or self.paths is not None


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


class Secrets(Section):
    tripwire: bool | None = None
    files: tuple[str, ...] = ()
    variables: tuple[Variable, ...] = ()
    show: tuple[Annotated[str, _FOLD], ...] = Field((), description="Stores that the command may read, such as aws.")
    hide: tuple[str, ...] = Field((), description="More files and directories to hide from the command.")


class Source(Section):
    url: str = Field(pattern="^https://", description="The https URL of the signed policy.")
    keys: tuple[str, ...] = Field(min_length=1, description="Public keys: PEM text, or paths to it.")


class Test(Section):
    url: str
    method: Method = "GET"
    headers: dict[str, str] = Field(default_factory=dict)
    body: str = ""
    expect: AllowOrDeny
    reason: Annotated[Reason, _FOLD] | None = None
    resolves_to: Annotated[
        tuple[Annotated[Address, _from_text(ip_address)], ...],
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=str | list[str]),
    ] = ()


class Document(Section):
    """A dsh-egress policy."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    revision: int | None = Field(None, ge=0, description="Required when signed. It must grow with each change.")
    expires: Annotated[datetime, _from_text(_moment)] | None = Field(
        None, description="Required when signed. From then on all traffic is refused."
    )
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
    deny: tuple[Annotated[Rule, BeforeValidator(_expand, json_schema_input_type=str | Rule)], ...] = ()
    privacy: Privacy = Field(default_factory=Privacy)
    credentials: tuple[Credential, ...] = ()
    secrets: Secrets = Field(default_factory=Secrets)
    launch: Launch = Field(default_factory=Launch)
    addons: tuple[str, ...] = Field((), description="mitmproxy addons to load at start. Not in a project's policy.")
    permit: frozenset[
        Annotated[Literal["fake_ip", "parent_resolves", "share_socket", "show_secret", "approvals"], _FOLD]
    ] = Field(frozenset(), description="In the organisation's policy: the loosening settings that users may give.")
    tests: tuple[Test, ...] = ()

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires.timestamp()


def json_schema() -> str:
    return json.dumps(
        {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Document.model_json_schema(), indent=2
    )
