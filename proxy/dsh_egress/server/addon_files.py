"""Ordinary mitmproxy addons in our host, from `--addon` and the policy's `addons`. They run before our checks."""

import asyncio
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mitmproxy import http

from dsh_egress import diagnostics
from dsh_egress.guard.refusal import refuse, verdict_for
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits

FLOW_HOOKS = ("http_connect", "requestheaders", "request", "responseheaders", "response", "error")
SUPPORTED = ("load", "configure", "running", "done", *FLOW_HOOKS)


class OtherAddons:
    def __init__(self, sources: Mapping[Path, bytes]) -> None:
        self._hooks: dict[str, list[Callable[..., Any]]] = {}
        for path, source in sources.items():
            try:
                self._load(path, source)
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"the addon {path} did not load: {type(error).__name__}: {explain(error)}") from None

    def __contains__(self, hook: str) -> bool:
        return hook in self._hooks

    async def run(self, hook: str, flow: http.HTTPFlow) -> None:
        """One that raises refuses the request."""
        for function in self._hooks.get(hook, ()):
            try:
                await _call(function, flow)
            except Exception as error:
                refuse(flow, verdict_for(error))
                return

    async def announce(self, hook: str) -> None:
        for function in self._hooks.get(hook, ()):
            try:
                await _call(function)
            except Exception as error:
                diagnostics.fault(error, f"an addon's `{hook}` failed")
                raise UserError(f"an addon's `{hook}` failed, so the proxy has stopped") from None

    def _load(self, path: Path, source: bytes) -> None:
        import mitmproxy.proxy.layers  # noqa: F401  (this defines the hooks)
        from mitmproxy import addonmanager, ctx, hooks, options
        from mitmproxy.proxy import server_hooks  # noqa: F401

        if not hasattr(ctx, "options"):
            ctx.options = options.Options()
        module = sys.modules[f"dsh_egress_addon_{path.stem}"] = types.ModuleType(f"dsh_egress_addon_{path.stem}")
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))  # the text that was read at start, and no cached bytecode
        found = list(_hooks_in(addonmanager.traverse([module]), list(hooks.all_hooks)))
        if not found:
            raise UserError(f"the addon {path} has no hook. An addon that is a class goes in a list named `addons`.")
        for name, _ in found:
            if name not in SUPPORTED:
                raise UserError(f"the addon {path} has the hook `{name}`; here only these run: {', '.join(SUPPORTED)}")
        for name, function in found:
            self._hooks.setdefault(name, []).append(function)
        loader = types.SimpleNamespace(add_option=ctx.options.add_option)
        for name, argument in (("load", lambda: loader), ("configure", lambda: set(ctx.options.keys()))):
            for function in [function for hook, function in found if hook == name]:
                function(argument())


def _hooks_in(addons: Iterator[object], names: list[str]) -> Iterator[tuple[str, Callable[..., Any]]]:
    for addon in addons:
        yield from ((name, getattr(addon, name)) for name in names if callable(getattr(addon, name, None)))


async def _call(function: Callable[..., Any], *arguments: object) -> None:
    if inspect.isawaitable(result := function(*arguments)):
        try:
            await asyncio.wait_for(result, limits.HOOK_SECONDS)
        except TimeoutError as error:
            raise RuntimeError(f"the hook took more than {limits.HOOK_SECONDS} s") from error
