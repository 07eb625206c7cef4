"""Questions as desktop notifications, through the freedesktop.org service on the session bus."""

import asyncio
import contextlib
import html
import os
import sys
from typing import Any

from dsh_egress.guard.approvals import Approvals
from dsh_egress.guard.questions import Question
from dsh_egress.messages import UserError, plain_ascii
from dsh_egress.sandbox.answers import Answers

_SERVICE, _PATH = "org.freedesktop.Notifications", "/org/freedesktop/Notifications"
_MOST_SHOWN = 3
_CALL_SECONDS = 2
_CRITICAL = {"urgency": ("y", 2)}  # it stays until it is answered


class Desktop:
    def __init__(self, approvals: Approvals, answers: Answers, project: str) -> None:
        self._approvals, self._answers, self._project = approvals, answers, plain_ascii(project)
        self._is_there: asyncio.Future[bool] | None = None
        self._changed = asyncio.Event()
        self._shown: dict[int, Question] = {}
        self._capabilities: list[str] = []
        approvals.on_change.append(self._changed.set)

    async def is_there(self) -> bool:
        """The bus is first looked for when there is something to ask."""
        if sys.platform != "linux" or not os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
            return False
        if self._is_there is None:
            self._is_there = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._serve(self._is_there))
        return await asyncio.shield(self._is_there) and not self._task.done()

    async def withdraw_all(self) -> None:
        for number in list(self._shown):
            with contextlib.suppress(Exception):
                await self._call("CloseNotification", "u", number)

    async def _serve(self, is_there: asyncio.Future[bool]) -> None:
        from jeepney import MatchRule, message_bus
        from jeepney.io.asyncio import open_dbus_router

        try:
            with contextlib.suppress(Exception):  # with no working service, nobody is at this desktop
                async with contextlib.AsyncExitStack() as stack:
                    async with asyncio.timeout(_CALL_SECONDS):
                        self._router = await stack.enter_async_context(open_dbus_router())
                        [self._capabilities] = await self._call("GetCapabilities", "")
                        rule = MatchRule(type="signal", sender=_SERVICE, interface=_SERVICE, member="ActionInvoked")
                        await self._router.send_and_get_reply(message_bus.AddMatch(rule))
                    if "actions" not in self._capabilities:
                        return
                    clicks = stack.enter_context(self._router.filter(MatchRule(member="ActionInvoked"), bufsize=64))
                    is_there.set_result(True)
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(self._show_questions())
                        tasks.create_task(self._take_clicks(clicks))
        finally:
            if not is_there.done():
                is_there.set_result(False)

    async def _show_questions(self) -> None:
        while True:
            self._changed.clear()
            wanted = list(self._approvals.questions.values())[:_MOST_SHOWN]
            for number in [number for number, question in self._shown.items() if question not in wanted]:
                del self._shown[number]
                await self._call("CloseNotification", "u", number)
            for question in [question for question in wanted if question not in self._shown.values()]:
                self._shown[await self._notify(question)] = question
            await self._changed.wait()

    async def _notify(self, question: Question) -> int:
        logins = f"With {', '.join(question.credentials)}" if question.credentials else ""
        rule = f"For the project, that is the rule {question.rule}" if "project" in question.scopes else ""
        texts = (question.detail, logins, f"In {self._project}", question.why, rule)
        lines = [plain_ascii(text) for text in texts if text]
        body = html.escape("\n".join(lines)) if "body-markup" in self._capabilities else "\n".join(lines)
        actions = [question.scopes[0], "Allow", "no", "Deny"]
        if "project" in question.scopes:
            actions += ["project", "Allow for this project"]
        title = f"The agent wants to {plain_ascii(question.action)}"
        [number] = await self._call("Notify", "susssasa{sv}i", "dsh-egress", 0, "", title, body, actions, _CRITICAL, 0)
        return int(number)

    async def _take_clicks(self, clicks: "asyncio.Queue[Any]") -> None:
        while True:
            number, action = (await clicks.get()).body
            with contextlib.suppress(UserError):  # it was answered elsewhere
                if (question := self._shown.get(number)) and action == "no":
                    self._answers.reject(question.id, "")
                elif question:
                    await self._answers.grant(question.id, action)

    async def _call(self, method: str, signature: str, *arguments: object) -> Any:
        from jeepney import DBusAddress, new_method_call

        call = new_method_call(DBusAddress(_PATH, _SERVICE, _SERVICE), method, signature or None, arguments)
        return (await asyncio.wait_for(self._router.send_and_get_reply(call), _CALL_SECONDS)).body
