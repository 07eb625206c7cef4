"""The reads that use POST. A path only says which parser to try: the body must parse, and hold nothing else.

Shapes hold on any host. What they may carry is bounded by the read budget, like any read.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from dsh_egress.model import limits
from dsh_egress.model.act import Act, Deed
from dsh_egress.model.url import Url
from dsh_egress.policy import paths

type Parser = Callable[[bytes, str], bytes]
"""Given a body and its media type, returns the body to forward, or raises ValueError."""

type _Name = Annotated[str, Field(pattern=r"^[\w@./+~:^<>=|*# -]*$", max_length=256)]
type _Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_OBJECT = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_GIT_LINE = re.compile(  # gitprotocol-v2 and gitprotocol-pack
    rb"""(?x)
    command=(?:ls-refs|fetch|bundle-uri|object-info)
    | (?:agent|object-format|session-id)=[!-~]{1,128}
    | (?:want|have|shallow|oid)\ %s (?:\ [a-z][!-~]{0,128}){0,32} \ ?
    | (?:ref-prefix|want-ref|deepen-not|filter|packfile-uris)\ [^\x00-\x20]{0,256}
    | (?:deepen|deepen-since)\ \d{1,20}
    | done|peel|symrefs|unborn|size|thin-pack|ofs-delta|no-progress|include-tag|deepen-relative|sideband-all
    | wait-for-done
    """
    % _OBJECT
)
_PULL_SCOPE = re.compile(r"(?:repository:[\w./-]{1,256}:pull ?)*")
_TOKEN_FIELDS = {"grant_type", "service", "client_id", "scope", "refresh_token", "username", "password", "access_type"}
_FORM = "application/x-www-form-urlencoded"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class _LfsObject(_Strict):
    oid: _Digest
    size: int


class _LfsBatch(_Strict):
    operation: Literal["download"]
    objects: list[_LfsObject]
    transfers: list[_Name] = []
    ref: dict[Literal["name"], str] | None = None
    hash_algo: Literal["sha256"] = "sha256"


class _AuditedPackage(BaseModel):
    """Other members are dropped. An audit needs none, and their hashes would use up the budget."""

    model_config = ConfigDict(extra="ignore", strict=True, defer_build=True)
    name: _Name | None = None
    version: _Name | None = None
    dev: bool | None = None
    optional: bool | None = None
    requires: dict[_Name, _Name] | None = None
    dependencies: "dict[_Name, _AuditedPackage] | None" = None


class _AuditTree(_AuditedPackage):
    dependencies: "dict[_Name, _AuditedPackage]"
    install: list[_Name] | None = None
    remove: list[_Name] | None = None
    metadata: dict[_Name, _Name] | None = None


class _GraphQl(_Strict):
    query: str
    variables: dict[str, Any] | None = None
    operationName: str | None = None
    extensions: dict[Literal["clientLibrary"], dict[_Name, _Name]] | None = None  # others can name a stored mutation


class _PathsInfo(_Strict):
    paths: list[Annotated[str, Field(max_length=1024)]] | str
    expand: bool | str = False


class _XetKey(_Strict):
    prefix: _Name = ""
    hash: _Digest


def _git_fetch(body: bytes, _: str) -> bytes:
    at = 0
    while at < len(body):
        if not re.fullmatch(rb"[0-9a-f]{4}", length := body[at : at + 4]):
            raise ValueError
        size = int(length, 16)
        is_delimiter = size < 3
        if not is_delimiter and not (
            at + size <= len(body) and _GIT_LINE.fullmatch(body[at + 4 : at + size].removesuffix(b"\n"))
        ):
            raise ValueError
        at += 4 if is_delimiter else size
    return body


def _json_of(shape: Any) -> Parser:
    def parse(body: bytes, media_type: str) -> bytes:
        _adapter(shape).validate_python(_json(body, media_type))
        return body

    return parse


def _audit_tree(body: bytes, media_type: str) -> bytes:
    return _AuditTree.model_validate(_json(body, media_type)).model_dump_json(exclude_none=True).encode()


def _graphql(body: bytes, media_type: str) -> bytes:
    from graphql import GraphQLError, language  # slow to load, and seldom needed

    if len(body) > limits.GRAPHQL_BYTES:
        raise ValueError
    document = _json(body, media_type)
    for entry in document if isinstance(document, list) and document else [document]:
        try:
            definitions = language.parse(_GraphQl.model_validate(entry).query, no_location=True).definitions
        except GraphQLError:
            raise ValueError from None
        for one in definitions:
            is_query = (
                isinstance(one, language.OperationDefinitionNode) and one.operation is language.OperationType.QUERY
            )
            if not (is_query or isinstance(one, language.FragmentDefinitionNode)):
                raise ValueError
    return body


def _paths_info(body: bytes, media_type: str) -> bytes:
    if media_type != _FORM:
        return _json_of(_PathsInfo)(body, media_type)
    if any(name not in ("paths", "expand") or len(value) > 1024 for name, value in _form(body, media_type)):
        raise ValueError
    return body


def _pull_token(body: bytes, media_type: str) -> bytes:
    pairs = _form(body, media_type)
    fields = dict(pairs)
    scopes = [value for name, value in pairs if name == "scope"]
    if fields.keys() - _TOKEN_FIELDS or "service" not in fields or not all(map(_PULL_SCOPE.fullmatch, scopes)):
        raise ValueError
    if fields.get("grant_type") not in ("password", "refresh_token"):
        raise ValueError
    return body


@dataclass(frozen=True)
class Shape:
    path: re.Pattern[str]
    parse: Parser
    cost: int = 8
    """Of a byte, beside scanning one."""


SHAPES = [
    Shape(re.compile(r".*/git-upload-pack"), _git_fetch),
    Shape(re.compile(r".*/objects/batch"), _json_of(_LfsBatch)),
    Shape(re.compile(r".*/-/npm/v1/security/advisories/bulk"), _json_of(dict[_Name, list[_Name]])),
    Shape(re.compile(r".*/-/npm/v1/security/audits(?:/quick)?"), _audit_tree),
    Shape(re.compile(r".*/graphql/?"), _graphql, cost=64),
    Shape(re.compile(r".*/api/(?:models|datasets|spaces)/.+/paths-info/.+"), _paths_info),
    Shape(re.compile(r".*/reconstructions"), _json_of(list[_XetKey])),
    Shape(re.compile(r".*/(?:token|auth)"), _pull_token),
]


def shape_for(method: str, url: Url, act: Act) -> Shape | None:
    """The shape that this send's body could prove it to have. A query could say what the body does not."""
    if method != "POST" or act.other_methods or "?" in url.target or (act.size or 0) > limits.READ_BODY_BYTES:
        return None
    if act.deed in (Deed.PROVIDER_FETCH, Deed.WEBSOCKET) or not paths.is_plain(url.path):
        return None
    return next((shape for shape in SHAPES if shape.path.fullmatch(url.path)), None)


def as_read(shape: Shape, body: bytes, content_type: bytes) -> bytes | None:
    """The body to forward if it is a read's. `body` has its Content-Encoding undone."""
    media_type, _, parameters = content_type.decode(errors="replace").lower().partition(";")
    if len(body) > limits.READ_BODY_BYTES or parameters.strip() not in ("", "charset=utf-8"):
        return None
    try:
        return shape.parse(body, media_type.strip())
    except (ValueError, RecursionError):
        return None


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def _json(body: bytes, media_type: str) -> Any:
    """Under another media type, or with a name twice, a server could read the same bytes otherwise."""
    if not media_type.endswith(("/json", "+json")):
        raise ValueError
    return json.loads(body.decode(), object_pairs_hook=_unique)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError
    return members


def _form(body: bytes, media_type: str) -> list[tuple[str, str]]:
    if media_type != _FORM or b";" in body:
        raise ValueError
    return parse_qsl(body.decode(), keep_blank_values=True, strict_parsing=True)
