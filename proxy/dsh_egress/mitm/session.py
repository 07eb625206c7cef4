"""What we keep for one of mitmproxy's client connections."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from dsh_egress.guard.guard import Guard
from dsh_egress.guard.link import Link
from dsh_egress.guard.state import FlowState, Tunnel
from dsh_egress.model.client import Client


@dataclass(eq=False)
class Session:
    guard: Guard
    client: Client
    buffers_responses: Callable[[], bool]
    transport: asyncio.Transport | None = None
    """The client's. A replayed flow has none."""
    tunnel: Tunnel | None = None
    link: Link | None = None
    under_way: set[FlowState] = field(default_factory=set)

    def close(self) -> None:
        for state in list(self.under_way):
            if state.revoke:
                state.revoke()
            self.finish(state)
        if self.link:
            self.guard.gate.pool.keep(self.client, self.link)
            self.link = None

    def finish(self, state: FlowState) -> None:
        self.under_way.discard(state)
        self.guard.finish(state)

    def forget(self, state: FlowState) -> None:
        self.under_way.discard(state)
        self.guard.forget(state)
