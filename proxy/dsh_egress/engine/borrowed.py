"""What we use of mitmproxy's layers, and where we correct them.

This module, http1.py and script.py hold our only uses of API that mitmproxy does not document, so an upgrade
starts here.
"""

from typing import Any

import h11
from mitmproxy import http
from mitmproxy.net.http import http1

from dsh_egress.imports import bare_package

# These two would import every protocol that mitmproxy speaks, QUIC and HTTP/2 among them.
bare_package("mitmproxy.proxy.layers")
bare_package("mitmproxy.proxy.layers.http")

from mitmproxy.proxy.layers.http import _events as messages  # noqa: E402
from mitmproxy.proxy.layers.http import _http1 as layers  # noqa: E402
from mitmproxy.proxy.layers.http._base import ReceiveHttp  # noqa: E402
from mitmproxy.proxy.layers.tls import parse_client_hello  # noqa: E402

__all__ = ["ReceiveHttp", "layers", "messages", "parse_client_hello"]


def _read_without_trailers(size: int | None, make: Any = layers.make_body_reader) -> Any:
    """mitmproxy raises on trailers. They are dropped, which also keeps identity from riding in them."""
    reader = make(size)
    if size is not None:
        return reader

    def read(buffer: Any) -> Any:
        event = reader(buffer)
        return h11.EndOfMessage() if isinstance(event, h11.EndOfMessage) else event

    read.read_eof = reader.read_eof  # type: ignore[attr-defined]
    return read


def _read_with_one_length(lines: list[bytes], read: Any = http1.read_response_head) -> Any:
    """Some servers repeat Content-Length, which RFC 9112, section 6.3, lets pass if the values are the same."""
    answer = read(lines)
    if len(lengths := answer.headers.get_all("content-length")) > 1 and len(set(lengths)) == 1:
        answer.headers["content-length"] = lengths[0]
    return answer


http1.read_response_head = _read_with_one_length
layers.make_body_reader = _read_without_trailers  # type: ignore[assignment]
# A debugging aid that checks the type of each field of each message, for an eighth of a request's cost.
http.MessageData.__post_init__ = lambda _: None  # type: ignore[method-assign]
