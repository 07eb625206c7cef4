"""An HTTP and HTTPS origin that records all that reaches it, parsed by the standard library."""

import contextlib
import functools
import io
import socket
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler


@dataclass
class Received:
    method: str
    path: str
    headers: object
    address: str
    server_name: str | None
    connection: int
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def _serve(self):
        origin, sock = self.server, self.connection
        address = sock.getsockname()[0].removeprefix("::ffff:")
        name = getattr(sock, "asked_for", None)
        self.seen = Received(self.command, self.path, self.headers, address, name, self.client_address[1])
        origin.requests.append(self.seen)
        path = self.path.partition("?")[0]
        route = origin.routes.get(path) or next(
            (r for p, r in origin.routes.items() if p.endswith("*") and path.startswith(p[:-1])), None
        )
        if not getattr(route, "reads_body", False):
            for piece in self.pieces():
                self.seen.body += piece
        if route:
            route(self)
        else:
            self.reply(b"hello")

    def pieces(self):
        if self.headers.get("Transfer-Encoding"):
            while size := int(self._line(), 16):
                yield from self._exactly(size)
                self._line()
            while self._line().strip():
                pass
        else:
            yield from self._exactly(int(self.headers.get("Content-Length", 0)))
        self.seen.complete = True

    def _line(self):
        if not (line := self.rfile.readline()):
            raise ConnectionResetError
        return line

    def _exactly(self, size):
        while size:
            if not (piece := self.rfile.read1(min(size, 1 << 20))):
                raise ConnectionResetError
            size -= len(piece)
            yield piece

    def start(self, status=200, headers=()):
        self.send_response_only(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body=b"", status=200, headers=None):
        """In one write, so that a policy change cannot cut a short reply in two."""
        wire, self.wfile = self.wfile, io.BytesIO()
        self.start(status, {"Content-Length": len(body), **(headers or {})})
        head, self.wfile = self.wfile.getvalue(), wire
        wire.write(head + (b"" if self.command == "HEAD" else body))

    def start_events(self):
        self.start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


def reads_body(route):
    """Marks a route that takes the request's body itself, or not at all."""
    route.reads_body = True
    return route


def raw(answer):
    return lambda handler: handler.wfile.write(answer)


def redirect(location, status=302):
    return lambda handler: handler.reply(status=status, headers={"Location": location})


class Origin:
    """Each listener takes both plain HTTP and TLS, with a certificate for whatever name is asked."""

    def __init__(self, ca, listeners):
        self.requests, self.connections, self.routes, self.certificates = [], [], {}, {}
        self.ca, self._listeners, self.open = ca, listeners, set()
        for listener in listeners:
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def reset(self):
        self.hang_up()
        for record in (self.requests, self.connections, self.routes, self.certificates, self.open):
            record.clear()

    def hang_up(self):
        for sock in list(self.open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self):
        self.hang_up()
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def everything(self):
        """All the bytes of all the requests."""
        return b"\n".join(f"{r.method} {r.path}\n{r.headers}".encode() + r.body for r in self.requests)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                sock, peer = listener.accept()
                self.connections.append(sock.getsockname()[0].removeprefix("::ffff:"))
                threading.Thread(target=self._serve, args=[sock, peer], daemon=True).start()

    def _serve(self, sock, peer):
        with contextlib.suppress(OSError):
            if sock.recv(1, socket.MSG_PEEK) == b"\x16":
                context = server_context(self.ca, sock.getsockname()[0].removeprefix("::ffff:"))
                context.sni_callback = self._choose_certificate
                sock = context.wrap_socket(sock, server_side=True)
            self.open.add(sock)
            Handler(sock, peer, self)
        self.open.discard(sock)
        sock.close()

    def _choose_certificate(self, sock, name, _):
        sock.asked_for = name
        if name:
            sock.context = self.certificates.get(name) or server_context(self.ca, name)


@functools.cache
def server_context(ca, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(name).configure_cert(context)
    return context


def two_gib(handler):
    handler.start(200, {"Content-Length": 2 << 30})
    for _ in range(2048):
        handler.wfile.write(bytes(1 << 20))


def two_gib_until_held_back(held_back):
    """Sets the event once a write has waited for a second."""

    def route(handler):
        handler.connection.settimeout(1)
        try:
            two_gib(handler)
        except TimeoutError:
            held_back.set()

    return route
