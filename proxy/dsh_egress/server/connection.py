"""One client connection: admit it, find out what it carries, and hand each request to an exchange."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Awaitable
from functools import lru_cache
from ipaddress import ip_address
from typing import cast

from mitmproxy import connection, http

from dsh_egress.guard import targets, tunnels
from dsh_egress.guard.link import Link
from dsh_egress.guard.refusal import ssh_refusal, verdict_for
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.http.http1 import ClientConnection
from dsh_egress.http.sniff import Carries, classify
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.verdict import Refused
from dsh_egress.net.authority import HTTP1_FIRST, HTTP2_FIRST, ClientTls
from dsh_egress.net.wire import Wire
from dsh_egress.server.addon_files import OtherAddons
from dsh_egress.server.exchange import Exchange
from dsh_egress.server.occupancy import Occupancy
from dsh_egress.server.proxy import Proxy
from dsh_egress.server.streams import Streams

_LINGER_IDLE_SECONDS = 2
_address_of = lru_cache(maxsize=1024)(ip_address)
_NO_SERVER = connection.Server(address=None)


class Connection:
    def __init__(
        self, proxy: Proxy, addons: OtherAddons, occupancy: Occupancy, wire: Wire, tunnel: Tunnel | None
    ) -> None:
        """`tunnel` is given when the client dialled a fake address, and sends no CONNECT."""
        self._guard, self._authority, self._addons, self._occupancy = proxy.guard, proxy.authority, addons, occupancy
        self._wire, self._tunnel = wire, tunnel
        peer, local = wire.transport.get_extra_info("peername"), wire.transport.get_extra_info("sockname")
        self._peer = connection.Client(peername=peer, sockname=local, timestamp_start=time.time())
        self._client = Client(peer[0], address=_address_of(peer[0]))
        self._link: Link | None = None
        self.task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            with contextlib.suppress(OSError):
                await self._converse()
        finally:
            self._wire.close()
            self._give_back_link()

    def _give_back_link(self) -> None:
        if link := self._link:
            self._link = None
            self._guard.gate.pool.keep(self._client, link)

    async def _converse(self) -> None:
        client = ClientConnection(self._wire)
        try:
            self._occupancy.require_room()
            self._guard.config.snapshot.clients.admit(_address_of(self._peer.peername[0]))
            if not self._tunnel:
                await self._requests(client)
            carries = await self._open(self._tunnel) if self._tunnel else None
            if carries is Carries.HTTP:
                await self._requests(client := ClientConnection(self._wire))
            elif carries is Carries.HTTP2 and self._tunnel:
                streams = Streams(
                    self._guard, self._addons, self._occupancy, self._client, self._tunnel, self._new_flow
                )
                await streams.serve(self._wire, self.task)
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, TimeoutError):
                raise
            response = self._guard.refuse_unread(self._client, error)
            client.send(response, response.raw_content or b"", True)
            await self._linger()

    async def _requests(self, client: ClientConnection) -> None:
        """Until the connection ends, or a CONNECT turns it into a tunnel."""
        while client.done and not client.closing and await self._while_idle(self._request_begins()):
            flow = self._new_flow()
            request = flow.request = await client.next_request()
            if not self._tunnel and (clients := self._guard.config.snapshot.clients).logins is not None:
                login = request.headers.get("proxy-authorization", "").encode()
                if (identified := await clients.identify(self._client, login)) != self._client:
                    self._give_back_link()
                self._client = identified
            targets.aim(request, self._tunnel)
            exchange = Exchange(self._guard, self._addons, self._occupancy, client, flow, self._link)
            if request.data.method == b"CONNECT" and not self._tunnel:
                if await exchange.admit_tunnel(self._client):
                    self._tunnel = targets.tunnel_of(request)
                    client.switch_protocols().write(tunnels.ESTABLISHED)
                    return
                break
            self._link = None
            self._link = await exchange.run(self._client, self._tunnel)
            await self._wire.drain()
        if client.closing or not client.done:
            await self._linger()

    def _new_flow(self) -> http.HTTPFlow:
        return http.HTTPFlow(self._peer, _NO_SERVER, live=True)

    async def _request_begins(self) -> bool:
        deadline = time.monotonic() + limits.IDLE_SECONDS
        with contextlib.suppress(TimeoutError):
            while data := await self._wire.read(deadline - time.monotonic()):
                if data := data.lstrip(b"\r\n"):
                    self._wire.unread(data)
                    return True
        return False

    async def _while_idle[Result](self, work: Awaitable[Result]) -> Result:
        self._occupancy.set_idle(self.task)
        try:
            return await work
        finally:
            self._occupancy.set_busy(self.task)

    async def _linger(self) -> None:
        """Closing on unread data resets the connection, and the client would lose the answer."""
        self._wire.close_writing()
        deadline = time.monotonic() + limits.LINGER_SECONDS
        with contextlib.suppress(TimeoutError):
            while await self._while_idle(self._wire.read(_LINGER_IDLE_SECONDS)):
                if time.monotonic() > deadline:
                    return

    async def _open(self, tunnel: Tunnel) -> Carries | None:
        """The version of HTTP that follows, if any does."""
        guard = self._guard
        state = guard.begin_tunnel(self._client, tunnel)
        try:
            if link := await tunnels.connect_if_opaque(guard, state, tunnel):
                await tunnels.relay_opaque(state, tunnel, self._wire, link)
                return None
            carries, what = await self._while_idle(self._look_inside(state, tunnel))
            if carries in (Carries.HTTP, Carries.HTTP2):
                guard.forget(state)
                return carries
            if carries is Carries.NOTHING:
                tunnels.end_unused(guard, state, tunnel)
                return None
            if link := await self._connect_with_consent(state, tunnel, what):
                await tunnels.relay_opaque(state, tunnel, self._wire, link)
                return None
            state.is_finished = True
            if carries is Carries.SSH:
                self._wire.write(ssh_refusal(state.verdict))
        except asyncio.CancelledError:
            if state.verdict.allowed and state.status is None:
                guard.forget(state)
            raise
        except Exception as error:
            state.verdict, state.is_finished = verdict_for(error), True
        finally:
            guard.finish(state)
        await self._linger()
        return None

    async def _connect_with_consent(self, state: FlowState, tunnel: Tunnel, what: str) -> Link | None:
        """For what is not HTTP. Once we have answered its TLS it cannot wait, but the question stays for a retry."""
        guard = self._guard
        verdict = tunnels.refuse_uninspected(guard, state, tunnel, what)
        state.client_has_ended = self._wire.ended or self._wire.tls is not None
        self._wire.on_end = state.note_client_end
        try:
            while verdict.wish and not tunnel.refusal:
                await guard.approvals.ask(state, verdict)
                if state.client_has_ended:
                    break
                if link := await tunnels.connect_if_opaque(guard, state, tunnel):
                    return link
                verdict = tunnels.refuse_uninspected(guard, state, tunnel, what)
        except Refused as refused:
            verdict = refused.verdict
        finally:
            self._wire.on_end = None
        state.verdict = verdict
        return None

    async def _look_inside(self, state: FlowState, tunnel: Tunnel) -> tuple[Carries, str]:
        seconds = tunnels.seconds_to_speak(state)
        try:
            carries = await self._sniff(seconds)
            if carries is Carries.TLS:
                # Many tools print only the phrase of a refusal's status line, and HTTP/2 has none.
                protocols = HTTP2_FIRST if state.verdict.allowed else HTTP1_FIRST
                tls = await self._wire.start_tls(self._authority.context_for(tunnel.host, protocols))
                tunnel.tls, tunnel.server_name = True, cast(ClientTls, tls).server_name
                carries = await self._sniff(seconds)
        except (ssl.SSLEOFError, TimeoutError, ConnectionError):
            carries = Carries.NOTHING
        except ssl.SSLError:
            return Carries.OTHER, tunnels.PINS_ITS_CA
        return carries, tunnels.OTHER_PROTOCOL

    async def _sniff(self, seconds: float) -> Carries:
        """The bytes stay unread."""
        wire = self._wire
        data = await wire.read(seconds)
        deadline = time.monotonic() + limits.HEAD_SECONDS
        while (carries := classify(data, wire.ended)) is None:
            data += await wire.read(deadline - time.monotonic())
        wire.unread(data)
        return carries
