"""Keeps to HTTP and WebSocket, and removes the headers that belong to one hop (RFC 9110, section 7.6.1).

We add no Via, which would identify us.
"""

from mitmproxy import http

from dsh_egress.guard.check import Check
from dsh_egress.guard.judge import judge_uninspected
from dsh_egress.guard.state import state_of
from dsh_egress.http.messages import Fields, by_name, without
from dsh_egress.model.request import Request
from dsh_egress.model.verdict import Reason, Refused

_ONE_HOP = frozenset({b"connection", b"keep-alive", b"proxy-connection", b"upgrade"})
_FROM_CLIENT = _ONE_HOP | {b"proxy-authorization", b"te", b"http2-settings"}
_FROM_CLIENT |= {b"sec-websocket-extensions"}  # compressed messages could not be checked in flat memory
_FROM_ORIGIN = _ONE_HOP | {b"proxy-authenticate", b"alt-svc"}  # the last would invite QUIC, which no proxy sees
_FRAMING = frozenset({b"host", b"content-length", b"transfer-encoding"})  # Connection cannot unlist these
_OPTIONAL_UPGRADES = (b"h2c", b"tls/")  # JVM clients offer these unasked, and go on in HTTP/1.1 without them


class Protocols(Check):
    def requestheaders(self, flow: http.HTTPFlow) -> None:
        state, headers = state_of(flow), flow.request.data.headers
        if _FROM_CLIENT.isdisjoint(state.headers):
            return
        upgrade = state.headers.get(b"upgrade", b"").lower()
        state.is_websocket = upgrade == b"websocket"
        if upgrade and not (state.is_websocket or upgrade.startswith(_OPTIONAL_UPGRADES)):
            tunnel = Request(state.url.host, state.url.port, client=state.client)
            why = "Only WebSocket may upgrade an inspected connection."
            raise Refused(judge_uninspected(self.guard.config.snapshot, tunnel, why))
        headers.fields = _for_next_hop(headers.fields, state.headers, _FROM_CLIENT, state.is_websocket)
        if state.is_http2 and state.headers.get(b"te") == b"trailers":  # gRPC servers insist on it
            headers.fields += ((b"TE", b"trailers"),)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        if not flow.response:
            return
        state, data = state_of(flow), flow.response.data
        headers = by_name(data.headers.fields)
        switches = data.status_code == 101
        if switches and not (state.is_websocket and headers.get(b"upgrade", b"").lower() == b"websocket"):
            raise Refused.because(Reason.PROTOCOL_NOT_ALLOWED, "The origin switched to another protocol.")
        if data.status_code == 407:
            why = f"{state.url.host.text} asked for the login of a proxy, which it must not be given."
            raise Refused.because(Reason.CONNECT_FAILED, why)
        if b"close" in state.headers.get(b"connection", b"").lower():
            headers[b"connection"] = headers.get(b"connection", b"") + b",close"
        if not _FROM_ORIGIN.isdisjoint(headers):
            data.headers.fields = _for_next_hop(data.headers.fields, headers, _FROM_ORIGIN, switches)


def _for_next_hop(fields: Fields, headers: dict[bytes, bytes], unwanted: frozenset[bytes], upgrades: bool) -> Fields:
    options = {option.strip() for option in headers.get(b"connection", b"").lower().split(b",")}
    fields = without(fields, unwanted | (options - _FRAMING))
    if upgrades:
        return (*fields, (b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))
    return (*fields, (b"Connection", b"close")) if b"close" in options else fields
