"""A proxy client that can say exactly what a test wants it to."""

import http.client
import json
import socket
import ssl
import time
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    @property
    def error(self):
        return json.loads(self.body)["error"]

    @property
    def reason(self):
        """None unless the proxy refused."""
        return self.error["reason"] if b'"egress_' in self.body[:40] else None


def start_reply(sock, method="GET"):
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    return response


def read_reply(sock, method="GET"):
    with start_reply(sock, method) as response:
        return Reply(response.status, response.headers, response.read())


def send_request(sock, method, target, headers, body=None):
    """A body that is not bytes is an iterable of chunks."""
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    if isinstance(body, bytes):
        pairs.append(("Content-Length", len(body)))
    elif body is not None:
        pairs.append(("Transfer-Encoding", "chunked"))
    head = f"{method} {target} HTTP/1.1\r\n{''.join(f'{k}: {v}\r\n' for k, v in pairs)}\r\n".encode()
    if body is None or isinstance(body, bytes):
        sock.sendall(head + (body or b""))
        return
    sock.sendall(head)
    for chunk in body:
        sock.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
    sock.sendall(b"0\r\n\r\n")


def ask(sock, target="/", host="good.test", method="GET", headers=None, body=None):
    send_request(sock, method, target, {"Host": host, **(headers or {})}, body)
    return read_reply(sock, method)


def read_until(sock, end):
    data = b""
    while not data.endswith(end) and (byte := sock.recv(1)):
        data += byte
    return data


def read_to_end(sock):
    parts = []
    try:
        while part := sock.recv(65536):
            parts.append(part)
    except (ConnectionError, ssl.SSLError):
        pass
    return b"".join(parts)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


class Client:
    def __init__(self, port, ca_file, address="127.0.0.1"):
        self.port, self.ca_file, self.address = port, ca_file, address

    def connect(self):
        sock = socket.create_connection((self.address, self.port), 60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def tunnel(self, authority, headers=()):
        sock = self.connect()
        send_request(sock, "CONNECT", authority, headers)
        assert read_until(sock, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        return sock

    def tls(self, host="good.test", port=443, server_name=None, ca_file=None, alpn=None):
        context = ssl.create_default_context(cafile=ca_file or self.ca_file)
        if alpn:
            context.set_alpn_protocols(alpn)
        name = server_name or host.strip("[]").removesuffix(".")
        return context.wrap_socket(self.tunnel(f"{host}:{port}"), server_hostname=name)

    def open(self, url, method="GET", headers=None, body=None):
        """Sends the request, and returns the socket."""
        parts = urlsplit(url)
        host = parts.netloc.rpartition(":")[0] if parts.port else parts.netloc
        secure = parts.scheme == "https"
        sock = self.tls(host, parts.port or 443) if secure else self.connect()
        target = url.partition(parts.netloc)[2] or "/" if secure else url
        send_request(sock, method, target, {"Host": parts.netloc, **(headers or {})}, body)
        return sock

    def get(self, url, headers=None, method="GET", body=None):
        with self.open(url, method, headers, body) as sock:
            return read_reply(sock, method)

    def post(self, url, body, headers=None):
        return self.get(url, headers, "POST", body)
