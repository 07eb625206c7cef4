"""Everything through which one `run` tells the user of refusals, and asks them."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Mapping

from dsh_egress.audit.summary import Summary
from dsh_egress.guard.judge import judge
from dsh_egress.guard.questions import Question
from dsh_egress.guard.state import FlowState
from dsh_egress.messages import plain_ascii, say
from dsh_egress.model.record import Record
from dsh_egress.model.request import Request
from dsh_egress.sandbox.answers import Answers
from dsh_egress.sandbox.control import Control, Publish
from dsh_egress.sandbox.desktop import Desktop
from dsh_egress.server.proxy import Proxy

_MOST_LINES = 20
_MOST_REMEDIES = 500


class Asking:
    def __init__(self, proxy: Proxy, command: str) -> None:
        self._proxy, self._settings = proxy, proxy.startup.settings
        self._summary, self._answers = Summary(), Answers(proxy)
        self._about = _about(proxy, command)
        self._desktop = Desktop(proxy.guard.approvals, self._answers, str(proxy.startup.sources.project))
        self._control: Control | None = None
        self._told: set[str] = set()
        self._refused: dict[str, tuple[Request, str]] = {}
        """By remedy, a request that it was given for, and its rule."""
        proxy.guard.on_record.append(self._on_record)

    async def start(self, listener: socket.socket | None, publish: Publish | None) -> None:
        """With no listener nothing is ever asked."""
        if listener:
            self._control = Control(self._proxy, self._answers, self._about, publish)
            # uvloop closes a Unix server that nothing refers to.
            self._server = await asyncio.start_unix_server(self._control.serve, sock=listener, cleanup_socket=False)
            self._proxy.guard.approvals.can_ask = self._can_ask
            self._proxy.guard.approvals.on_question.append(self._on_question)

    async def stop(self) -> None:
        await self._desktop.withdraw_all()

    @property
    def has_refused_work(self) -> bool:
        return self._summary.has_refused_work

    def summary(self) -> str:
        def is_allowed_now(request: Request, rule: str) -> bool:
            verdict = judge(self._proxy.config.snapshot, request)
            return rule in self._answers.allowed_rules or (verdict.allowed and (verdict.opaque or bool(request.method)))

        return self._summary.text({remedy for remedy, refused in self._refused.items() if is_allowed_now(*refused)})

    async def _can_ask(self) -> bool:
        if self._settings.ask is False or not self._control:
            return False
        return await self._desktop.is_there() or self._control.is_attended or bool(self._settings.ask)

    def _on_question(self, question: Question) -> None:
        if question.request:
            how = f"dsh-egress console, or: dsh-egress approvals grant {question.id} --scope once"
            self._tell(question.host, f"waiting for your consent to {plain_ascii(question.action)}. Answer in {how}")

    def _on_record(self, state: FlowState, record: Record) -> None:
        self._summary.add(record)
        if record.verdict != "deny":
            return
        if record.remedy and state.verdict.wish and not record.redirect and len(self._refused) < _MOST_REMEDIES:
            self._refused[record.remedy] = state.request, state.verdict.wish.rule
        advice = f" To allow it: {record.remedy}" if record.remedy else ""
        self._tell(record.host or "", f"refused {record.destination}: {record.message}{advice}")

    def _tell(self, host: str, text: str) -> None:
        if self._settings.quiet or host in self._told or len(self._told) > _MOST_LINES:
            return
        self._told.add(host)
        say(text if len(self._told) <= _MOST_LINES else "more hosts are being refused: see dsh-egress console")


def _about(proxy: Proxy, command: str) -> Mapping[str, object]:
    terminal = None
    with contextlib.suppress(OSError):
        terminal = os.ttyname(2)
    project = str(proxy.startup.sources.project)
    return {"run": proxy.startup.run_id, "project": project, "command": plain_ascii(command), "terminal": terminal}
