"""Sends records to the sinks that the policy names. These connections are the proxy's own, and no rule judges them."""

import contextlib
import socket
import ssl
import time
from functools import partial
from pathlib import Path

from dsh_egress.audit.delivery import Send
from dsh_egress.config.network import Network
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.net.tls import new_client_context, own_context
from dsh_egress.policy.file import PolicyFile
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.schema import Sink

_CLOSING_SECONDS = 0.05


def senders(policy: Policy, network: Network) -> dict[str, Send]:
    return {
        str(sink.url): partial(_to_syslog if sink.url.is_syslog else _to_otlp, sink, file, network)
        for sink, file in reversed(policy.sinks)  # the base's entry for a URL wins
    }


def _to_syslog(sink: Sink, file: PolicyFile, network: Network, lines: list[bytes]) -> None:
    """Syslog acknowledges nothing. But a receiver that closes in answer to our closing, and no sooner, has read it."""
    from dsh_egress.audit.wire_formats import syslog_frames

    host, port, began = sink.url.url.host.text, sink.url.url.port, time.monotonic()
    with (
        socket.create_connection((host, port), limits.SINK_SECONDS) as raw,
        _tls(sink, file, network).wrap_socket(raw, server_hostname=host) as tls,
    ):
        handshake_seconds = time.monotonic() - began
        tls.sendall(syslog_frames(lines))
        tls.settimeout(min(handshake_seconds + _CLOSING_SECONDS, 1))
        with contextlib.suppress(TimeoutError):
            if not tls.recv(1024):
                raise UserError("it closed the connection first")
        tls.settimeout(limits.SINK_SECONDS)
        try:
            tls.unwrap()
        except ssl.SSLEOFError:  # it closed without saying so; with data unread, that would have been a reset
            return


def _to_otlp(sink: Sink, file: PolicyFile, network: Network, lines: list[bytes]) -> None:
    import httpx

    from dsh_egress.audit.wire_formats import otlp_export
    from dsh_egress.config.download import web_client

    url, headers = sink.url.url.origin_text + sink.url.url.target, dict(sink.headers)
    if sink.token_file:
        headers["authorization"] = f"Bearer {_token(file.beside(sink.token_file))}"
    headers["content-type"] = "application/x-protobuf"
    try:
        with (
            web_client(network, url, limits.SINK_SECONDS, _tls(sink, file, network)) as web,
            web.stream("POST", url, content=otlp_export(lines), headers=headers) as response,
        ):
            if not response.is_success:
                raise UserError(f"it answered {response.status_code}")
    except httpx.LocalProtocolError:
        raise UserError("a header cannot be sent") from None  # its own text would quote the header
    except httpx.HTTPError as error:
        raise UserError(explain(error)) from None


def _token(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace").strip()


def _tls(sink: Sink, file: PolicyFile, network: Network) -> ssl.SSLContext:
    if not sink.certificate:
        return own_context(network.roots)
    context = new_client_context(network.roots)
    context.load_cert_chain(file.beside(sink.certificate), password="")
    return context
