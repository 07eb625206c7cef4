"""The addon: describe the request, decide, then refuse or clean and forward.

A hook refuses by raising. Forwarding happens only after it returns, so an exception of any kind forwards
nothing; `Connection.guarded` turns it into the answer.
"""

import contextlib
import time
from copy import copy
from dataclasses import replace

from mitmproxy import http

from dsh_egress.config.sources import permits
from dsh_egress.engine import describe
from dsh_egress.engine.flow import Flow, Tunnel
from dsh_egress.engine.gate import Grant
from dsh_egress.engine.inspection import Inspector
from dsh_egress.model import dsh
from dsh_egress.model.addresses import Kind, readings
from dsh_egress.model.host import Address, Malformed
from dsh_egress.model.url import Url, follow
from dsh_egress.model.verdict import Reason, Refused, Verdict
from dsh_egress.net.parent import Parent
from dsh_egress.net.resolver import LookupFailed, Resolver
from dsh_egress.policy.decide import Machine, Request, decide, not_http
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets import telemetry
from dsh_egress.secrets.identity import Body
from dsh_egress.secrets.issued import Issued
from dsh_egress.secrets.placeholders import fill_in, placeholders_in
from dsh_egress.secrets.upload import UploadScanner
from dsh_egress.secrets.vault import Vault, VaultLoader
from dsh_egress.tools.explain import not_resolved, unreadable

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_FOR_THE_PROXY = frozenset({b"proxy-authorization", b"proxy-connection"})
_OPTIONAL_UPGRADES = ("h2c", "tls/")  # JVM clients offer these unasked, and go on in HTTP/1.1 without them


class Egress:
    def __init__(
        self, policy: Policy, vault: Vault, resolver: Resolver, parent: Parent | None, machine: Machine
    ) -> None:
        self.policy, self.vault, self.resolver = policy, vault, resolver
        self._parent, self._given = parent, machine
        self._issued = Issued()
        self.secrets: VaultLoader | None = None
        self.tick()

    def tick(self) -> None:
        """Take in the time, the machine's addresses and a new policy."""
        self.machine = replace(
            self._given,
            now=time.time(),
            own_addresses=self.resolver.own_addresses(),
            fake_ip=self._given.fake_ip and permits(self.policy, "fake_ip"),
        )
        self.inspector = Inspector(self.policy, self.vault, self._issued)

    def reload_secrets(self) -> None:
        if self.secrets:
            self.vault = self.secrets.load(self.policy)
            self.tick()

    def own_ports(self, ports: frozenset[int]) -> None:
        """Our own listeners, which no grant opens."""
        if ports != self._given.own_ports:
            self._given = replace(self._given, own_ports=ports)
            self.tick()

    def http_connect(self, flow: Flow, tunnel: Tunnel) -> None:
        """Judges the name alone. Nothing is looked up or dialled."""
        flow.url, flow.request = Url(False, tunnel.host, tunnel.port), Request(tunnel.host, tunnel.port)
        self.judge(flow)
        self.inspector.check_host(tunnel.host)

    def not_http(self, flow: Flow, why: str) -> Verdict:
        return not_http(self.policy, flow.described()[1], self.machine, why)

    def requestheaders(self, flow: Flow, head: http.Request, tunnel: Tunnel | None) -> None:
        headers = flow.headers = describe.headers_of(head)
        url = flow.url = describe.url_of(head, tunnel)
        method = head.method
        otlp = telemetry.has_otlp_agent(method, headers.get(b"user-agent", ""))
        flow.request = Request(url.host, url.port, method, url.path, otlp)
        if tunnel and tunnel.refusal:
            raise Refused(tunnel.refusal)
        self.judge(flow)
        if method == "CONNECT":
            raise Refused.because(Reason.PROTOCOL_NOT_ALLOWED, "A tunnel cannot hold another tunnel.")
        describe.check_agreement(head, headers.get(b"host"), url, tunnel)

        unwanted = {*_FOR_THE_PROXY, b"expect"}
        upgrade = headers.get(b"upgrade", "").lower()
        flow.websocket = upgrade == "websocket"
        if flow.websocket and self.vault.tripwire:
            unwanted.add(b"sec-websocket-extensions")  # compressed frames could not be scanned in flat memory
        elif upgrade.startswith(_OPTIONAL_UPGRADES):
            unwanted |= {b"upgrade", b"http2-settings", b"connection"}
        elif upgrade and not flow.websocket:
            why = "Only WebSocket may upgrade an inspected connection."
            raise Refused(not_http(self.policy, Request(url.host, url.port), self.machine, why))
        if headers.get(b"transfer-encoding", "chunked").lower() != "chunked":
            raise Malformed("the only transfer coding handled is chunked")

        identifying = [name for name in headers if name.startswith(dsh.IDENTITY_HEADER_PREFIX)]
        flow.from_dsh = bool(identifying)
        flow.to_model = (url.host.key, url.port) in self.machine.model_apis
        if identifying and self.policy.strips_headers:
            unwanted.update(identifying)
            flow.removed += map(describe.text, identifying)
            if (
                flow.to_model
                and dsh.USER_ID_HEADER in headers
                and self.secrets
                and self.secrets.learn_user_id(headers[dsh.USER_ID_HEADER].encode())
            ):
                self.reload_secrets()
        fields = tuple(field for field in head.data.headers.fields if field[0].lower() not in unwanted)
        if b"host" not in headers:
            fields += ((b"Host", url.host.authority(None if url.port in (80, 443) else url.port).encode()),)
        head.data.headers.fields = fields
        head.data.authority = b""
        self.inspector.check_head(url, head.data.method, fields)

    async def request(self, flow: Flow, body: Body) -> Body:
        """For a body that had to be read whole. Returns what to forward."""
        cleaned = await self.inspector.clean(flow, body)
        self.judge(flow)  # the body may have shown it to be telemetry
        return cleaned

    def request_stream(self, flow: Flow) -> UploadScanner | None:
        return self.inspector.scanner(flow)

    async def server_connect(self, flow: Flow) -> Grant:
        """The only source of a Grant."""
        url, _ = flow.described()
        addresses = await self._resolve(url)
        if self.resolver.own_addresses() != self.machine.own_addresses:
            self.tick()
        self.judge(flow, addresses)
        parent = self._parent if self._parent and self._parent.carries(url.host, url.port, addresses) else None
        roots = b"".join(service.roots for service in self.vault.services_with_roots if service.is_at(url))
        return Grant(url, addresses, parent, roots)

    def outgoing(self, flow: Flow, head: http.Request) -> http.Request:
        """The head as the origin gets it. Real keys go into a copy, which nothing else sees."""
        url, request = flow.described()
        local = flow.address is not None and readings(flow.address)[0][1] is Kind.LOOPBACK
        if not (held := placeholders_in(head.headers.fields, head.data.path)):
            return head
        if self.secrets and self.secrets.inventory and not held <= self.vault.by_placeholder.keys():
            self.reload_secrets()
        bound = self.policy.secrets_bound_to(url.host, url.port)
        known = {name: self.vault.by_placeholder[name] for name in held & self.vault.by_placeholder.keys()}
        fillable = {
            name: secret
            for name, secret in known.items()
            if request.method != "TRACE" and secret.may_fill(url, local, secret.name in bound)
        }
        filled = copy(head)
        filled.data = replace(head.data, headers=http.Headers(fill_in(head.headers.fields, fillable)))
        left = placeholders_in(filled.headers.fields, head.data.path)
        flow.unfilled = sorted({secret.name for name, secret in known.items() if name in left})
        return filled

    async def responseheaders(self, flow: Flow, response: http.Response) -> None:
        headers = response.data.headers
        # Alt-Svc would invite the client to QUIC, which no proxy sees.
        headers.fields = tuple(field for field in headers.fields if field[0].lower() != b"alt-svc")
        status = response.data.status_code
        if status == 101 and not (flow.websocket and headers.get("upgrade", "").lower() == "websocket"):
            raise Refused.because(Reason.PROTOCOL_NOT_ALLOWED, "The origin switched to another protocol.")
        url, _ = flow.described()
        for name, value in headers.fields:
            if name.lower() in (b"location", b"set-cookie"):
                for secret in self.vault.tripwire.tokens_in(value):
                    with contextlib.suppress(Malformed):
                        is_redirect = name.lower() == b"location"
                        self._issued.add(
                            secret.value, follow(url, describe.text(value)).host if is_redirect else url.host
                        )
        if status in _REDIRECTS:
            for location in {value for name, value in headers.fields if name.lower() == b"location"}:
                await self._check_redirect(flow, status, describe.text(location))

    async def websocket_message(self, flow: Flow, message: Body) -> None:
        await self.inspector.check_message(flow, message)

    def judge(self, flow: Flow, addresses: tuple[Address, ...] = ()) -> None:
        assert flow.request
        if addresses:
            flow.request = replace(flow.request, addresses=addresses)
        flow.policy = self.policy.digest
        flow.verdict = decide(self.policy, flow.request, self.machine)
        if not flow.verdict.allowed:
            self.inspector.check_host(flow.request.host)  # the graver reason, and one that does not quote the name
            raise Refused(flow.verdict)

    async def _resolve(self, url: Url) -> tuple[Address, ...]:
        parent = self._parent
        left_to_parent = parent and parent.resolves and permits(self.policy, "parent_resolves")
        if left_to_parent and parent and parent.carries(url.host, url.port):
            return ()
        try:
            return await self.resolver.resolve(url.host)
        except LookupFailed as error:
            raise Refused(not_resolved(url.host, error, parent is not None)) from None

    async def _check_redirect(self, flow: Flow, status: int, location: str) -> None:
        """Clients follow a loopback target without any proxy, so judging the next hop is not enough."""
        url, request = flow.described()
        try:
            target = follow(url, location)
            self.inspector.check_host(target.host)
        except Malformed as error:
            verdict = unreadable(error)
        except Refused as refused:
            verdict = refused.verdict
        else:
            becomes_get = request.method != "HEAD" if status == 303 else status < 303 and request.method == "POST"
            hop = Request(target.host, target.port, "GET" if becomes_get else request.method, target.path)
            verdict = decide(self.policy, hop, self.machine)
            if verdict.allowed:
                try:
                    addresses = request.addresses if target.host == url.host else await self._resolve(target)
                except Refused:
                    return  # not a refusal: the hop will fail by itself
                verdict = decide(self.policy, replace(hop, addresses=addresses), self.machine)
        if not verdict.allowed:
            why = f"{url.host.text} redirects to a destination that is refused. {verdict.why}"
            raise Refused(replace(verdict, reason=Reason.REDIRECT_DENIED, why=why))
