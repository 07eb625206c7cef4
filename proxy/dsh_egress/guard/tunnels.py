"""CONNECT. A tunnel is either relayed unread, by a rule, or opened so that each request inside is judged.

A refused CONNECT is accepted all the same, with nothing looked up or dialled, so that the client can read why.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from dataclasses import replace

from dsh_egress.guard import judge, targets
from dsh_egress.guard.guard import Guard
from dsh_egress.guard.link import Link
from dsh_egress.guard.refusal import verdict_for
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.http.stream import HeadTooLarge
from dsh_egress.model import limits
from dsh_egress.model.client import Client
from dsh_egress.model.verdict import Refused, Verdict
from dsh_egress.net.relay import copy, relay
from dsh_egress.net.tls import read_hello, starts_like_tls
from dsh_egress.net.wire import Wire
from dsh_egress.policy.schema import WEB_PORTS

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
OTHER_PROTOCOL = "{} is spoken to in something other than HTTP."
ONLY_HTTP2 = "The client of {} speaks only HTTP/2, as gRPC does, and that is inspected only by `run` and `serve`."
PINS_ITS_CA = "The client of {} refused our TLS: it may pin its CA, as kubectl does."


async def connect_if_opaque(guard: Guard, state: FlowState, tunnel: Tunnel) -> Link | None:
    """None if the tunnel is to be inspected. `state.verdict` is then what the policy says of its host."""
    try:
        guard.gate.judge(state)
    except Exception as error:
        state.verdict = verdict_for(error)
        return None  # each request is judged by itself, since the policy may change
    if not state.verdict.opaque:
        return None
    try:
        link = await _connect(guard, state)
    except Exception as error:
        tunnel.refusal = state.verdict = verdict_for(error)
        return None
    if state.verdict.opaque:
        return link
    link.wire.close()  # a rule for its address needs to see the requests after all
    return None


async def _connect(guard: Guard, state: FlowState) -> Link:
    def attempt() -> Awaitable[Link]:
        guard.require_audit()
        return guard.gate.connect(state)

    return await guard.approvals.until_answered(state, attempt)


async def record_closed_port(guard: Guard, client: Client, tunnel: Tunnel) -> None:
    """For a connection that was refused before it could speak. The question stays for a retry."""
    state = guard.begin_tunnel(client, tunnel)
    state.is_finished = state.client_has_ended = True
    state.verdict = refuse_uninspected(guard, state, tunnel, OTHER_PROTOCOL)
    if not state.verdict.remedy and not (plain := judge.judge(guard.config.snapshot, state.request)).allowed:
        state.verdict = plain  # a model API is always inspected
    elif "--no-inspect" in state.verdict.remedy:
        state.verdict = replace(state.verdict, why=f"{state.verdict.why} If it speaks HTTP, leave out --no-inspect.")
    with contextlib.suppress(Refused):
        await guard.approvals.ask(state, state.verdict, offers_once=False)
    guard.finish(state)


async def relay_opaque(state: FlowState, tunnel: Tunnel, client: Wire, link: Link) -> None:
    origin = link.wire

    def revoke() -> None:
        client.abort()
        relaying.cancel()

    relaying = asyncio.ensure_future(_relay(state, tunnel, client, origin))
    state.revoke = revoke
    try:
        if state.is_refused:
            revoke()
        await asyncio.wait([relaying])
        if not relaying.cancelled():
            relaying.result()
    finally:
        relaying.cancel()
        origin.close()


async def _relay(state: FlowState, tunnel: Tunnel, client: Wire, origin: Wire) -> None:
    def end_if_failed(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            client.abort()

    greeting = asyncio.create_task(copy(origin, client, state.count_in))  # some servers speak first
    greeting.add_done_callback(end_if_failed)
    try:
        await _check_server_name(client, tunnel)
        greeting.cancel()
        state.status = 200
        await relay(client, origin, state.count_out, state.count_in)
        state.is_finished = True
    except OSError:
        client.abort()
    finally:
        greeting.cancel()


def seconds_to_speak(state: FlowState) -> float:
    """On other ports, a refused client that stays silent is waiting for a greeting that will not come."""
    return limits.IDLE_SECONDS if state.verdict.allowed or state.request.port in WEB_PORTS else limits.SILENT_SECONDS


def end_unused(guard: Guard, state: FlowState, tunnel: Tunnel) -> None:
    """The client sent nothing. DSH opens many such tunnels, so only a refused one is recorded."""
    if state.verdict.allowed:
        guard.forget(state)
        return
    if tunnel.port not in WEB_PORTS:
        state.verdict = refuse_uninspected(guard, state, tunnel, OTHER_PROTOCOL)
    state.is_finished = True
    guard.finish(state)


def refuse_uninspected(guard: Guard, state: FlowState, tunnel: Tunnel, what: str) -> Verdict:
    """`what` is one of the sentences above."""
    if tunnel.refusal:
        return tunnel.refusal
    sentence = what.format(tunnel.host.authority(tunnel.port))
    verdict = judge.judge_uninspected(guard.config.snapshot, state.request, sentence)
    return (
        replace(verdict, remedy="") if state.address else verdict
    )  # it has the rule, and an address rule overrides it


async def _check_server_name(client: Wire, tunnel: Tunnel) -> None:
    """If the client speaks TLS, it must name the host that was judged. Its bytes stay unread."""
    data = await client.read(limits.TUNNEL_IDLE_SECONDS)
    deadline = time.monotonic() + limits.HEAD_SECONDS
    if data and starts_like_tls(data):
        try:
            while (hello := read_hello(data)) is None:
                if len(data) > limits.HEAD_BYTES:
                    raise HeadTooLarge
                if not (more := await client.read(deadline - time.monotonic())):
                    raise ValueError("the hello is cut short")
                data += more
        except ValueError:
            raise targets.mismatch(tunnel.host, "TLS server name") from None
        has_no_name = tunnel.host.address is not None or tunnel.host.is_localhost
        if not (targets.names_host(hello.server_name, tunnel.host) if hello.server_name else has_no_name):
            raise targets.mismatch(tunnel.host, "TLS server name")
    client.unread(data)
