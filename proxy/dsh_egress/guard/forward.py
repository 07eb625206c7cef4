"""Takes one checked request through the gate to its origin, as far as the head of the response."""

import asyncio
from collections.abc import AsyncIterator

from mitmproxy import http

from dsh_egress.guard.guard import Guard
from dsh_egress.guard.link import Link
from dsh_egress.guard.state import state_of
from dsh_egress.http.messages import head_size
from dsh_egress.http.stream import HeadTooLarge, OriginStream
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.policy.acts import READ_METHODS
from dsh_egress.turns import Turn

type Parts = AsyncIterator[tuple[bytes, bool]]
"""The checked parts of a body, each with whether it is the last."""

_SLICE = 256 * limits.KIB
_CONNECTION_LOGINS = (b"ntlm ", b"negotiate ")
_MOST_TRIES = 4
_SILENT_SECONDS, _SILENT_ROUND_TRIPS = 1, 4  # TCP has sent the request again by then, more than once


class _Stale(Exception):
    """The connection was dead before we used it."""


class Forward:
    def __init__(self, guard: Guard, flow: http.HTTPFlow, link: Link | None, keeps_spares: bool = False) -> None:
        """`link` is what this client used last. Afterwards it is what the client may use next."""
        self._guard, self._flow, self._state = guard, flow, state_of(flow)
        self.link = link
        self._keeps_spares = keeps_spares
        self._is_abandoned = False
        self._upload: asyncio.Task[None] | None = None
        self.upload_error: Exception | None = None

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def _is_safe(self) -> bool:
        """By its method, which nothing overrides."""
        request = self._state.request
        return request.method in READ_METHODS and request.act.size == 0 and not request.act.other_methods

    @property
    def _changes_nothing(self) -> bool:
        """Silence does not prove that a request was lost, so no other kind is ever sent again because of it."""
        return self._is_safe or self._state.request.act.is_read or self._state.to_model

    async def ask(self, body: bytes, rest: Parts | None = None) -> tuple[http.Response, OriginStream]:
        """`rest` is given if `body` is only the start. Such a request cannot be repeated."""
        may_use_idle = rest is None and (self._is_safe or (bool(body) and self._changes_nothing))
        gate, state = self._guard.gate, self._state
        for _ in range(_MOST_TRIES):
            last, self.link = self.link, None
            link = self.link = await self._guard.connect(self._flow, last, may_use_idle)
            if self._is_abandoned:
                raise ConnectionResetError
            if self._keeps_spares and state.to_model and state.url.tls:
                gate.spares.note_use(state.url.origin, state.client)
            link.is_logged_in |= state.headers.get(b"authorization", b"").lower().startswith(_CONNECTION_LOGINS)
            try:
                needs_proof = not (link.is_fresh or (self._is_safe and rest is None))
                if link.session and needs_proof and not await link.session.is_alive():
                    raise _Stale
                self._send(link, body, rest)
                return await self._response(link, rest is None), link.http
            except _Stale:
                await self._stop_upload()
                link.http.abort()
                if not link.http.was_turned_away:
                    gate.spares.discard(state.url.origin)
                    gate.pool.discard(state.client, state.url.origin)
                self.link, may_use_idle = None, False
            finally:
                link.is_fresh = link.has_waited = False
        raise Refused.because(Reason.CONNECT_FAILED, f"{state.url.host.text} keeps turning the request away.")

    def abandon(self) -> None:
        """Nobody wants the answer any more."""
        self._is_abandoned = True
        if self.link:
            self.link.http.abort()

    async def finish_upload(self) -> None:
        """An origin that has answered early may still be reading."""
        if self._upload:
            await self._upload
        if self.upload_error:
            raise self.upload_error

    async def close(self) -> None:
        await self._stop_upload()
        if (link := self.link) and (link.session or not link.is_reusable):
            link.release() if self._state.is_finished and link.http.done else link.http.abort()
            self.link = None

    def _send(self, link: Link, body: bytes, rest: Parts | None) -> None:
        head, is_all = self._guard.outgoing(self._flow), rest is None and len(body) <= _SLICE
        self._state.bytes_out = head_size(head) + min(len(body), _SLICE)
        if link.has_waited and body:
            # TCP acknowledges a second segment at once. So if nothing is acknowledged, nothing was acted on.
            link.http.send(head, b"", False)
            link.http.send(None, body[:_SLICE], is_all)
        else:
            link.http.send(head, body[:_SLICE], is_all)
        if not is_all or (link.session and body):  # HTTP/2 may have to wait for its window
            self._upload = asyncio.create_task(self._send_rest(link, body, rest))

    async def _response(self, link: Link, can_repeat: bool) -> http.Response:
        origin, name, is_safe = link.http, self._state.url.host.text, self._is_safe
        may_be_stale = can_repeat and not link.is_fresh and (is_safe or not link.session)
        try:
            if may_be_stale and self._changes_nothing and (response := await self._prompt_response(link)):
                return response
            return await origin.response(limits.STALL_SECONDS)
        except TimeoutError:
            why = f"{name} did not answer within {limits.STALL_SECONDS} s."
            raise Refused.because(Reason.CONNECT_FAILED, why, timed_out=True) from None
        except (Malformed, HeadTooLarge):
            raise Refused.because(Reason.CONNECT_FAILED, f"{name} did not answer in valid HTTP.") from None
        except OSError:
            if self.upload_error:  # a refused upload shows first as a dead origin
                raise self.upload_error from None
            if self._is_abandoned:
                raise
            # A reset carries no acknowledgement, so it proves nothing of a request that went in one segment.
            was_unseen = origin.was_never_received and (link.has_waited or link.wire.error is None)
            if (can_repeat and origin.was_turned_away) or (
                may_be_stale and not origin.answered and (is_safe or was_unseen)
            ):
                raise _Stale from None
            raise Refused.because(Reason.CONNECT_FAILED, f"{name} closed the connection without answering.") from None

    async def _prompt_response(self, link: Link) -> http.Response | None:
        """A NAT or firewall that has forgotten a connection drops its packets, and says nothing."""
        waited = 0
        while True:
            try:
                return await link.http.response(_SILENT_SECONDS)
            except TimeoutError:
                waited += _SILENT_SECONDS
            if not link.http.was_never_received:
                return None
            if waited >= _SILENT_ROUND_TRIPS * link.wire.round_trip_seconds():
                raise _Stale

    async def _send_rest(self, link: Link, body: bytes, rest: Parts | None) -> None:
        async def send(data: bytes, end: bool) -> None:
            link.http.send(None, data, end)
            self._state.bytes_out += len(data)
            await link.http.drain()

        try:
            await link.http.drain()
            turn = Turn()  # `drain` does not wait while the origin keeps up
            for at in range(_SLICE, len(body), _SLICE):
                await turn.before(_SLICE)
                await send(body[at : at + _SLICE], rest is None and at + _SLICE >= len(body))
            if rest:
                async for data, end in rest:
                    await send(data, end)
        except Exception as error:
            # An origin that stopped listening may still have answered, as with a 413.
            if not (isinstance(error, OSError) and link.http.has_ended):
                self.upload_error = error
                link.http.abort()

    async def _stop_upload(self) -> None:
        if upload := self._upload:
            self._upload = None
            upload.cancel()
            await asyncio.wait([upload])


def origin_fault() -> Refused:
    return Refused.because(Reason.CONNECT_FAILED, "The origin's response was broken or cut short.")
