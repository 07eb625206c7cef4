"""An HTTP/2 client that sends whatever a test says, and an HTTP/2 origin that records what reaches it."""

import contextlib
import socket
import ssl
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from tests.e2e.lab.client import Reply

TRAILERS = [("te", "trailers")]
GRPC = [("content-type", "application/grpc"), *TRAILERS]


@dataclass
class Seen:
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    trailers: dict = field(default_factory=dict)
    has_ended: bool = False
    reset: int | None = None
    connection: int = 0


class Peer:
    def __init__(self, sock, is_client):
        unchecked = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.sock, self.h2 = sock, H2Connection(H2Configuration(is_client, "latin-1", **unchecked))
        self.streams, self.goaway, self.is_closed = defaultdict(Seen), None, False
        self.h2.initiate_connection()
        self.flush()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def step(self):
        """Reads once. Returns the streams that have just ended."""
        try:
            data = self.sock.recv(1 << 16)
        except (ConnectionError, ssl.SSLError):
            data = b""
        self.is_closed, ended = not data, []
        for event in self.h2.receive_data(data):
            if isinstance(event, events.RequestReceived | events.ResponseReceived):
                self.streams[event.stream_id].headers = dict(event.headers)
            elif isinstance(event, events.TrailersReceived):
                self.streams[event.stream_id].trailers = dict(event.headers)
            elif isinstance(event, events.DataReceived):
                self.streams[event.stream_id].body += event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, events.StreamEnded):
                self.streams[event.stream_id].has_ended = True
                ended.append(event.stream_id)
            elif isinstance(event, events.StreamReset):
                self.streams[event.stream_id].reset = event.error_code
            elif isinstance(event, events.ConnectionTerminated):
                self.goaway = event.error_code
        with contextlib.suppress(OSError):
            self.flush()
        return ended


def message(data, compressed=False):
    return struct.pack(">?I", compressed, len(data)) + data


def head(path="/", method="GET", host="good.test", more=()):
    return [(":method", method), (":scheme", "https"), (":authority", host), (":path", path), *more]


class Client(Peer):
    def __init__(self, proxy, host="good.test"):
        super().__init__(proxy.tls(host, alpn=["h2"]), is_client=True)
        assert self.sock.selected_alpn_protocol() == "h2"

    def send(self, headers, body=None, end=True):
        number = self.h2.get_next_available_stream_id()
        self.h2.send_headers(number, headers, end_stream=end and body is None)
        if body is not None:
            self.h2.send_data(number, body, end_stream=end)
        self.flush()
        return number

    def until(self, condition):
        while not (condition() or self.is_closed):
            self.step()

    def outcome(self, number):
        seen = self.streams[number]
        self.until(lambda: seen.has_ended or seen.reset is not None or self.goaway)
        return seen

    def reply(self, number):
        seen = self.outcome(number)
        return Reply(int(seen.headers.get(":status", 0)), seen.headers, seen.body)

    def ask(self, headers, body=None):
        return self.reply(self.send(headers, body))


class Origin:
    def __init__(self, ca):
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.set_alpn_protocols(["h2"])
        ca.issue_cert("good.test", "other.test").configure_cert(self._context)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.requests, self.peers = self._listener.getsockname()[1], [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def answer(self, peer, number):
        peer.h2.send_headers(number, [(":status", "200")])
        peer.h2.send_data(number, b"hello")
        peer.h2.send_headers(number, [("x-trailer", "last")], end_stream=True)

    def close(self):
        for sock in (self._listener, *(peer.sock for peer in self.peers)):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, raw):
        with contextlib.suppress(OSError, H2Error), self._context.wrap_socket(raw, server_side=True) as sock:
            self.peers.append(peer := Peer(sock, is_client=False))
            while not peer.is_closed:
                for number in peer.step():
                    peer.streams[number].connection = self.peers.index(peer)
                    self.requests.append(peer.streams[number])
                    self.answer(peer, number)
                peer.flush()
