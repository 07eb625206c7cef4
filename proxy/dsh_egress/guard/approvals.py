"""Holds a request that the user could allow, until they answer. It is then judged again, like any other."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from dsh_egress.config.live import LiveConfig
from dsh_egress.config.snapshot import with_rules
from dsh_egress.guard import judge
from dsh_egress.guard.questions import Question, ends_its_act, identity_of, question_for
from dsh_egress.guard.state import FlowState
from dsh_egress.model import limits
from dsh_egress.model.verdict import Reason, Refused, Verdict, Wish

_ONE_ACT_SECONDS = 120  # for the requests of one push to follow each other


async def _nobody() -> bool:
    return False


class Approvals:
    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self.can_ask: Callable[[], Awaitable[bool]] = _nobody
        self.on_question: list[Callable[[Question], object]] = []
        self.on_change: list[Callable[[], object]] = []
        self.questions: dict[str, Question] = {}
        """By rule, oldest first."""
        self.about_changes: Question | None = None
        self._allowed_once: dict[object, tuple[float, str]] = {}
        """By identity: until when, and the question's id."""
        self._refused: dict[str, tuple[float, str]] = {}
        """By rule: until when, and the user's note."""

    async def until_answered[Result](self, state: FlowState, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Try, and each time that is refused, ask the user and try again."""
        while True:
            try:
                return await attempt()
            except Refused as refused:
                await self.ask(state, refused.verdict)

    async def wait_for_change(self, state: FlowState) -> bool:
        """Hold a request that needs a key or endpoint about which the user is being asked. True if they answered."""
        question, snapshot = self.about_changes, self._config.snapshot
        if not (question and question.rule in self.questions and await self.can_ask()):
            return False
        needs_key = any(login.awaits_consent and login.belongs_to(state.url) for login in snapshot.vault.logins)
        is_concerned = needs_key or (state.url.host.key, state.url.port) in snapshot.machine.awaited_apis
        return is_concerned and await self._wait(state, question)

    async def ask(self, state: FlowState, verdict: Verdict, offers_once: bool = True) -> None:
        """Returns when the request is worth judging again. Otherwise raises its refusal."""
        if not (wish := verdict.wish) or wish.rule in state.allowed_once or self._awaits_a_key(verdict):
            raise Refused(verdict)
        if self._take_once(state, wish):
            return
        until, note = self._refused.get(wish.rule, (0, ""))
        if time.time() < until:
            raise Refused(replace(verdict, answer=f"The user said no{f': {note}' if note else '.'}"))
        if wish.rule not in self.questions and not await self.can_ask():
            raise Refused(verdict)
        draft = question_for(state, verdict, wish, self._config.snapshot)
        if not (question := self.open(draft if offers_once else replace(draft, scopes=draft.scopes[1:]))):
            raise Refused(replace(verdict, answer="The user has too many open questions to be asked another."))
        state.approval = question.id
        if not await self._wait(state, question):
            raise Refused(replace(verdict, answer="The user has been asked. Try again once they have answered."))

    def open(self, question: Question) -> Question | None:
        """The equal question that is open, or else this one. None if there is no room."""
        if question.rule not in self.questions and len(self.questions) < limits.QUESTIONS:
            self.questions[question.rule] = question
            for observer in self.on_question:
                observer(question)
            self.changed()
        return self.questions.get(question.rule)

    def allow_once(self, question: Question) -> None:
        self._allowed_once[question.identity] = time.time() + limits.ANSWER_SECONDS, question.id
        self.close(question)

    def refuse(self, question: Question, note: str) -> None:
        self._refused[question.rule] = time.time() + limits.ANSWER_SECONDS, note
        self.close(question)

    def close(self, question: Question) -> None:
        if self.questions.get(question.rule) is question:
            del self.questions[question.rule]
        for waiter in question.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.changed()

    def close_settled(self) -> None:
        """Those that a change of policy has answered, and those that nobody has waited on for long."""
        now = time.time()
        for question in list(self.questions.values()):
            is_stale = not question.waiters and now - question.asked_at > limits.ANSWER_SECONDS
            if question.request and (is_stale or self.is_settled(question)):
                self.close(question)
        self._allowed_once = {key: entry for key, entry in self._allowed_once.items() if entry[0] > now}
        self._refused = {key: entry for key, entry in self._refused.items() if entry[0] > now}

    def is_settled(self, question: Question) -> bool:
        if question.request is None:
            return False
        verdict = judge.judge(with_rules(self._config.snapshot, question.allowed_once), question.request)
        if question.grant.opaque and not question.request.method:
            return verdict.opaque
        return verdict.wish is None or verdict.wish.rule != question.rule

    def changed(self) -> None:
        for observer in self.on_change:
            observer()

    def _awaits_a_key(self, verdict: Verdict) -> bool:
        """That has a question of its own."""
        logins = self._config.snapshot.vault.logins
        return verdict.reason is Reason.FOREIGN_CREDENTIAL and any(login.awaits_consent for login in logins)

    def _take_once(self, state: FlowState, wish: Wish) -> bool:
        identity = identity_of(state, wish)
        until, question_id = self._allowed_once.pop(identity, (0, ""))
        if time.time() >= until:
            return False
        if not ends_its_act(state.request):
            self._allowed_once[identity] = min(until, time.time() + _ONE_ACT_SECONDS), question_id
        state.allowed_once, state.approval = (*state.allowed_once, wish.rule), question_id
        return True

    async def _wait(self, state: FlowState, question: Question) -> bool:
        """Whether the question was closed while the request waited."""
        held = sum(len(one.waiters) for one in self.questions.values())
        if state.client_has_ended or held >= limits.HELD_REQUESTS:
            return False
        state.waits_until = state.waits_until or time.monotonic() + limits.QUESTION_SECONDS
        waiter = asyncio.get_running_loop().create_future()
        state.stop_waiting = waiter.cancel
        question.waiters.append(waiter)
        self.changed()
        try:
            await asyncio.wait([waiter], timeout=max(0, state.waits_until - time.monotonic()))
        finally:
            state.stop_waiting = None
            question.waiters.remove(waiter)
            self.changed()
        return waiter.done() and not waiter.cancelled()
