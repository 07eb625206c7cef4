"""The well-known forms of request smuggling. The origin must see only requests that we judged, as we judged them."""

import contextlib
import socket

import pytest

from tests.e2e.lab.client import read_to_end
from tests.inprocess.http2 import Client, head

RULES = "allow: [good.test]\ndeny: [{host: good.test, paths: [/hidden]}]"
HIDDEN = "GET /hidden HTTP/1.1\r\nHost: good.test\r\n\r\n"
AFTER_CHUNKS = f"0\r\n\r\n{HIDDEN}"
IN_A_CHUNK = f"{len(HIDDEN):x}\r\n{HIDDEN}\r\n0\r\n\r\n"
LENGTH = f"Content-Length: {len(AFTER_CHUNKS)}"

HTTP1 = {
    "CL.TE": (f"{LENGTH}\r\nTransfer-Encoding: chunked", AFTER_CHUNKS),
    "TE.CL": ("Content-Length: 4\r\nTransfer-Encoding: chunked", IN_A_CHUNK),
    "TE.TE": (f"Transfer-Encoding: chunked\r\nTransfer-Encoding: x\r\n{LENGTH}", AFTER_CHUNKS),
    "space before the colon": (f"Transfer-Encoding : chunked\r\n{LENGTH}", AFTER_CHUNKS),
    "leading space": (f" Transfer-Encoding: chunked\r\n{LENGTH}", AFTER_CHUNKS),
    "folded": (f"Transfer-Encoding:\r\n chunked\r\n{LENGTH}", AFTER_CHUNKS),
    "vertical tab": (f"Transfer-Encoding:\x0bchunked\r\n{LENGTH}", AFTER_CHUNKS),
    "xchunked": ("Transfer-Encoding: xchunked", AFTER_CHUNKS),
    "identity": ("Transfer-Encoding: identity", HIDDEN),
    "chunked, then more": ("Transfer-Encoding: chunked, identity", IN_A_CHUNK),
    "bare line feed": (f"X: y\nTransfer-Encoding: chunked\r\n{LENGTH}", AFTER_CHUNKS),
    "bare carriage return": (f"X: y\rTransfer-Encoding: chunked\r\n{LENGTH}", AFTER_CHUNKS),
    "two lengths": (f"Content-Length: 0\r\nContent-Length: {len(HIDDEN)}", HIDDEN),
    "a list of lengths": (f"Content-Length: 0, {len(HIDDEN)}", HIDDEN),
    "signed length": (f"Content-Length: +{len(HIDDEN)}", HIDDEN),
    "negative length": ("Content-Length: -1", HIDDEN),
    "hexadecimal length": (f"Content-Length: {len(HIDDEN):#x}", HIDDEN),
    "length that wraps": (f"Content-Length: {2**64}", HIDDEN),
    "length named hop by hop": (f"Connection: Content-Length\r\nContent-Length: {len(HIDDEN)}", HIDDEN),
    "chunking named hop by hop": ("Connection: Transfer-Encoding\r\nTransfer-Encoding: chunked", IN_A_CHUNK),
    "line feed in a chunk extension": ("Transfer-Encoding: chunked", f"2;\nxx\r\n2e\r\n{AFTER_CHUNKS}\r\n0\r\n\r\n"),
    "chunk size that wraps": ("Transfer-Encoding: chunked", f"{2**64:x}\r\n\r\n{HIDDEN}"),
    "chunk longer than its size": ("Transfer-Encoding: chunked", f"1\r\nxxx{AFTER_CHUNKS}"),
    "request in the trailers": ("Transfer-Encoding: chunked", f"0\r\nX: y\n\n{HIDDEN}"),
    "two hosts": ("Host: other.test\r\nContent-Length: 0", ""),
    "upgrade to h2c": ("Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\nConnection: Upgrade, HTTP2-Settings", HIDDEN),
    "expect": (f"Expect: y 100-continue\r\nContent-Length: {len(HIDDEN)}", HIDDEN),
}
HTTP2 = {
    "H2.CL": (head(method="POST", more=[("content-length", "0")]), HIDDEN),
    "short length": (head(method="POST", more=[("content-length", "1")]), f"x{HIDDEN}"),
    "long length": (head(method="POST", more=[("content-length", "999")]), "x"),
    "length with no body": (head(method="POST", more=[("content-length", "20")]), None),
    "two lengths": (head(method="POST", more=[("content-length", str(n)) for n in (len(HIDDEN), 0)]), HIDDEN),
    "H2.TE": (head(method="POST", more=[("transfer-encoding", "chunked")]), AFTER_CHUNKS),
    "H2.TE in capitals": (head(method="POST", more=[("Transfer-Encoding", "chunked")]), AFTER_CHUNKS),
    "body with no length": (head(), HIDDEN),
    "line break in a value": (head(more=[("x", f"y\r\n\r\n{HIDDEN}")]), None),
    "line feed in a value": (head(method="POST", more=[("x", "y\ncontent-length: 0")]), HIDDEN),
    "line break in a name": (head(more=[(f"x: y\r\n\r\n{HIDDEN.lower()}z", "y")]), None),
    "colon in a name": (head(method="POST", more=[("transfer-encoding: chunked", "")]), AFTER_CHUNKS),
    "line break in the path": (head(f"/ HTTP/1.1\r\nHost: good.test\r\n\r\n{HIDDEN}GET /"), None),
    "space in the method": (head(method="GET /hidden HTTP/1.1"), None),
    "two paths": (head(more=[(":path", "/hidden")]), None),
    "URL as the path": (head("https://good.test/hidden"), None),
    "URL as the scheme": ([(":scheme", "https://good.test/hidden?"), *head()[::2], (":path", "/")], None),
    "line break in the authority": (head(host=f"good.test\r\n\r\n{HIDDEN}"), None),
    "two hosts": (head(more=[("host", "good.test"), ("host", "other.test")]), None),
    "tunnel": ([(":method", "CONNECT"), (":authority", "good.test:443")], HIDDEN),
}


def assert_only_judged_requests_arrived(proxy, origin):
    """The last request would be glued to anything left over on the kept connection."""
    assert proxy.get("https://good.test/last").body == b"hello"
    assert (origin.requests[-1].method, origin.requests[-1].path) == ("GET", "/last")
    for request in origin.requests:
        framing = [name for name in request.headers if name.lower() in ("content-length", "transfer-encoding")]
        assert request.path in ("/", "/last") and len(framing) <= 1
        assert (request.headers.get_all("Host"), request.headers["Upgrade"]) == (["good.test"], None)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("form", HTTP1)
def test_http1(world, origin, scheme, form):
    proxy, (headers, body) = world.start(RULES), HTTP1[form]
    sock, target = (proxy.tls(), "/") if scheme == "https" else (proxy.connect(), "http://good.test/")
    with sock:
        sock.sendall(f"POST {target} HTTP/1.1\r\nHost: good.test\r\n{headers}\r\n\r\n{body}".encode())
        socket.socket.shutdown(sock, socket.SHUT_WR)
        read_to_end(sock)
    assert_only_judged_requests_arrived(proxy, origin)


@pytest.mark.parametrize("form", HTTP2)
def test_http2_to_http1(world, origin, form):
    proxy, (headers, body) = world.start(RULES), HTTP2[form]
    client = Client(proxy)
    with client.sock, contextlib.suppress(OSError):
        client.ask(headers, body and body.encode())
    assert_only_judged_requests_arrived(proxy, origin)
