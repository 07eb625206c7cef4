"""This user's live runs, through their control sockets, and the grants that outlive them."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsh_egress.config.grants import GrantStore
from dsh_egress.messages import UserError
from dsh_egress.sandbox.control_socket import NAME, short_path
from dsh_egress.sandbox.run_directory import RUNS

type Json = dict[str, Any]

_LOOK_SECONDS = 0.05
_ANSWER_SECONDS = 10
_LONGEST_LINE = 16 << 20


class Runs:
    def __init__(self, state_dir: Path) -> None:
        self._directory, self._store = state_dir / RUNS, GrantStore(state_dir)
        self.states: dict[Path, Json] = {}

    async def look(self) -> None:
        """Once, without counting as somebody to ask."""
        for directory in self._directories():
            with contextlib.suppress(OSError):
                self.states[directory] = await self.send(directory, {"do": "state"})

    async def attend(self, on_change: Callable[[], object], port: int | None = None) -> None:
        """Follow every run, until cancelled."""
        tasks: dict[Path, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                tasks = {directory: task for directory, task in tasks.items() if not task.done()}
                for directory in set(self._directories()) - tasks.keys():
                    tasks[directory] = group.create_task(self._follow(directory, on_change, port))
                await asyncio.sleep(_LOOK_SECONDS)

    def questions(self) -> list[Json]:
        """Oldest first."""
        found = [question | _who(state) for state in self.states.values() for question in state["questions"]]
        return sorted(found, key=lambda question: question["asked_at"])

    def grants(self) -> list[Json]:
        for_runs = [grant | _who(state) for state in self.states.values() for grant in state["grants"]]
        return [*map(asdict, self._store.read()), *for_runs]

    async def answer(self, question_id: str, scope: str | None, note: str = "") -> None:
        """No scope means no."""
        message = {"do": "grant" if scope else "reject", "id": question_id, "scope": scope, "note": note}
        for directory, state in self.states.items():
            if any(question["id"] == question_id for question in state["questions"]):
                await self.send(directory, message)
                return
        raise UserError(f"there is no open question {question_id}")

    async def revoke(self, grant_id: str) -> None:
        if not any(grant["id"] == grant_id for grant in self.grants()):
            raise UserError(f"there is no grant {grant_id}")
        self._store.remove(grant_id)
        for directory in list(self.states):
            with contextlib.suppress(OSError):
                await self.send(directory, {"do": "revoke", "id": grant_id})

    async def send(self, directory: Path, message: Json) -> Json:
        reader, writer = await _open(directory, message)
        with contextlib.closing(writer):
            if not (line := await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS)):
                raise ConnectionResetError("that run has ended")
        reply: Json = json.loads(line)
        if "error" in reply:
            raise UserError(reply["error"])
        return reply

    def _directories(self) -> list[Path]:
        return [socket.parent for socket in self._directory.glob(f"*/{NAME}")]

    async def _follow(self, directory: Path, on_change: Callable[[], object], port: int | None) -> None:
        with contextlib.suppress(OSError, ValueError):
            reader, writer = await _open(directory, {"do": "attend", "port": port})
            with contextlib.closing(writer):
                while line := await reader.readline():
                    self.states[directory] = json.loads(line)
                    on_change()
        if self.states.pop(directory, None):
            on_change()
        await asyncio.sleep(1)  # a crashed run leaves its socket until the next one starts


async def _open(directory: Path, message: Json) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with short_path(directory) as path:
        reader, writer = await asyncio.open_unix_connection(path, limit=_LONGEST_LINE)
    writer.write(json.dumps(message).encode() + b"\n")
    return reader, writer


def _who(state: Json) -> Json:
    return {name: state[name] for name in ("run", "project", "command")}
