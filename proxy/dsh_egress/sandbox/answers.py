"""What the user's answers do, for one `run`."""

from dataclasses import asdict

from dsh_egress.config.accepted import Accepted
from dsh_egress.config.grants import StandingGrant
from dsh_egress.guard.questions import Question, lasting_action
from dsh_egress.messages import UserError, plain_ascii
from dsh_egress.model.client import NOBODY
from dsh_egress.server.proxy import Proxy

_NOTE_CHARACTERS = 500
_SCOPE_WORDS = {"once": "once", "run": "for this run", "project": "for this project", "always": "always"}


class Answers:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy, self._guard, self._sources = proxy, proxy.guard, proxy.startup.sources
        self._approvals = proxy.guard.approvals
        self._changes: dict[str, list[str]] = {}
        """By subject, the changes to DSH's files that the user was last asked about."""
        self.allowed_rules: set[str] = set()
        self._approvals.on_question.append(lambda asked: self._guard.record_approval("ask", asked, asked.action))
        proxy.on_tick += [self._approvals.close_settled, self._ask_about_changes]

    def state(self) -> dict[str, object]:
        return {
            "questions": [question.as_json() for question in self._approvals.questions.values()],
            "grants": [asdict(grant) for grant in self._sources.run_grants],
            "budget": {
                "spent": self._guard.budget.spent(NOBODY),
                "limit": self._proxy.config.snapshot.policy.read_budget,
            },
        }

    async def grant(self, question_id: str, scope: str) -> None:
        question = self._find(question_id)
        if scope not in question.scopes:
            raise UserError(f"the scope of that answer must be: {' or '.join(question.scopes)}")
        if question.request is None:
            accepted = Accepted(self._proxy.startup.settings.state_dir)
            for subject, places in self._changes.items():
                accepted.take(subject, places)
            accepted.keep_first_seen()
        elif scope != "once":
            self._keep(question, scope)
        self._guard.record_approval("answer", question, f"allowed {_SCOPE_WORDS[scope]}: {question.action}")
        self.allowed_rules.add(question.rule)
        if scope == "once":
            self._approvals.allow_once(question)
            return
        question.scopes = ()  # so that a second answer, while the policy loads, adds nothing
        await self._proxy.refresh(force=question.request is None)
        self._approvals.close(question)

    def reject(self, question_id: str, note: str) -> None:
        question = self._find(question_id)
        if len(note) > _NOTE_CHARACTERS:
            raise UserError(f"a note may have up to {_NOTE_CHARACTERS} characters")
        self._guard.record_approval("answer", question, f"refused: {question.action}")
        self._approvals.refuse(question, " ".join(note.split()))

    async def revoke(self, grant_id: str) -> None:
        """A stored grant has been removed by the caller."""
        for grant in [grant for grant in self._sources.grants if grant.id == grant_id]:
            self._sources.run_grants = [kept for kept in self._sources.run_grants if kept.id != grant_id]
            self.allowed_rules.discard(grant.rule)
            revoked = Question(grant.host, grant.action, "", grant.rule, id=grant.id)
            self._guard.record_approval("answer", revoked, f"revoked: {grant.action}")
        await self._proxy.refresh()
        self._approvals.changed()

    def _find(self, question_id: str) -> Question:
        for question in self._approvals.questions.values():
            if question.id == question_id and question.scopes:
                return question
        raise UserError(f"there is no open question {question_id}")

    def _keep(self, question: Question, scope: str) -> None:
        sources, action = self._sources, plain_ascii(lasting_action(question))
        grant = StandingGrant(
            question.id, scope, question.host, action, question.rule, str(sources.project), sources.policy_flags
        )
        if scope == "run":
            sources.run_grants = [*sources.run_grants, grant]
        elif sources.store:
            sources.store.add(grant)

    def _ask_about_changes(self) -> None:
        """All in one question, since a new provider comes with a new key."""
        accepted = self._proxy.startup.accepted
        changes = dict(accepted.pending) if accepted else {}
        if changes == self._changes:
            return
        self._changes, earlier, self._approvals.about_changes = changes, self._approvals.about_changes, None
        if earlier:
            self._approvals.close(earlier)
        if places := [place for places in changes.values() for place in places]:
            why = f"That is new for {' and '.join(changes)}, which the agent can write. Allow it only if you added it."
            rule = "; ".join(f"{subject}: {', '.join(places)}" for subject, places in changes.items())
            question = Question("", f"use {' and '.join(places)}", why, rule, scopes=("always",))
            self._approvals.about_changes = self._approvals.open(question)
