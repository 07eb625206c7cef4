"""`watch`: refusals as they happen, and one question at a time, each answered with a key."""

import asyncio
import contextlib
import os
import termios
import threading
import time
import tty
from datetime import UTC, datetime
from pathlib import Path

from dsh_egress.audit.reader import Reader
from dsh_egress.console.runs import Json, Runs
from dsh_egress.messages import UserError, explain, plain_ascii, printable

_KEYS = {b"y": "once", b"r": "run", b"p": "project", b"a": "always"}
_LABELS = {"once": "[y] once", "run": "[r] this run", "project": "[p] this project", "always": "[a] always"}
_TOO_SOON_SECONDS = 0.4  # a key that comes sooner was meant for the question before


class Watch:
    def __init__(self, runs: Runs, log: Path) -> None:
        self._runs, self._log = runs, log
        self._events: asyncio.Queue[bytes | str | None] = asyncio.Queue()
        """Keys, lines about refusals, and None for a change."""
        self._question: Json | None = None
        self._shown_at = 0.0

    async def run(self) -> None:
        if not os.isatty(0):
            raise UserError("`watch` needs a terminal. For a script, use `dsh-egress approvals`.")
        loop, before = asyncio.get_running_loop(), tty.setcbreak(0)
        loop.add_reader(0, lambda: self._events.put_nowait(os.read(0, 1024)))
        threading.Thread(target=self._follow_log, args=[loop], daemon=True).start()
        attending = asyncio.create_task(self._runs.attend(lambda: self._events.put_nowait(None)))
        print("Watching all your runs. Press q to stop.", flush=True)
        try:
            await self._react()
        finally:
            attending.cancel()
            termios.tcsetattr(0, termios.TCSAFLUSH, before)

    async def _react(self) -> None:
        held_back: list[str] = []
        while (event := await self._events.get()) not in (b"q", b"", b"\x04"):
            if any(state["terminal"] == os.ttyname(0) for state in self._runs.states.values()):
                raise UserError("a confined command shares this terminal, and could answer. Use another.")
            if isinstance(event, str):
                held_back = [*held_back[-50:], event]
            elif event and self._question and time.monotonic() - self._shown_at > _TOO_SOON_SECONDS:
                await self._answer(self._question, event)
            questions = self._runs.questions()
            if self._question and self._question["id"] not in [question["id"] for question in questions]:
                self._question = None
            while held_back and not self._question:  # nothing may push a question off the screen
                print(held_back.pop(0), flush=True)
            if questions and not self._question:
                self._show(questions[0])

    def _show(self, question: Json) -> None:
        self._question, self._shown_at = question, time.monotonic()
        logins = f"with {', '.join(question['credentials'])}" if question["credentials"] else ""
        details = [question["detail"], logins, f"{question['command']} in {question['project']}", question["why"]]
        if len(question["scopes"]) > 1:
            details.append(f"r, p and a add the rule {question['rule']}")
        keys = [*(_LABELS[scope] for scope in question["scopes"]), "[n] no", "[N] no, with a note"]
        lines = [
            f"The agent wants to {question['action']}",
            *(f"  {text}" for text in details if text),
            "  " + "  ".join(keys),
        ]
        print("\a\n" + "\n".join(map(printable, lines)), flush=True)

    async def _answer(self, question: Json, key: bytes) -> None:
        scope = _KEYS.get(key)
        if scope not in question["scopes"] and key not in (b"n", b"N"):
            return
        try:
            await self._runs.answer(question["id"], scope, _read_note() if key == b"N" else "")
            print(f"  allowed: {scope}" if scope else "  refused", flush=True)
        except (UserError, OSError) as error:
            print(printable(f"  {explain(error)}"), flush=True)

    def _follow_log(self, loop: asyncio.AbstractEventLoop) -> None:
        since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}"
        while not self._log.exists():
            time.sleep(0.2)
        with contextlib.suppress(UserError, OSError, RuntimeError):
            for record in Reader(self._log).records(follow=True):
                if record.verdict == "deny" and record.time >= since:
                    line = plain_ascii(f"refused {record.destination} ({record.reason}): {record.message}")
                    loop.call_soon_threadsafe(self._events.put_nowait, line)


def _read_note() -> str:
    keys = termios.tcgetattr(0)
    lines = list(keys)
    lines[tty.LFLAG] |= termios.ECHO | termios.ICANON
    termios.tcsetattr(0, termios.TCSANOW, lines)
    try:
        return input("  note for the model: ")
    finally:
        termios.tcsetattr(0, termios.TCSANOW, keys)
