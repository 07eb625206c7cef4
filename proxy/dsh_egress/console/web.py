"""The console's server. It uses no cookie, since a browser shares those between ports."""

import asyncio
import contextlib
import json
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from dsh_egress.audit.report import STYLE
from dsh_egress.console.access import Address, is_this_user
from dsh_egress.console.feed import Feed
from dsh_egress.console.runs import Json, Runs
from dsh_egress.messages import UserError, explain

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HERE = Path(__file__).parent
_FILES = {
    "/": (_HERE / "page.html", "text/html"),
    "/page.js": (_HERE / "page.js", "text/javascript"),
    "/page.css": (_HERE / "page.css", "text/css"),
    "/shared.css": (STYLE, "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_FEED_SECONDS = 0.3
_MOST_ROWS = 5000


class Console:
    def __init__(self, address: Address, runs: Runs, feed: Feed) -> None:
        self._address, self._runs, self._feed = address, runs, feed
        self._pages: set[asyncio.Event] = set()

    async def serve(self, listener: socket.socket) -> None:
        @web.middleware
        async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._admit(request, handler)

        app = web.Application(middlewares=[admit])
        app.add_routes([web.get(path, self._file) for path in _FILES])
        app.add_routes([web.get("/api/state", self._states), web.get("/api/records", self._records)])
        app.add_routes([web.post("/api/answer", self._answer), web.post("/api/revoke", self._revoke)])
        app.on_response_prepare.append(self._add_headers)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        self._feed.start()
        await self._runs.attend(self._wake, self._address.port)

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        here, headers = f"127.0.0.1:{self._address.port}", request.headers
        if headers.get("Host") != here or headers.get("Origin", f"http://{here}") != f"http://{here}":
            raise web.HTTPForbidden(text="This is for the console's own page.")
        if request.path not in _FILES:
            given, expected = headers.get("Authorization", ""), f"Bearer {self._address.token}"
            _, peer_port = request.get_extra_info("peername")
            has_token = secrets.compare_digest(given.encode(errors="replace"), expected.encode())
            if not (has_token and is_this_user(peer_port, self._address.port)):
                raise web.HTTPForbidden(text="Open the address that `dsh-egress console` prints.")
        try:
            return await handler(request)
        except (UserError, OSError) as error:
            raise web.HTTPConflict(text=explain(error)) from None
        except (ValueError, LookupError, TypeError):
            raise web.HTTPBadRequest from None

    async def _add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def _file(self, request: web.Request) -> web.Response:
        path, kind = _FILES[request.path]
        return web.Response(text=path.read_text("utf-8"), content_type=kind)

    async def _states(self, request: web.Request) -> web.StreamResponse:
        """A line of JSON at each change."""
        response, changed, last = (
            web.StreamResponse(headers={"Content-Type": "application/x-ndjson"}),
            asyncio.Event(),
            None,
        )
        await response.prepare(request)
        self._pages.add(changed)
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    changed.clear()
                    if (state := self._state()) != last:
                        await response.write(json.dumps(last := state).encode() + b"\n")
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), _FEED_SECONDS)
        finally:
            self._pages.discard(changed)
        return response

    def _state(self) -> Json:
        runs = [
            {name: state[name] for name in ("run", "project", "command", "budget")}
            for state in self._runs.states.values()
        ]
        try:
            grants, problem = self._runs.grants(), self._feed.problem
        except (UserError, OSError) as error:
            grants, problem = [], explain(error)
        return {
            "questions": self._runs.questions(),
            "grants": grants,
            "runs": runs,
            "records": self._feed.count,
            "problem": problem,
        }

    async def _records(self, request: web.Request) -> web.Response:
        words, verdict, run = (request.query.get(name, "") for name in ("words", "verdict", "run"))
        limit = min(int(request.query.get("limit", 100)), _MOST_ROWS)
        return web.json_response(await asyncio.to_thread(self._feed.find, words, verdict, run, limit))

    async def _answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        await self._runs.answer(body["id"], body["scope"], str(body.get("note", "")))
        return web.json_response({})

    async def _revoke(self, request: web.Request) -> web.Response:
        await self._runs.revoke((await request.json())["id"])
        self._wake()
        return web.json_response({})

    def _wake(self) -> None:
        for changed in self._pages:
            changed.set()
