"""A run's side of its control socket. Each line is a JSON object.

    {"do": "state"}                        answered with the run, its questions, its grants and its budget
    {"do": "attend", "port": 123}          the same, again at each change; somebody is there to be asked
    {"do": "grant", "id": "", "scope": ""}     {"do": "reject", "id": "", "note": ""}     {"do": "revoke", "id": ""}
    {"do": "publish", "port": 8080, "inside": 3000}

A failure is answered with {"error": "..."}.
"""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from dsh_egress.messages import UserError, explain
from dsh_egress.sandbox.answers import Answers
from dsh_egress.sandbox.control_socket import is_the_user
from dsh_egress.server.proxy import Proxy

type Publish = Callable[[int, int], Awaitable[None]]

_REFRESH_SECONDS = 1  # for the budget, which changes with every read
_GATHER_SECONDS = 0.02


class Control:
    def __init__(self, proxy: Proxy, answers: Answers, about: Mapping[str, object], publish: Publish | None) -> None:
        self._proxy, self._answers, self._about, self._publish = proxy, answers, about, publish
        self._attending: set[asyncio.Event] = set()
        proxy.guard.approvals.on_change.append(self._wake)

    @property
    def is_attended(self) -> bool:
        return bool(self._attending)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, LookupError, asyncio.CancelledError):
            if not is_the_user(writer.get_extra_info("socket")):
                return
            message = json.loads(await reader.readline())
            if message["do"] == "attend":
                await self._attend(reader, writer, message.get("port"))
                return
            try:
                await self._do(message)
                _write(writer, self._state())
            except (UserError, OSError) as error:
                _write(writer, {"error": explain(error)})

    async def _do(self, message: dict[str, Any]) -> None:
        match message["do"]:
            case "grant":
                await self._answers.grant(message["id"], message["scope"])
            case "reject":
                self._answers.reject(message["id"], message["note"])
            case "revoke":
                await self._answers.revoke(message["id"])
            case "publish" if self._publish:
                await self._publish(message["port"], message["inside"])
            case "publish":
                raise UserError("this command shares the host's network, so its ports need no publishing")

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int | None) -> None:
        if port:  # no rule may lead the agent to the console
            config = self._proxy.config
            config.set_own_ports(config.snapshot.machine.own_ports | {port})
        changed, gone = asyncio.Event(), asyncio.ensure_future(reader.read())
        gone.add_done_callback(lambda _: changed.set())
        self._attending.add(changed)
        try:
            last = None
            while not gone.done():
                changed.clear()
                if (state := self._state()) != last:
                    _write(writer, last := state)
                    await writer.drain()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _REFRESH_SECONDS)
                await asyncio.sleep(0 if gone.done() else _GATHER_SECONDS)
        finally:
            self._attending.discard(changed)
            gone.cancel()

    def _state(self) -> dict[str, object]:
        return {**self._about, **self._answers.state()}

    def _wake(self) -> None:
        for changed in self._attending:
            changed.set()


def _write(writer: asyncio.StreamWriter, message: Mapping[str, object]) -> None:
    writer.write(json.dumps(message).encode() + b"\n")
