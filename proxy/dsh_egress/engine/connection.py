"""One client connection: admit it, find out what it carries, and see each request to its record."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Awaitable
from dataclasses import replace
from ipaddress import ip_address
from typing import TYPE_CHECKING, cast

from dsh_egress.engine import describe
from dsh_egress.engine.authority import ClientTls
from dsh_egress.engine.exchange import Exchange
from dsh_egress.engine.flow import Flow, Tunnel
from dsh_egress.engine.gate import Link, out_of_descriptors
from dsh_egress.engine.http1 import ClientPeer, TooLarge
from dsh_egress.engine.refusal import http_refusal, ssh_refusal
from dsh_egress.engine.relay import copy, relay
from dsh_egress.engine.sniff import Carries, offers_only_http2, server_name, sniff
from dsh_egress.engine.wire import Wire
from dsh_egress.messages import locate, say
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Reason, Refused, refusal
from dsh_egress.policy.schema import WEB_PORTS
from dsh_egress.tools.explain import unreadable

if TYPE_CHECKING:
    from dsh_egress.engine.proxy import Proxy

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_LINGER_IDLE_SECONDS = 2


class Connection:
    def __init__(self, proxy: "Proxy", wire: Wire, tunnel: Tunnel | None) -> None:
        """`tunnel` is given when the client dialled a stand-in address, and sends no CONNECT."""
        self._proxy, self._addon, self.wire, self._tunnel = proxy, proxy.addon, wire, tunnel
        self._address = ip_address((wire.transport.get_extra_info("peername") or ("::",))[0])
        self._name = str(self._address)
        self._link: Link | None = None
        self._revoked: Refused | None = None
        self._speaks = Carries.HTTP
        """How a refusal can be put to the client now."""
        self.flow: Flow | None = None
        """What is under way and not yet recorded."""
        self.task = asyncio.create_task(self._serve())

    def recheck(self) -> None:
        """After a change of policy: end what is now refused."""
        flow = self.flow
        if not (flow and flow.request and flow.verdict.allowed):
            return
        was_opaque = flow.verdict.opaque
        with contextlib.suppress(Refused):
            self._addon.judge(flow)
        if was_opaque and flow.verdict.allowed and not flow.verdict.opaque:
            flow.verdict = refusal(Reason.PROTOCOL_NOT_ALLOWED, "The policy no longer allows this tunnel.")
        if not flow.verdict.allowed:
            self._revoked = Refused(flow.verdict)
            self.task.cancel()

    async def _serve(self) -> None:
        try:
            await self.guarded(self._converse())
        except OSError:
            pass
        finally:
            if self.flow and self.flow.status is not None and not self.flow.finished:
                self._cut(self.flow)
            self.wire.close()
            if self._link:
                self._link.peer.wire.close()
            self._record()

    async def guarded(self, work: Awaitable[None]) -> None:
        """The one place where a refusal, or any other exception, becomes the answer."""
        try:
            await work
            return
        except Exception as error:
            refused = self._as_refusal(error)
        except asyncio.CancelledError:
            if not self._revoked or self.task.uncancel():
                raise
            refused = self._revoked
        flow = self.flow or self._begin()
        if refused is None or flow.status is not None:
            flow.verdict = refused.verdict if refused else flow.verdict
            return
        flow.verdict, flow.finished = refused.verdict, True
        answer = ssh_refusal(refused.verdict) if self._speaks is Carries.SSH else b""
        if self._speaks is Carries.HTTP:
            flow.response = http_refusal(refused)
            flow.status = flow.response.status_code
            answer = ClientPeer.whole(flow.response, flow.head)
        self._record()
        self.wire.write(answer)
        await self._linger()

    def _as_refusal(self, error: Exception) -> Refused | None:
        """None when a peer went away, which leaves nobody to tell."""
        started = self.flow is not None and self.flow.status is not None
        if isinstance(error, Refused):
            return error
        if refused := out_of_descriptors(error):
            return refused
        if started and isinstance(error, Malformed | TooLarge | OSError):
            return None
        if isinstance(error, Malformed):
            return Refused(unreadable(error))
        if isinstance(error, TooLarge):
            return Refused.because(Reason.LIMIT_EXCEEDED, f"The headers are over {limits.HEAD_BYTES >> 10} KiB.")
        if isinstance(error, TimeoutError):
            return Refused.because(Reason.LIMIT_EXCEEDED, "The client took too long to send its request.")
        if isinstance(error, OSError) and (self.wire.ended or self.wire.transport.is_closing()):
            return None
        say(f"{locate(error)}; the request was refused")
        return Refused.because(Reason.INTERNAL_ERROR, "The proxy failed while checking this request.")

    def _cut(self, flow: Flow) -> None:
        """A response that ends only by closing would look whole unless the connection is reset."""
        headers = flow.response.headers if flow.response else ()
        if "content-length" not in headers and "transfer-encoding" not in headers:
            self.wire.abort()

    async def _linger(self) -> None:
        """Closing on unread data resets the connection, and the client would lose the refusal."""
        self.wire.close_writing()
        deadline = time.monotonic() + limits.LINGER_SECONDS
        with self._proxy.idling(self):
            while time.monotonic() < deadline and await self.wire.read(_LINGER_IDLE_SECONDS):
                pass

    def _begin(self) -> Flow:
        self.flow = Flow(self._name)
        return self.flow

    def _record(self) -> None:
        flow, self.flow = self.flow, None
        if flow and (flow.request or flow.finished):
            self._proxy.record(flow)

    async def _converse(self) -> None:
        self._proxy.admit(self._address)
        if not self._tunnel:
            await self._requests()
        if self._tunnel and await self._open(self._tunnel):
            await self._requests()

    async def _requests(self) -> None:
        """Until the connection ends, or a CONNECT turns it into a tunnel."""
        client = ClientPeer(self.wire)
        while not client.closing and (client.has_request or await self._next_request()):
            flow = self._begin()
            head = flow.head = await client.request()
            if not self._tunnel:
                flow.client = self._name = self._proxy.clients.identify(self._address, head)
                if head.data.method == b"CONNECT":
                    self._tunnel = describe.tunnel_of(head)
                    client.step_aside().write(_ESTABLISHED)
                    return
            self._addon.requestheaders(flow, head, self._tunnel)
            self._proxy.require_audit()
            exchange = Exchange(self._proxy, client, flow, self._link)
            try:
                await exchange.run(head)
            finally:
                self._link = exchange.link
            self._record()
            await self.wire.drain()
        if not client.done:
            await self._linger()

    async def _next_request(self) -> bool:
        with self._proxy.idling(self), contextlib.suppress(TimeoutError):
            deadline = time.monotonic() + limits.IDLE_SECONDS
            while data := await self.wire.read(deadline - time.monotonic()):
                if data := data.lstrip(b"\r\n"):
                    self.wire.unread(data)
                    return True
        return False

    async def _open(self, tunnel: Tunnel) -> bool:
        """Whether HTTP follows. A refusal waits for it, so that the client can read why."""
        flow, self._speaks = self._begin(), Carries.OTHER
        try:
            self._addon.http_connect(flow, tunnel)
            if flow.verdict.opaque:
                await self._relay(flow, tunnel)
                return False
        except Refused as refused:
            # The policy is asked again for each request, as it may change. Other refusals stand.
            tunnel.refusal = None if refused.verdict is flow.verdict and not flow.verdict.address else refused.verdict
            flow.verdict = refused.verdict
        if flow.verdict.allowed:
            self.flow = None  # an unused CONNECT is no request, and DSH opens many
        carries, why = await self._look_inside(flow, tunnel)
        if carries is Carries.HTTP:
            self.flow, self._speaks = None, Carries.HTTP
            return True
        if carries is Carries.NOTHING and (flow.verdict.allowed or tunnel.port in WEB_PORTS):
            flow.finished = True
            return False
        self.flow, self._speaks = flow, carries
        raise Refused(tunnel.refusal or self._addon.not_http(flow, why))

    async def _look_inside(self, flow: Flow, tunnel: Tunnel) -> tuple[Carries, str]:
        name, seconds = tunnel.host.authority(tunnel.port), limits.IDLE_SECONDS
        if tunnel.port not in WEB_PORTS and not flow.verdict.allowed:
            seconds = limits.SILENT_SECONDS
        with self._proxy.idling(self):
            try:
                carries, hello = await sniff(self.wire, seconds)
                if carries is Carries.TLS:
                    tls = await self.wire.start_tls(self._proxy.authority.context_for(tunnel.host))
                    tunnel.tls, tunnel.server_name = True, cast(ClientTls, tls).server_name
                    if tls.selected_alpn_protocol() is None and offers_only_http2(hello):
                        return Carries.OTHER, f"The client of {name} speaks only HTTP/2, as gRPC does."
                    carries, _ = await sniff(self.wire, seconds)
            except ssl.SSLEOFError:
                carries = Carries.NOTHING
            except ssl.SSLError:
                return (Carries.OTHER, f"The client of {name} refused our TLS: it may pin its CA, as kubectl does.")
            except (TimeoutError, ConnectionError):
                carries = Carries.NOTHING
        return carries, f"{name} is spoken to in something other than HTTP."

    async def _relay(self, flow: Flow, tunnel: Tunnel) -> None:
        self._proxy.require_audit()
        link = await self._proxy.gate.dial(await self._addon.server_connect(flow))
        origin = link.peer.wire
        flow.address = link.address
        greeting = asyncio.create_task(copy(origin, self.wire, flow.count_in))  # some servers speak first
        greeting.add_done_callback(self._end_if_failed)
        try:
            if not flow.verdict.opaque:  # an address rule needs to see the requests after all
                raise Refused(replace(self._addon.not_http(flow, "A rule needs to inspect this host."), remedy=""))
            name = await server_name(self.wire)
            if name is not None and not (
                describe.names_host(name, tunnel.host) if name else tunnel.host.address or tunnel.host.is_localhost
            ):
                raise describe.mismatch(tunnel.host, "TLS server name")
            greeting.cancel()
            flow.status = 200
            await relay(self.wire, origin, flow.count_out, flow.count_in)
            flow.finished = True
        finally:
            greeting.cancel()
            origin.close()

    def _end_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self.wire.abort()
