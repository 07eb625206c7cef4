"""Puts the checks into a running mitmproxy, for the life of the process.

mitmproxy unloads a script that is deleted or broken, and lets an addon halt the chain. Neither may skip a check.
Three of its functions are replaced, here and nowhere else.
"""

import asyncio
import os
from typing import Any, NoReturn, cast

from mitmproxy import ctx, http
from mitmproxy.proxy import commands, events, server
from mitmproxy.proxy.layers import http as layers

from dsh_egress import diagnostics
from dsh_egress.config.settings import load_settings
from dsh_egress.config.startup import load_startup
from dsh_egress.guard.check import Check
from dsh_egress.guard.guard import HOOKS
from dsh_egress.guard.refusal import refuse, verdict_for
from dsh_egress.guard.state import has_state
from dsh_egress.messages import UserError, explain, say
from dsh_egress.mitm import options
from dsh_egress.mitm.addon import NAME, Egress, First, note_checked, was_checked
from dsh_egress.mitm.stream import GatedStream
from dsh_egress.mitm.waiting import EgressWaitHook
from dsh_egress.mitm.websocket import OpenBridge
from dsh_egress.model.client import Client
from dsh_egress.net.kept_authority import KeptAuthority
from dsh_egress.net.roots import CERTIFICATE_FILE
from dsh_egress.server.proxy import Proxy

_tasks: set[asyncio.Future[None]] = set()


def install(checks: tuple[type[Check], ...]) -> None:
    """Safe to call again when the script is reloaded."""
    if ctx.master.addons.get(NAME):
        return
    try:
        _install(checks)
    except Exception as error:
        _stop(error)


def _install(checks: tuple[type[Check], ...]) -> None:
    if why := options.objection():
        raise UserError(why)
    settings = load_settings({})
    diagnostics.configure(settings.log_level, as_json=False)
    startup = load_startup(settings)
    for path in startup.addon_files:
        if str(path) not in map(os.path.abspath, ctx.options.scripts):
            raise UserError(f"the policy or DSH_EGRESS_ADDON names the addon {path}: give it to mitmproxy with -s too")
    proxy = Proxy(startup, KeptAuthority(settings.state_dir, settings.ca_cert, settings.ca_key), checks=checks)
    egress, manager = Egress(proxy), ctx.master.addons
    _replace_functions(egress)
    # The master's own addons, and not the script's, so that they outlive it.
    manager.chain = [manager.register(First(proxy, egress.sessions)), *manager.chain, manager.register(egress)]
    reloading = asyncio.ensure_future(proxy.keep_current())
    reloading.add_done_callback(lambda task: task.cancelled() or _stop(cast(Exception, task.exception())))
    _tasks.add(reloading)
    say(f"policy {startup.sources.policy.digest}; clients must trust {settings.state_dir / CERTIFICATE_FILE}")


def _replace_functions(egress: Egress) -> None:
    async def hook_task(handler: server.ConnectionHandler, hook: commands.StartHook) -> None:
        if isinstance(hook, EgressWaitHook):
            await hook.run(handler)
            return
        subject = hook.args()[0]
        must_check = hook.name in HOOKS and isinstance(subject, http.HTTPFlow) and has_state(subject)
        if must_check:
            note_checked(subject, False)
        await handler.handle_hook(hook)
        if must_check and not was_checked(subject):
            try:
                await ctx.master.addons.invoke_addon(egress, hook)
            except Exception as error:
                refuse(subject, verdict_for(error))
        if hook.blocking:
            await handler.server_event(events.HookCompleted(hook))

    async def open_connection(handler: server.ConnectionHandler, command: commands.OpenConnection) -> None:
        if isinstance(command, OpenBridge):
            await command.bridge.serve(handler, command)
        else:
            await handler.server_event(events.OpenConnectionCompleted(command, "only dsh-egress's gate may connect"))

    def make_stream(layer: layers.HttpLayer, stream_id: int) -> Any:
        """Only a replayed flow gets here: our own layer has its own."""
        stream = layer.streams[stream_id] = GatedStream(
            layer.context.fork(), stream_id, egress.new_session(Client("replay"))
        )
        return layer.event_to_child(stream, events.Start())

    cast(Any, server.ConnectionHandler).hook_task = hook_task
    cast(Any, server.ConnectionHandler).open_connection = open_connection
    cast(Any, layers.HttpLayer).make_stream = make_stream


def _stop(error: Exception) -> NoReturn:
    say(explain(error))
    os._exit(2)  # mitmproxy would log anything gentler, and go on forwarding
