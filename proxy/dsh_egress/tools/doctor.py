"""`doctor`: tries the set-up on this machine, and says what to fix."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum

from dsh_egress.config.settings import Settings, is_inside_run
from dsh_egress.config.startup import Startup, load_startup
from dsh_egress.guard.judge import judge
from dsh_egress.guard.state import Tunnel
from dsh_egress.messages import UserError, explain
from dsh_egress.model import dsh
from dsh_egress.model.addresses import unwrapped
from dsh_egress.model.client import NOBODY
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused
from dsh_egress.net.authority import Authority
from dsh_egress.sandbox.environment import hidden_variables
from dsh_egress.server.proxy import Proxy
from dsh_egress.tools.self_test import self_test


class Grade(StrEnum):
    OK = "ok"
    NOTE = "note"
    FIX = "FIX"


type Finding = tuple[Grade, str]


def examine(settings: Settings, urls: list[Url]) -> Iterator[Finding]:
    """With no `urls` the model API is tried, and being offline is only a note."""
    if is_inside_run():
        yield Grade.FIX, "this is inside `dsh-egress run`; the user must run doctor outside"
        return
    try:
        startup = load_startup(settings, personal=True)
    except (UserError, OSError) as error:
        yield Grade.FIX, explain(error)
        return
    policy = startup.sources.policy
    yield Grade.OK, f"policy {policy.digest}: " + " + ".join(layer.file.name for layer in policy.layers)
    sources = sorted({secret.source for secret in startup.vault.tripwire.secrets})
    stores = startup.inventory.describe()
    stores["swapped"] += [f"${name}" for name in startup.secrets.variables]
    stores["hidden"] += [f"${name} ({store})" for name, store in hidden_variables(os.environ, startup).items()]
    for treatment, names in stores.items():
        grade = Grade.NOTE if treatment == "shown" and names else Grade.OK
        yield grade, f"{treatment}: {', '.join(dict.fromkeys(names)) or 'nothing'}"
    yield (
        Grade.OK if policy.tripwire else Grade.NOTE,
        "tripwire: " + (", ".join(sources) or ("no secrets found" if policy.tripwire else "off")),
    )
    yield from ((Grade.OK if passed else Grade.FIX, text) for passed, text in self_test(settings))
    if not shutil.which("dsh"):
        yield Grade.NOTE, "dsh is not on PATH"
    if sys.platform == "linux" and os.geteuid() == 0:
        yield Grade.NOTE, "as root, a confined command can still change system files; prefer an ordinary user"
    if parent := startup.parent:
        given = "names, so addresses go unchecked" if parent.resolves else "checked addresses"
        yield Grade.NOTE, f"parent proxy {parent.url.host.authority(parent.url.port)} is given {given}"
    for url in urls or [startup.setup.base_url or dsh.MODEL_API]:
        yield asyncio.run(_reach(startup, url, offline_is_fine=not urls))


async def _reach(startup: Startup, url: Url, offline_is_fine: bool) -> Finding:
    """Resolve, judge, connect and verify as the proxy would. No request is sent."""
    guard = Proxy(startup, Authority.generate()).guard
    state = guard.begin_tunnel(NOBODY, Tunnel(url.host, url.port))
    is_opaque = judge(guard.config.snapshot, state.request).opaque
    state.url = replace(url, tls=False) if is_opaque else url  # it may be SSH, or have a CA of its own
    name = url.host.authority(url.port)
    try:
        link = await guard.gate.connect(state)
    except Refused as refused:
        verdict = refused.verdict
        text = verdict.why + (f" Run: {verdict.remedy}" if verdict.remedy else "")
        if verdict.reason is Reason.DNS_FAILED:
            text += " If only a VPN's name server knows it, give --dns DOMAIN=SERVER."
        unreachable = verdict.reason in (Reason.DNS_FAILED, Reason.CONNECT_FAILED) and not startup.parent
        if unreachable and offline_is_fine:
            return Grade.NOTE, f"{text} That is expected offline."
        return Grade.FIX, text
    link.wire.close()
    address, addresses = link.address, state.request.addresses
    remarks = [f"{name} is reachable at {address}" if address else f"{name} is reachable"]
    if address and unwrapped(address) != address:
        remarks.append("through DNS64")
    elif addresses and all(one.version == 6 for one in addresses):
        remarks.append("IPv6 only")
    if address and address != next(one for one in addresses if one.version == address.version):
        remarks.append("its first address is dead, which slows each new connection")
    return Grade.OK, "; ".join(remarks)
