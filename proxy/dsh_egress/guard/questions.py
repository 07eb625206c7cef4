"""A question for the user, in the words that every console shows."""

import asyncio
import time
from dataclasses import dataclass, field
from secrets import token_hex
from urllib.parse import unquote

from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard.state import FlowState
from dsh_egress.guard.wording import size_text
from dsh_egress.messages import plain_ascii
from dsh_egress.model.act import Deed
from dsh_egress.model.grant import EVERYTHING, Grant
from dsh_egress.model.request import Request
from dsh_egress.model.verdict import Verdict, Wish
from dsh_egress.policy.paths import is_plain
from dsh_egress.secrets.placeholders import placeholders_in

SCOPES = ("once", "run", "project", "always")
_SHOWN_TARGET = 200
_USUAL_HEADER_BYTES = 1000


@dataclass(eq=False)
class Question:
    host: str
    action: str
    why: str
    rule: str
    """What an answer other than "once" adds to the policy. Equal questions have the same."""
    detail: str = ""
    size: str = ""
    credentials: list[str] = field(default_factory=list)
    scopes: tuple[str, ...] = SCOPES
    request: Request | None = None
    """None if it is about a change to DSH's files."""
    grant: Grant = EVERYTHING
    identity: object = None
    """What a request must equal to be the one that was shown."""
    allowed_once: tuple[str, ...] = ()
    """What the user has allowed that request already."""
    id: str = field(default_factory=lambda: token_hex(3))
    asked_at: float = field(default_factory=time.time)
    waiters: list[asyncio.Future[None]] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        texts = {name: getattr(self, name) for name in ("id", "host", "action", "why", "rule", "detail", "size")}
        others = {"credentials": self.credentials, "scopes": self.scopes, "asked_at": self.asked_at}
        return {name: plain_ascii(text) for name, text in texts.items()} | others | {"waiting": len(self.waiters)}


def identity_of(state: FlowState, wish: Wish) -> object:
    """A push takes several requests, so all of them are that one push."""
    act = state.request.act
    return (wish.rule,) if act.paths else (wish.rule, state.request.methods, state.url, act.size)


def lasting_action(question: Question) -> str:
    """What a standing grant covers, which is any size, and whatever the reason for asking was."""
    request = question.request
    if request and question.grant.read:
        return f"read from {question.host}"
    if request and request.act.deed is Deed.UPLOAD and question.grant.paths:
        return f"upload to {question.host}{request.path}"
    return question.action


def ends_its_act(request: Request) -> bool:
    if not (request.act.paths and is_plain(request.path)):
        return True
    path = unquote(request.path).lower().rstrip("/")
    is_probe = request.act.size == len(b"0000")  # git sends that before a large push
    return (path.endswith("/git-receive-pack") and not is_probe) or (request.method == "PUT" and "/manifests/" in path)


def question_for(state: FlowState, verdict: Verdict, wish: Wish, snapshot: Snapshot) -> Question:
    request, held = state.request, placeholders_in(tuple(state.headers.items()))
    logins = snapshot.vault.behind(held, state.client).values()
    credentials = sorted({plain_ascii(login.source) for login in logins if login.belongs_to(state.url)})
    if not credentials and request.act.paths:  # git logs in only once it has been asked to
        credentials = sorted({plain_ascii(x.source) for x in snapshot.vault.logins if x.belongs_to(state.url)})
    why = f"No rule allows it. The policy says {verdict.rule}." if wish.action in verdict.why else verdict.why
    if "xn--" in request.host.text:
        why += " This name is not in the Latin alphabet alone, and may imitate another."
    size = size_text(request.act.size) if request.act.size else ""
    question = Question(request.host.text, wish.action, why, wish.rule, _detail(state), size, credentials)
    question.grant = wish.grant
    question.request, question.identity, question.allowed_once = request, identity_of(state, wish), state.allowed_once
    return question


def _detail(state: FlowState) -> str:
    """Whatever is too long to show is counted, since it would be sent."""
    if not state.request.method:
        return ""
    target, headers = state.url.target, sum(len(name) + len(value) for name, value in state.headers.items())
    text = f"{' or '.join(state.request.methods)} {state.url.origin_text}{target[:_SHOWN_TARGET]}"
    if len(target) > _SHOWN_TARGET:
        text += f"... and {len(target) - _SHOWN_TARGET:,} more characters"
    return f"{text}, with {size_text(headers)} of headers" if headers > _USUAL_HEADER_BYTES else text
