"""One request in our host, from its head to its record: other addons, our checks, the gate, and the response."""

import asyncio
import contextlib
from collections.abc import Awaitable

from mitmproxy import flow as flows
from mitmproxy import http

from dsh_egress.guard.forward import Forward, Parts, origin_fault
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.holding import read_response, read_whole
from dsh_egress.guard.link import Link
from dsh_egress.guard.refusal import grpc_status, refuse, verdict_for
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.guard.websockets import relay_messages
from dsh_egress.http.bodies import through
from dsh_egress.http.grpc import is_grpc
from dsh_egress.http.messages import Fields, by_name, is_event_stream, state_length
from dsh_egress.http.stream import ClientStream, OriginStream
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Refused
from dsh_egress.secrets.upload import Scanner
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.occupancy import Occupancy
from dsh_egress.turns import SLICE, Turn

_PAUSE_SECONDS = 0.05
_SMALL_BYTES = 64 * limits.KIB


class Exchange:
    _state: FlowState
    _forward: Forward

    def __init__(
        self,
        guard: Guard,
        addons: OtherAddons,
        occupancy: Occupancy,
        client: ClientStream,
        flow: http.HTTPFlow,
        link: Link | None,
    ) -> None:
        self._guard, self._addons, self._occupancy, self._client, self._flow = guard, addons, occupancy, client, flow
        self._link = link
        self._is_revoked = self._is_answered = False
        self._grace: asyncio.TimerHandle | None = None

    async def admit_tunnel(self, client: Client) -> bool:
        """For a CONNECT. Only another addon refuses one outright."""
        if "http_connect" not in self._addons:
            return True
        state = self._state = self._guard.begin(self._flow, client)
        await self._addons.run("http_connect", self._flow)
        self._guard.describe(self._flow)
        if not self._guard.yields_to_another_addon(self._flow):
            self._guard.forget(state)
            return True
        self._send_refusal()
        return False

    async def run(self, client: Client, tunnel: Tunnel | None, streams: int = 0) -> Link | None:
        """Returns the connection to the origin, if the client's next request may use it.

        `streams` is the most that an HTTP/2 client has had open at once.
        """
        state = self._state = self._guard.begin(self._flow, client, tunnel)
        if streams:
            # A client that speaks HTTP/2 in the clear knows that the origin does.
            is_clear = tunnel is not None and not tunnel.tls
            headers = by_name(self._flow.request.data.headers.fields)
            state.is_http2, state.needs_http2 = True, is_clear or is_grpc(headers)
            # For one request at a time, HTTP/1 takes less CPU.
            state.prefers_http2 = state.needs_http2 or streams > 1 or b"trailers" in headers.get(b"te", b"")
        self._forward = Forward(self._guard, self._flow, self._link, not self._occupancy.is_draining)
        try:
            await self._see_through()
        except BaseException:
            if link := self._forward.link:
                link.release()
            raise
        return self._forward.link

    async def _see_through(self) -> None:
        state = self._state
        try:
            await self._unless_revoked(self._carry())
        except Exception as error:
            self._fail(self._forward.upload_error or error)
        finally:
            self._client.on_end(None)
            if self._grace:
                self._grace.cancel()
            if state.is_refused and state.status is None:
                self._send_refusal()
            elif state.is_refused and not state.is_finished and state.is_grpc:
                self._client.send(None, b"", True, grpc_status(state.verdict))
            elif not state.is_finished:
                self._client.cut()
            self._guard.finish(state)
            await self._forward.close()
        if not state.is_finished and "error" in self._addons:
            self._flow.error = self._flow.error or flows.Error(state.verdict.why or "the connection ended")
            await self._addons.run("error", self._flow)

    async def _unless_revoked(self, work: Awaitable[None]) -> None:
        task = asyncio.current_task()
        if task is None:
            raise RuntimeError("a stream needs a task")

        def revoke() -> None:
            self._is_revoked = task.cancel()

        self._state.revoke = revoke
        try:
            await work
        except asyncio.CancelledError:
            if not self._is_revoked or task.uncancel():
                raise
            raise Refused(self._state.verdict) from None
        finally:
            self._state.revoke = None

    def _fail(self, error: Exception) -> None:
        has_begun = self._state.status is not None
        peer_has_gone = isinstance(error, OSError) and not isinstance(error, TimeoutError)
        if not (peer_has_gone or (has_begun and isinstance(error, Malformed | TimeoutError))):
            refuse(self._flow, verdict_for(error))

    def _send_refusal(self) -> None:
        """Ours, or another addon's answer. The record is written first."""
        state, response = self._state, self._flow.response
        if response is None or self._flow.error:
            self._guard.finish(state)
            self._client.abort()
            return
        state.status, state.is_finished = response.status_code, True
        self._guard.finish(state)
        response.headers["Connection"] = "close"
        state_length(response, self._flow.request)
        self._client.send(response, response.raw_content or b"", True)

    async def _carry(self) -> None:
        flow, state, guard, addons = self._flow, self._state, self._guard, self._addons
        self._client.on_end(state.note_client_end)
        flow.request.stream = "request" not in addons
        if "requestheaders" in addons:
            await addons.run("requestheaders", flow)
        await guard.check_head(flow)
        if state.is_refused:
            return
        body, rest = self._client.take(), None
        if not self._client.done and state.is_http2:
            body = await self._small_body(body)
        if self._client.done or flow.request.stream is not True:
            body = await self._whole_body(body)
        else:
            scanner = state.scan_upload() if state.scan_upload else None
            body, rest = await scanner.feed(body, False) if scanner else body, self._upload(scanner)
        if state.is_refused:
            return
        self._client.on_end(self._on_client_end)
        flow.response, origin = await self._forward.ask(body, rest)
        if not self._forward.is_uploading:
            guard.hold(state, 0)
        await self._answer(origin)

    async def _small_body(self, start: bytes) -> bytes:
        """It comes in frames of its own, just after the head. With all of it here, a kept connection may carry it."""
        with contextlib.suppress(TimeoutError):
            if 0 < (self._state.request.act.size or 0) <= _SMALL_BYTES and b"expect" not in self._state.headers:
                async with asyncio.timeout(_PAUSE_SECONDS):
                    while not self._client.done:
                        start += await self._client.read(_PAUSE_SECONDS)
        return start

    async def _whole_body(self, start: bytes) -> bytes:
        request, state = self._flow.request, self._state
        if not self._client.done:
            self._continue()
            declared = int(state.headers.get(b"content-length", 0))
            start = await read_whole(self._guard, state, self._client, start, limits.HELD_STALL_SECONDS, declared)
        request.data.content = through(request.stream, start, True)
        if "request" in self._addons:
            await self._addons.run("request", self._flow)
        await self._guard.check_body(self._flow)
        body = request.data.content or b""
        self._guard.hold(state, len(body))  # decoded, it may be far larger
        return body

    async def _upload(self, scanner: Scanner | None) -> Parts:
        client = self._client
        self._continue()
        is_last = False  # under HTTP/2, `client.done` can change during any wait
        while not is_last:
            may_pause = scanner is not None and scanner.holds_by_chance
            try:
                data = await client.read(_PAUSE_SECONDS if may_pause else limits.STALL_SECONDS)
            except TimeoutError:
                if scanner and may_pause:
                    yield scanner.release(), False
                elif self._is_answered or self._state.status is None:  # an answer under way has its own deadline
                    raise
            else:
                is_last = client.done
                yield await scanner.feed(data, is_last) if scanner else data, is_last

    def _continue(self) -> None:
        if self._state.headers.get(b"expect", b"").lower() == b"100-continue" and self._state.status is None:
            self._client.send_continue()

    def _on_client_end(self) -> None:
        """A client that has only closed its sending side may still want the answer, if that comes soon."""
        self._state.note_client_end()
        if self._is_answered:  # the origin may still be reading what the client has sent
            return
        if self._state.status is not None or self._client.is_gone:
            self._forward.abandon()
        elif not self._grace:
            self._grace = asyncio.get_running_loop().call_later(limits.HEAD_SECONDS, self._forward.abandon)

    async def _answer(self, origin: OriginStream) -> None:
        flow, state, origins = self._flow, self._state, self._flow.response
        if "responseheaders" in self._addons:
            await self._addons.run("responseheaders", flow)
        await self._guard.run_hooks("responseheaders", flow)
        if self._grace:
            self._grace.cancel()
        if state.is_refused or flow.error or not (response := flow.response):
            self._guard.yields_to_another_addon(flow)
            return
        if response.data.status_code == 101:
            state.status = 101
            self._client.send(response, b"", False)
            await relay_messages(self._guard, flow, self._client.switch_protocols(), origin.switch_protocols())
            return
        if self._occupancy.is_draining:
            response.headers["Connection"] = "close"
        try:
            data = origin.take()
        except (Malformed, OSError):
            raise origin_fault() from None
        if response is not origins and response.raw_content is not None:
            await self._answer_whole()
        elif "response" in self._addons and not _must_stream(response):
            response.data.content = await read_response(self._guard, state, origin, data)
            await self._answer_whole(origin.trailers)
        else:
            await self._stream(response, origin, data)

    async def _answer_whole(self, trailers: Fields = ()) -> None:
        flow, state = self._flow, self._state
        await self._addons.run("response", flow)
        if state.is_refused or flow.error or not (response := flow.response):
            self._guard.yields_to_another_addon(flow)
            return
        state_length(response, flow.request)
        state.status, body, turn = response.status_code, response.raw_content or b"", Turn()
        for at in range(0, max(1, len(body)), SLICE):
            if at:
                await self._client.drain()
                await turn.before(SLICE)
            self._client.send(None if at else response, body[at : at + SLICE], at + SLICE >= len(body), trailers)
            state.bytes_in = min(len(body), at + SLICE)
        await self._finish(response)

    async def _stream(self, response: http.Response, origin: OriginStream, data: bytes) -> None:
        client, state = self._client, self._state
        state.status = response.data.status_code
        head: http.Response | None = response
        while True:
            data = through(response.stream, data, origin.done)
            client.send(head, data, origin.done, origin.trailers)
            state.bytes_in += len(data)
            if origin.done:
                break
            await client.drain()
            head, data = None, await origin.read(limits.STALL_SECONDS)
        await self._finish(response)
        if "response" in self._addons:
            await self._addons.run("response", self._flow)

    async def _finish(self, response: http.Response) -> None:
        """A gRPC call is over once it has its status, and an origin that has said no may have stopped reading."""
        self._is_answered = True
        if not self._state.is_grpc and (response.data.status_code < 300 or not self._client.done):
            await self._forward.finish_upload()
        self._state.is_finished = True


def _must_stream(response: http.Response) -> bool:
    return bool(response.stream) or is_event_stream(response) or is_grpc(by_name(response.data.headers.fields))
