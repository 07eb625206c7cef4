"""Tells a read from a send by a request's head. A body can make a POST a read after all: see read_shapes.py."""

import re
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import parse_qsl

from dsh_egress.model.act import READ, Act, Deed
from dsh_egress.model.grant import Grant
from dsh_egress.model.host import Host
from dsh_egress.model.request import Request
from dsh_egress.model.url import Url
from dsh_egress.policy import paths
from dsh_egress.policy.encoded_names import looks_encoded

type Headers = Mapping[bytes, bytes]
"""By lower-case name."""

READ_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})

_OVERRIDE_NAMES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_OVERRIDE = re.compile(b"|".join(name.replace(b"-", b"[-_.]") for name in _OVERRIDE_NAMES))  # CGI reads _ as -
_PUSH_METHODS = ("GET", "HEAD", "PATCH", "POST", "PUT")
_ENCODED_NAME = Act(Deed.ENCODED_NAME)

_GIT = re.compile(r"(/.*?)/(?:info/refs|git-receive-pack|info/lfs/.*)")
_IMAGE = re.compile(r"/v2(/.+?)/(?:blobs/uploads/.*|manifests/[^/]+)")
_PROVIDER_FETCH = ("/**/tools/fetch/**", "/**/tools/web_fetch/**", "/**/web_fetch/**")
# These choose only the words of a refusal.
_BY_PATH = [
    (Deed.PUBLISH, re.compile(r"/legacy/?|.*/api/v1/(?:crates/new|gems)|.*/api/v2/package/?")),
    (Deed.CREATE_REPOSITORY, re.compile(r".*/(?:user|orgs/[^/]+)/repos|/api/v4/projects|/api/repos/create")),
    (Deed.COMMENT, re.compile(r".*/(?:comments|notes|reviews)")),
    (Deed.OPEN_ISSUE, re.compile(r".*/issues")),
    (Deed.OPEN_PULL_REQUEST, re.compile(r".*/(?:pulls|merge_requests)")),
    (Deed.GRAPHQL, re.compile(r".*/graphql/?")),
]


def from_head(method: str, url: Url, headers: Headers, to_model: bool = False) -> Act:
    path, _, query = url.target.partition("?")
    others = _other_methods(method, query, headers)
    size = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
    if to_model and ("fetch" in path.lower() or "%" in path) and paths.possibly_within(path, _PROVIDER_FETCH):
        return Act(Deed.PROVIDER_FETCH, size=size, other_methods=others)
    if headers.get(b"upgrade", b"").lower() == b"websocket":
        return Act(Deed.WEBSOCKET, size=size, other_methods=others)
    if method in READ_METHODS and size == 0 and not others and not (query and _query_sends(path, query)):
        return read_of(url.host)
    act = of_send(method, path, size)
    if method == "PUT" and headers.get(b"npm-command") == b"publish":
        act = replace(act, deed=Deed.PUBLISH)
    return replace(act, other_methods=others)


def read_of(host: Host) -> Act:
    return _ENCODED_NAME if looks_encoded(host) else READ


def of_send(method: str, path: str, size: int | None) -> Act:
    may_push = method in _PUSH_METHODS
    if may_push and (git := _GIT.fullmatch(path)) and (repository := paths.as_pattern(git[1])):
        name = repository.removesuffix(".git")
        # Without .git, all that lies under the name could be other repositories, or the site's own pages.
        within = ("/**",) if name != repository else ("/info/refs", "/git-receive-pack", ".git/info/lfs/**")
        patterns = tuple(repository + end for end in within)
        if paths.surely_within(path, patterns):
            return Act(Deed.PUSH, git[1].removesuffix(".git"), patterns, size)
    if may_push and (image := _IMAGE.fullmatch(path)) and (name := paths.as_pattern(image[1])):
        return Act(Deed.PUSH_IMAGE, image[1], (f"/v2{name}/blobs/**", f"/v2{name}/manifests/*"), size)
    named = (deed for deed, pattern in _BY_PATH if method in ("POST", "PUT") and pattern.fullmatch(path))
    return Act(next(named, Deed.CHANGE if size == 0 else Deed.UPLOAD), size=size)


def grant_for(request: Request) -> Grant:
    """The narrowest that covers this act. A path that no pattern can stand for leaves only the method."""
    if request.act.paths and not request.act.other_methods and paths.surely_within(request.path, request.act.paths):
        is_image = request.act.deed is Deed.PUSH_IMAGE  # the same paths take a DELETE
        return Grant(methods=_PUSH_METHODS if is_image else (), paths=request.act.paths)
    return Grant(methods=request.methods, paths=paths.patterns_for(request.path))


def _query_sends(path: str, query: str) -> bool:
    """A push is refused at its first request, where git shows the reason."""
    if path.endswith("/info/refs"):
        return "git-receive-pack" in query
    is_graphql = path.rstrip("/").endswith("/graphql")
    return is_graphql and any(name == "query" and "mutation" in value for name, value in parse_qsl(query))


def _other_methods(method: str, query: str, headers: Headers) -> tuple[str, ...]:
    named = []
    if b"method" in b" ".join(headers):
        named = [value.decode(errors="replace") for name, value in headers.items() if _OVERRIDE.fullmatch(name)]
    if "method" in query or "%" in query:
        named += [value for name, value in parse_qsl(query.replace(";", "&")) if name in ("_method", ".method")]
    if not named and method.isupper():
        return ()
    methods = {part.strip().upper() for text in (method, *named) for part in text.split(",")}
    return tuple(sorted(methods - {method, ""}))
