"""Carries one allowed request to its origin, and the response back."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from mitmproxy import http

from dsh_egress.engine.flow import Flow
from dsh_egress.engine.gate import Link, origin_of
from dsh_egress.engine.http1 import ClientPeer, OriginPeer, TooLarge
from dsh_egress.engine.inspection import too_large
from dsh_egress.engine.websocket import relay_websocket
from dsh_egress.engine.wire import Wire
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.secrets.identity import Body
from dsh_egress.secrets.restoration import Restorer
from dsh_egress.secrets.upload import SecretFound, UploadScanner

if TYPE_CHECKING:
    from dsh_egress.engine.proxy import Proxy

_SLICE = 256 * limits.KIB
_PAUSE_SECONDS = 0.05
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


class Exchange:
    def __init__(self, proxy: "Proxy", client: ClientPeer, flow: Flow, link: Link | None) -> None:
        """`link` is what this client used last. Afterwards it is what the client may use next."""
        self._proxy, self._addon, self._client, self._flow = proxy, proxy.addon, client, flow
        self.link = link
        self._held = 0
        self._scanner: UploadScanner | None = None
        self._upload: asyncio.Task[None] | None = None
        self._upload_error: Exception | None = None
        self._grace: asyncio.TimerHandle | None = None
        self._expects = flow.headers.get(b"expect", "").lower() == "100-continue"

    async def run(self, head: http.Request) -> None:
        try:
            response = await self._ask(head, await self._first_bytes())
            await self._answer(response)
        except Exception as error:
            # A refused upload shows first as a dead origin.
            error = self._upload_error or error
            if isinstance(error, SecretFound):
                error = self._addon.inspector.detected(error.secret, "body", self._flow.url)
            raise error from None
        finally:
            self._charge(0)
            self._client.wire.on_end = None
            if self._grace:
                self._grace.cancel()
            if self._upload:
                self._upload.cancel()
                await asyncio.wait([self._upload])
            if self.link and not self._flow.finished:
                self.link.peer.wire.abort()

    async def _first_bytes(self) -> Body:
        """The whole body if it must be held, else as much as is here. All of it has been checked."""
        client, flow, inspector = self._client, self._flow, self._addon.inspector
        data = client.take()
        if client.done and not data:
            return data
        if not data and inspector.must_hold(flow, data) is None:
            data = await self._read(limits.HELD_STALL_SECONDS)
        if inspector.must_hold(flow, data) is not False:
            body = await self._addon.request(flow, await self._hold(data))
            self._charge(len(body))  # decoded, it may be far larger
            return body
        self._scanner = self._addon.request_stream(flow)
        return await self._scanner.feed(data, client.done) if self._scanner else data

    async def _hold(self, data: bytes) -> Body:
        if self._client.done:
            return data
        body, declared = bytearray(data), int(self._flow.headers.get(b"content-length", 0))
        # A small body is charged as it arrives, so that promising one costs other clients nothing.
        promised = declared if declared > limits.SMALL_BODY_BYTES else 0
        while not self._client.done:
            self._charge(max(promised, len(body)))
            body += await self._read(limits.HELD_STALL_SECONDS)
        return body

    def _charge(self, size: int) -> None:
        """Count this many bytes as held for this request."""
        if size > limits.HELD_BODY_BYTES:
            raise too_large()
        room = limits.HELD_TOTAL_BYTES + limits.HELD_RESERVE_BYTES * (size <= limits.SMALL_BODY_BYTES)
        if size > self._held and self._proxy.held_bytes - self._held + size > room:
            raise Refused.because(Reason.LIMIT_EXCEEDED, "Too many large requests are under way; try again soon.")
        self._proxy.held_bytes += size - self._held
        self._held = size

    def _on_client_end(self, origin: Wire) -> None:
        """A client that has only closed its sending side may still want the answer, if that comes soon."""
        if self._flow.status is not None or self._client.wire.transport.is_closing():
            origin.abort()
        elif not self._grace:
            self._grace = asyncio.get_running_loop().call_later(limits.HEAD_SECONDS, origin.abort)

    async def _read(self, seconds: float) -> bytes:
        if self._expects:
            self._expects = False
            self._client.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await self._client.read(seconds)

    async def _ask(self, head: http.Request, body: Body) -> http.Response:
        flow, client = self._flow, self._client
        url, request = flow.described()
        repeatable = client.done
        fresh = False
        while True:
            origin, fresh = await self._connect(fresh)
            if client.wire.transport.is_closing():
                raise ConnectionResetError
            client.wire.on_end = partial(self._on_client_end, origin.wire)
            if client.wire.ended:
                client.wire.on_end()
            mark, flow.bytes_out = origin.wire.written, min(len(body), _SLICE)
            origin.send(self._addon.outgoing(flow, head), bytes(body[:_SLICE]), repeatable and len(body) <= _SLICE)
            if not repeatable or len(body) > _SLICE:
                self._upload = asyncio.create_task(self._send_rest(origin, body))
            try:
                return await origin.response(limits.STALL_SECONDS)
            except TimeoutError:
                why = f"{url.host.text} did not answer within {limits.STALL_SECONDS} s."
                raise Refused.because(Reason.CONNECT_FAILED, why, timed_out=True) from None
            except (Malformed, TooLarge):
                why = f"{url.host.text} did not answer in valid HTTP."
            except OSError:
                if client.wire.ended:
                    raise
                why = f"{url.host.text} closed the connection without answering."
                # An origin may close an idle connection just as we use it. We repeat only what is harmless.
                harmless = request.method in _SAFE_METHODS or origin.wire.never_received(mark)
                if not fresh and repeatable and harmless and not origin.answered:
                    origin.wire.abort()
                    if self._upload:
                        self._upload.cancel()
                    fresh = True
                    continue
            raise Refused.because(Reason.CONNECT_FAILED, why)

    async def _connect(self, fresh: bool) -> tuple[OriginPeer, bool]:
        proxy, flow = self._proxy, self._flow
        origin = origin_of(flow.described()[0])
        if self.link and (fresh or self.link.origin != origin or not proxy.gate.is_live(self.link)):
            self.link.peer.wire.close()
            self.link = None
        if not self.link and not fresh:
            self.link = proxy.spares.take(origin)
        if self.link:
            self._addon.judge(flow, (self.link.address,) if self.link.address else ())
        else:
            self.link, fresh = await proxy.gate.dial(await self._addon.server_connect(flow)), True
        flow.address = self.link.address
        if flow.to_model and origin.tls and not proxy.draining:
            proxy.spares.note_use(origin)
        return self.link.peer, fresh

    async def _send_rest(self, origin: OriginPeer, body: Body) -> None:
        client, scanner = self._client, self._scanner

        async def send(data: bytes, end: bool) -> None:
            origin.send(None, data, end)
            self._flow.bytes_out += len(data)
            await origin.wire.drain()

        try:
            for at in range(_SLICE, len(body), _SLICE):
                await send(bytes(body[at : at + _SLICE]), client.done and at + _SLICE >= len(body))
            while not client.done:
                pause = scanner is not None and scanner.holds_by_chance
                try:
                    data = await self._read(_PAUSE_SECONDS if pause else limits.STALL_SECONDS)
                except TimeoutError:
                    if not (scanner and pause):
                        raise
                    await send(scanner.release(), False)
                else:
                    await send(await scanner.feed(data, client.done) if scanner else data, client.done)
        except Exception as error:
            # An origin that stopped listening may still have answered, as with a 413.
            if not (isinstance(error, OSError) and origin.wire.ended):
                self._upload_error = error
                origin.wire.abort()

    async def _answer(self, response: http.Response) -> None:
        flow, client = self._flow, self._client
        assert self.link
        origin = self.link.peer
        if not self._upload or self._upload.done():
            self._charge(0)
        await self._addon.responseheaders(flow, response)
        if self._grace:
            self._grace.cancel()
        if self._proxy.draining and response.status_code != 101:
            response.headers["Connection"] = "close"
        try:
            data = origin.take()
        except (Malformed, OSError):
            raise Refused.because(Reason.CONNECT_FAILED, "The origin's response was broken or cut short.") from None
        flow.response, flow.status = response, response.status_code
        if flow.status == 101:
            client.send(response, b"", False)
            client.wire.on_end, client.closing = None, True
            check = partial(self._addon.websocket_message, flow) if self._addon.vault.tripwire else None
            await relay_websocket(flow, client.step_aside(), origin.step_aside(), check, self._charge)
            flow.finished = True
            return
        head: http.Response | None = response
        restorer = None
        if flow.markers and "content-encoding" not in response.headers:
            restorer = Restorer(flow.markers, "event-stream" in response.headers.get("content-type", ""))
            if response.headers.pop("content-length", None):
                response.headers["transfer-encoding"] = "chunked"
        while True:
            if restorer:
                data = (restorer.feed(data) if data else b"") + (restorer.feed(b"") if origin.done else b"")
            client.send(head, data, origin.done)
            flow.bytes_in += len(data)
            if origin.done:
                break
            await client.wire.drain()
            head, data = None, await origin.read(limits.STALL_SECONDS)
        if self._upload and not client.done:
            await self._upload  # the origin answered early, and may still be reading
            client.closing |= not client.done
        if self._upload_error:
            raise self._upload_error
        flow.finished = True
