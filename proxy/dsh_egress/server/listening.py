"""Opens a listening socket, and gives one up without resetting anyone.

Closing a listener resets the connections that the kernel has completed and we have not yet accepted. A load
balancer tries another replica after a refusal, but not after a reset. So new clients are turned away first,
the queue is emptied, and only then is the socket closed.
"""

import asyncio
import contextlib
import select
import socket
import sys
import time
from collections.abc import Iterable

from dsh_egress.config.settings import listen_address
from dsh_egress.messages import UserError, explain

BACKLOG = 4096
LAST_CALL_SECONDS = 0.4
"""For handshakes that are under way, and for a supervisor that was signalled together with its workers."""
_SO_BINDTOIFINDEX = 62  # missing from a Python that was built against old headers
_NO_INTERFACE = 2**31 - 1
TURNS_TO_ARRIVE = 8  # of the event loop, from accept() to our own code


def bind(text: str, flag: str) -> socket.socket:
    host, port = listen_address(text, flag)
    ipv6 = ":" in host.text
    try:
        family = socket.AF_INET6 if ipv6 else socket.AF_INET
        return socket.create_server((host.text, port), family=family, backlog=BACKLOG, dualstack_ipv6=host.text == "::")
    except OSError as error:
        raise UserError(f"cannot listen on {text}: {explain(error)}. Choose another address with {flag}.") from None


def turn_away(listener: socket.socket) -> None:
    """Tied to no interface, a listener refuses new clients and keeps its queue. It holds for every process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # before Linux 5.7 this takes a privilege
            listener.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_INTERFACE)


async def last_call(listeners: Iterable[socket.socket]) -> None:
    """Returns once the event loop has accepted all that is queued."""
    queues = select.poll()
    for listener in listeners:
        queues.register(listener.fileno(), select.POLLIN)
    await asyncio.sleep(LAST_CALL_SECONDS)
    deadline = time.monotonic() + 10 * LAST_CALL_SECONDS
    while queues.poll(0) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for _ in range(TURNS_TO_ARRIVE):
        await asyncio.sleep(0)
