"""The addons that stand around our checks in mitmproxy's chain: `First`, every other addon, and then `Egress`."""

import asyncio
import time
from functools import lru_cache
from ipaddress import ip_address
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mitmproxy import connection, ctx, exceptions, hooks, http, tls
from mitmproxy.proxy import layer
from OpenSSL import SSL

from dsh_egress.guard.body import in_thread
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.state import has_state, state_of
from dsh_egress.mitm import options, scrub
from dsh_egress.mitm.layers import GatedHttpLayer
from dsh_egress.mitm.session import Session
from dsh_egress.model.client import Client
from dsh_egress.model.host import Host
from dsh_egress.net.authority import Authority, leaf_host
from dsh_egress.server.listening import last_call, turn_away
from dsh_egress.server.proxy import Proxy
from dsh_egress.turns import SLICE

NAME = "dsh-egress"
_LAST_HOOK = "_dsh_egress_last_hook"


class Egress:
    """mitmproxy runs an addon's own hook, and then those of its `addons`, in order."""

    name = NAME

    def __init__(self, proxy: Proxy) -> None:
        self._proxy, self._guard = proxy, proxy.guard
        self.sessions: dict[str, Session] = {}
        self.addons = [*proxy.guard.checks, _AfterChecks(proxy.guard)]

    def configure(self, updated: set[str]) -> None:
        if why := options.objection():
            raise exceptions.OptionsError(why)

    def next_layer(self, data: layer.NextLayer) -> None:
        client = data.context.client
        ports = {address[1] for address in ctx.master.addons.get("proxyserver").listen_addrs()}
        ports.add(getattr(ctx.options, "web_port", 0))
        if ports != self._proxy.config.snapshot.machine.own_ports:
            self._proxy.config.set_own_ports(frozenset(ports))
        name = client.peername[0]
        session = self.sessions[client.id] = self.new_session(Client(name, address=ip_address(name)))
        handler = ctx.master.addons.get("proxyserver").connections[client.id]
        session.transport = handler.transports[client].writer.transport
        self._guard.metrics.set_connections(len(self.sessions))
        data.context.layers.clear()
        data.layer = GatedHttpLayer(data.context, session)

    def new_session(self, client: Client) -> Session:
        return Session(self._guard, client, options.buffers_responses)

    def client_disconnected(self, client: connection.Client) -> None:
        if session := self.sessions.pop(client.id, None):
            session.close()

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        if await _resumed(flow):
            self._guard.yields_to_another_addon(flow)
            self._guard.describe(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if await _resumed(flow):
            await self._guard.check_edits(flow)

    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        await _resumed(flow)

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        await _resumed(flow)

    async def done(self) -> None:
        """mitmproxy would cut live streams."""
        instances = ctx.master.addons.get("proxyserver").servers
        listeners = [sock for each in instances for made in getattr(each, "_servers", ()) for sock in made.sockets]
        for listener in listeners:
            turn_away(listener)
        await last_call(listeners)
        deadline = time.monotonic() + self._proxy.startup.settings.drain_seconds
        while self._guard.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for session in list(self.sessions.values()):
            session.close()
        self._guard.audit.finish()


class _AfterChecks:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if has_state(flow):
            self._guard.seal(flow)
            note_checked(flow, True)

    request = requestheaders

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        note_checked(flow, True)

    websocket_message = responseheaders


def note_checked(flow: http.HTTPFlow, is_checked: bool) -> None:
    flow.__dict__[_LAST_HOOK] = is_checked


def was_checked(flow: http.HTTPFlow) -> bool:
    """Whether the last hook got as far as the end of our checks."""
    return bool(flow.__dict__.get(_LAST_HOOK))


async def _resumed(flow: http.HTTPFlow) -> bool:
    """Waits while the user holds the flow, so that their edits are checked. False for one read from a file."""
    if has_state(flow) and flow.intercepted:
        await ctx.master.addons.trigger_event(hooks.UpdateHook([flow]))
        await flow.wait_for_resume()
    return has_state(flow)


class First:
    name = f"{NAME}-first"

    def __init__(self, proxy: Proxy, sessions: dict[str, Session]) -> None:
        self._proxy, self._sessions = proxy, sessions

    def tls_start_client(self, data: tls.TlsData) -> None:
        """With a leaf from our CA. mitmproxy's own share the CA's key, and it may log the session's keys."""
        if tunnel := self._sessions[data.context.client.id].tunnel:
            day = int(time.time() // 86400)
            host = leaf_host(tunnel.host, data.context.client.sni)
            data.ssl_conn = SSL.Connection(_server_context(self._proxy.authority, host, day))
            data.ssl_conn.set_accept_state()

    async def response(self, flow: http.HTTPFlow) -> None:
        if not has_state(flow):
            return
        tripwire, response = self._proxy.config.snapshot.vault.tripwire, flow.response

        def clean() -> None:
            scrub.scrub_request(flow.request, tripwire)
            if response and state_of(flow).status is not None:  # the client has it already
                scrub.scrub_message(response, tripwire)

        parts = [part for part in (flow.request, response) if part and part.raw_content]
        size = sum(len(part.raw_content or b"") for part in parts)
        if size > SLICE or any("content-encoding" in part.headers for part in parts):
            await in_thread(size, clean)
        else:
            clean()

    error = response

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        scrub.scrub_websocket(flow, self._proxy.config.snapshot.vault.tripwire)


@lru_cache(maxsize=256)
def _server_context(authority: Authority, host: Host, _day: int) -> SSL.Context:
    chain, key = authority.leaf_for(host)
    leaf, *intermediates = x509.load_pem_x509_certificates(chain)
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.use_certificate(leaf)
    for certificate in intermediates:
        context.add_extra_chain_cert(certificate)
    context.use_privatekey(cast(ec.EllipticCurvePrivateKey, load_pem_private_key(key, None)))
    context.set_alpn_select_callback(
        lambda _, offers: b"http/1.1" if b"http/1.1" in offers else cast(bytes, SSL.NO_OVERLAPPING_PROTOCOLS)
    )
    return context
