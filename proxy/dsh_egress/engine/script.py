"""The addon inside stock mitmdump or mitmweb.

mitmproxy lets traffic through when a hook raises or a script is unloaded, and its options can switch
checks off. So this takes over each connection that mitmproxy accepts, for the life of the process, and
closes mitmproxy's own way out. Finished flows are shown to the other addons, which cannot change them.
"""

import asyncio
import os
from typing import Any, NoReturn, cast

from mitmproxy import connection, ctx, flow, http
from mitmproxy.proxy import events, mode_servers, mode_specs, server
from mitmproxy.proxy.layers import http as layers

from dsh_egress.audit.metrics import Metrics
from dsh_egress.config.settings import CERTIFICATE_FILE, load_settings
from dsh_egress.engine.authority import Authority
from dsh_egress.engine.clients import Clients
from dsh_egress.engine.flow import Flow
from dsh_egress.engine.listening import last_call, turn_away
from dsh_egress.engine.proxy import Proxy
from dsh_egress.engine.startup import load_startup
from dsh_egress.engine.wire import Wire
from dsh_egress.messages import UserError, explain, say
from dsh_egress.model.record import Record

NAME = "dsh-egress"


class EgressAddon:
    name = NAME

    def __init__(self) -> None:
        settings = load_settings({})
        modes = [mode_specs.ProxyMode.parse(mode) for mode in ctx.options.mode]
        if not all(isinstance(mode, mode_specs.RegularMode) for mode in modes):
            raise UserError("only mitmproxy's regular mode is supported; for a parent, set DSH_EGRESS_PARENT_PROXY")
        startup = load_startup(settings)
        authority = Authority.kept_in(settings.state_dir, settings.ca_cert, settings.ca_key)
        # mitmproxy listens everywhere by default. Clients beyond loopback are refused unless they are allowed.
        clients = Clients(settings.allow_client, settings.clients_file)
        self.proxy = Proxy(startup, authority, clients, Metrics())
        self.proxy.on_record.append(self._show)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._drain_seconds = settings.drain_seconds
        self._keeper = asyncio.ensure_future(self.proxy.keep_current())
        self._keeper.add_done_callback(lambda task: task.cancelled() or _stop(cast(Exception, task.exception())))
        say(f"policy {startup.sources.policy.digest}; clients must trust {settings.state_dir / CERTIFICATE_FILE}")

    async def done(self) -> None:
        self.proxy.draining = True
        instances = ctx.master.addons.get("proxyserver").servers
        listeners = [sock for each in instances for made in getattr(each, "_servers", ()) for sock in made.sockets]
        for listener in listeners:
            turn_away(listener)
        await last_call(listeners)
        await instances.update([])
        await self.proxy.drain(self._drain_seconds)

    async def take_over(self, handler: server.ConnectionHandler) -> None:
        io = handler.transports[handler.client]
        reader, writer = cast(Any, io.reader), cast(Any, io.writer)
        if not isinstance(handler.client.proxy_mode, mode_specs.RegularMode):
            writer.close()
            return
        listeners = {address[1] for address in ctx.master.addons.get("proxyserver").listen_addrs()}
        self.proxy.addon.own_ports(frozenset(listeners | {getattr(ctx.options, "web_port", 0)}))
        wire = Wire()
        writer.transport.set_protocol(wire)
        wire.connection_made(writer.transport)
        wire.unread(bytes(reader._buffer))
        await asyncio.wait([self.proxy.accept(wire).task])

    def _show(self, ours: Flow, record: Record) -> None:
        if not (ours.head and ours.url):
            return
        parts = [ours.head.data.method, ours.url.host.text.encode(), ours.head.data.path, bytes(ours.head.headers)]
        if self.proxy.addon.vault.tripwire.secret_in(b" ".join(parts)):
            return
        client = connection.Client(peername=(ours.client, 0), sockname=("", 0), timestamp_start=ours.started)
        shown = http.HTTPFlow(client, connection.Server(address=(ours.url.host.text, ours.url.port)))
        shown.request, shown.response = ours.head, ours.response
        data = shown.request.data
        data.host, data.port, data.scheme = (ours.url.host.text, ours.url.port, b"https" if ours.url.tls else b"http")
        shown.comment = record.message or ""
        if record.aborted or not ours.response:
            shown.error = flow.Error("aborted")
        task = asyncio.ensure_future(_announce(shown))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _announce(shown: http.HTTPFlow) -> None:
    """The fewest events that list, print and save a flow. Each one visits some forty addons."""
    await ctx.master.addons.trigger_event(layers.HttpRequestHeadersHook(shown))
    await ctx.master.addons.trigger_event((layers.HttpErrorHook if shown.error else layers.HttpResponseHook)(shown))


async def _never_dial(handler: server.ConnectionHandler, command: Any) -> None:
    """What is left for mitmproxy to dial is a replayed flow, which would go round the gate."""
    await handler.server_event(events.OpenConnectionCompleted(command, "dsh-egress does not let flows be replayed"))


def _stop(error: Exception) -> NoReturn:
    say(explain(error))
    os._exit(2)  # mitmproxy would log anything gentler, and go on forwarding


def install() -> None:
    """Safe to call again when the script is reloaded."""
    if ctx.master.addons.get(NAME):
        return
    try:
        addon = EgressAddon()
        ctx.master.addons.add(addon)  # the master's own, so that it outlives the script
    except Exception as error:
        _stop(error)

    async def take_over(handler: server.ConnectionHandler) -> None:
        await addon.take_over(handler)

    cast(Any, mode_servers.ProxyConnectionHandler).handle_client = take_over
    cast(Any, server.ConnectionHandler).open_connection = _never_dial
