"""The proxy in one process: its connections, its records, and its policy kept current."""

import asyncio
import contextlib
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from functools import cache

from dsh_egress.audit.log import AuditLog
from dsh_egress.audit.metrics import Metrics
from dsh_egress.engine.addon import Egress
from dsh_egress.engine.authority import Authority
from dsh_egress.engine.clients import Clients
from dsh_egress.engine.connection import Connection
from dsh_egress.engine.flow import Flow, Tunnel
from dsh_egress.engine.gate import Gate, Grant, Link, keep_alive
from dsh_egress.engine.listening import BACKLOG
from dsh_egress.engine.records import record_of
from dsh_egress.engine.spares import Spares
from dsh_egress.engine.startup import Startup
from dsh_egress.engine.wire import Wire
from dsh_egress.messages import UserError, explain, say
from dsh_egress.model import dsh, limits
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.record import Record
from dsh_egress.model.url import Url, parse_url
from dsh_egress.model.verdict import Reason, Refused, refusal
from dsh_egress.net.resolver import Resolver
from dsh_egress.net.roots import client_context
from dsh_egress.policy.decide import Request
from dsh_egress.tools.explain import machine_of

_TICK_SECONDS = 0.4
_DRAIN_IDLE_SECONDS = 1  # a request may be on its way down a connection that looks idle
_RESERVED_DESCRIPTORS = 64


class Proxy:
    def __init__(self, startup: Startup, authority: Authority, clients: Clients, metrics: Metrics) -> None:
        self.authority, self.clients = authority, clients
        self._sources, self._audit = startup.sources, AuditLog(startup.audit_file)
        self.metrics = metrics
        self.origin_tls: Callable[[], ssl.SSLContext] = cache(lambda: client_context(startup.roots))
        resolver = Resolver(startup.settings.dns, self.origin_tls)
        machine = machine_of(startup.setup, startup.settings.fake_ip)
        self.addon = Egress(startup.sources.policy, startup.vault, resolver, startup.parent, machine)
        self.addon.secrets = self._secrets = startup.secrets
        self.on_tick: list[Callable[[], object]] = []
        self.gate = Gate(self.origin_tls, resolver)
        self.spares = Spares(self._dial_spare, self.gate.is_live)
        self.on_record: list[Callable[[Flow, Record], object]] = []
        self.on_policy: list[Callable[[], object]] = []
        self.held_bytes = 0
        self.draining = False
        self._connections: set[Connection] = set()
        self._idle: dict[Connection, float] = {}
        self._servers: list[asyncio.Server] = []
        self._reload = asyncio.Event()
        self._most_connections = _connection_limit()

    def warm_up(self) -> None:
        """Do now what the first request would otherwise wait for."""
        # Freeing one large block stops glibc from mapping, and faulting in, each chunk of a download afresh.
        bytes(16 * limits.MIB)
        self.origin_tls()
        self.authority.context_for(dsh.MODEL_API.host)
        self.addon.reload_secrets()
        self.addon.vault.tripwire.secret_in(b" ")

    async def listen(self, listener: socket.socket, bound_for: Callable[[str, int], Tunnel] | None = None) -> None:
        """With `bound_for`, clients dial this socket as if it were the origin, which it names from the address."""

        def accept(wire: Wire) -> None:
            self.accept(wire, bound_for(*wire.transport.get_extra_info("sockname")[:2]) if bound_for else None)

        keep_alive(listener)  # accepted sockets inherit it
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(lambda: Wire(accept), sock=listener, backlog=BACKLOG))

    def accept(self, wire: Wire, tunnel: Tunnel | None = None) -> Connection:
        if len(self._connections) >= self._most_connections and self._idle:
            # Silent clients must not lock out working ones.
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            self._connections.discard(oldest)
            oldest.task.cancel()
        connection = Connection(self, wire, tunnel)
        self._connections.add(connection)
        self.metrics.set_connections(len(self._connections))
        connection.task.add_done_callback(lambda _: self._forget(connection))
        return connection

    def admit(self, address: Address) -> None:
        self.clients.admit(address)
        if len(self._connections) > self._most_connections:
            why = f"The proxy is at its limit of {self._most_connections} connections; try again soon."
            raise Refused.because(Reason.LIMIT_EXCEEDED, why)

    @contextlib.contextmanager
    def idling(self, connection: Connection) -> Iterator[None]:
        """A connection with no request under way may be closed to make room, or to shut down."""
        self._idle[connection] = time.monotonic()
        try:
            yield
        finally:
            self._idle.pop(connection, None)

    @property
    def ready(self) -> bool:
        return not (self.draining or self._expired()) and self._audit.file.writable()

    def require_audit(self) -> None:
        if not self._audit.file.writable():
            raise Refused.because(Reason.INTERNAL_ERROR, "The audit log cannot be written, so nothing may pass.")

    def record(self, flow: Flow) -> None:
        flow.policy = flow.policy or self.addon.policy.digest
        record = record_of(flow, self.addon.vault.tripwire)
        self._audit.write(record)
        self.metrics.add(record)
        for observer in self.on_record:
            observer(flow, record)

    def record_blocked(self, address: str) -> None:
        """What the browser that shows `dsh web` was kept from fetching."""
        why = "The page of `dsh web` tried to load this in your browser."
        flow = Flow("browser", refusal(Reason.BLOCKED_IN_BROWSER, why), finished=True)
        with contextlib.suppress(Malformed):
            url = parse_url(address)
            flow.request = Request(url.host, url.port, "GET", url.path)
        self.record(flow)

    def reload_now(self) -> None:
        self._reload.set()

    async def keep_current(self) -> None:
        """Runs until cancelled, or until the CA expires."""
        while True:
            policy = self.addon.policy
            expires = policy.expiry[0].timestamp() if policy.expiry else 0
            self.metrics.set_policy(policy.base.file.document.revision or 0, self._sources.confirmed_at, expires)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reload.wait(), _TICK_SECONDS)
            forced, expired = self._reload.is_set(), self._expired()
            self._reload.clear()
            self.authority.require_valid()
            self.addon.policy = await asyncio.to_thread(self._sources.refresh, forced)
            self.addon.reload_secrets()
            for observer in self.on_tick:
                observer()
            if forced:
                self.reread()
            elif self.addon.policy is not policy or self._expired() != expired:
                self._apply()

    def reread(self) -> None:
        """Take up the log, the logins and the secrets as they are now."""
        with contextlib.suppress(OSError):  # the file that is open goes on being written
            self._audit.file.reopen()
        self._apply()

    async def drain(self, seconds: float) -> None:
        """Stop accepting, and let what is under way finish until the deadline."""
        self.draining = True
        self.spares.clear()
        for server in self._servers:
            server.close()
        await asyncio.sleep(0)
        began = time.monotonic()
        while self._connections and time.monotonic() < began + seconds:
            for connection, since in list(self._idle.items()):
                if time.monotonic() - since > _DRAIN_IDLE_SECONDS:
                    connection.task.cancel()
            await asyncio.sleep(0.02)
        tasks = [connection.task for connection in self._connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._audit.file.writable()  # a last try for records that are waiting

    def _apply(self) -> None:
        self.addon.reload_secrets()
        for error_text in self._secrets.errors:
            say(error_text)
        for reread in (self.clients.reload, *self.on_policy):
            try:
                reread()
            except (UserError, OSError) as error:
                say(explain(error))
        self.spares.clear()
        for connection in list(self._connections):
            connection.recheck()

    def _expired(self) -> bool:
        return self.addon.policy.has_expired(self.addon.machine.now)

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self.metrics.set_connections(len(self._connections))
        connection.wire.close()  # in case it was cancelled before it began

    async def grant_for(self, origin: Url) -> Grant:
        """Judge and resolve an origin that no client has asked for."""
        flow = Flow("")
        self.addon.http_connect(flow, Tunnel(origin.host, origin.port))
        flow.url = origin
        return await self.addon.server_connect(flow)

    async def _dial_spare(self, origin: Url) -> Link:
        return await self.gate.dial(await self.grant_for(origin))


def _connection_limit() -> int:
    """Each needs a second descriptor for its origin, and a third while dialling or splicing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * limits.CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 4 * limits.CONNECTIONS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    available = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
    return max(4, min(limits.CONNECTIONS, available * 2 // 5))
