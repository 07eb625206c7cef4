"""The costliest input that we know of for each parser and scanner.

Each takes a tenth of its full size or all of it (`tenths`), prepares its bytes, and returns what sends them.
"""

import contextlib
import gzip
import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.lab.client import read_to_end
from tests.planted import value

MIB = 1 << 20
HOST, MODEL = "www.bench.test", "https://api.bench.test/sink"
JSON = {"Content-Type": "application/json"}
SECRET = value("0")
POLICY = f"""
read_budget: 1 GiB
allow:
- {{host: api.bench.test, model: true}}
- {{host: {HOST}, access: send, paths: [/sink]}}
deny:
""" + "".join(f"- {{host: rules.bench.test, paths: ['/**/x{number}*/*/**/z']}}\n" for number in range(1000))


def filled(unit, tenths, mib):
    return unit * int(tenths * mib * MIB / 10 / len(unit))


def post(url, body, headers=JSON, clients=1):
    def send(proxy):
        with ThreadPoolExecutor(clients) as pool:
            return set(pool.map(lambda _: proxy.post(url, body, headers).status, range(clients)))

    return send


def model(text, gzipped=False, clients=1):
    body = b'{"dsh_a":1,"messages":"%s"}' % text
    headers = JSON | {"Content-Encoding": "gzip"} if gzipped else JSON
    return post(MODEL, gzip.compress(body, 1) if gzipped else body, headers, clients)


def gets(url, tenths, headers=None):
    return lambda proxy: {proxy.get(url.replace("NUMBER", str(n)), headers).status for n in range(tenths * 5)}


def raw(data, alpn=None, ending=b""):
    def send(proxy):
        with proxy.tls(HOST, alpn=alpn) as sock:
            with contextlib.suppress(OSError):
                sock.sendall(data)
                time.sleep(0.3 if ending else 0)
                sock.sendall(ending)
            return {len(read_to_end(sock)) > 0}

    return send


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def http2(frames, headers=b""):
    """After the head of a POST. A frame that breaks the protocol then ends the connection."""
    head = b"\x83\x87\x04\x05/sink\x01" + bytes([len(HOST)]) + HOST.encode() + headers
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(1, 4, 1, head)
    return raw(start + frames, ["h2"], frame(0, 0, 0, b"x"))


def read(path, body):
    return post(f"https://read.bench.test{path}", body)


def chunks(tenths):
    head = f"POST /sink HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    return raw(head.encode() + b"1\r\nx\r\n" * 10_000 * tenths + b"0\r\n\r\n")


WORST = {
    "model request: 100 MiB of lone surrogates, gzipped": lambda n: model(filled(b"\\ud83d", n, 100), gzipped=True),
    "model request: 2 MiB of lone surrogates": lambda n: model(filled(b"\\ud83d", n, 1.99)),
    "model request: 49 MiB of top-level keys": lambda n: post(
        MODEL, b"{%s}" % b",".join(b'"%x":0' % key for key in range(n * 470_000))
    ),
    "model request: 16 MiB of values, one a URL": lambda n: post(MODEL, b'{"url":[%s0]}' % filled(b"[],", n, 16)),
    "model request: 16 MiB of one secret": lambda n: model(filled(SECRET.encode() + b" ", n, 16)),
    "model request: 120 KiB of one secret": lambda n: model(filled(SECRET.encode() + b" ", n, 0.117)),
    "model request: 120 KiB of percent escapes": lambda n: model(filled(b"%41", n, 0.117)),
    "model request: 16 MiB of escaped letters": lambda n: model(filled(b"\\u0041", n, 16)),
    "model requests: 40 of 7 MB of percent escapes": lambda n: model(filled(b"%2541", 10, 6.7), clients=4 * n),
    "upload: 16 MiB of escapes": lambda n: post(f"https://{HOST}/sink", filled(b"%41\\u0041&#65;", n, 16), {}),
    "uploads: 40 of 2 MiB of escapes": lambda n: post(f"https://{HOST}/sink", filled(b"%41", 10, 2), {}, 4 * n),
    "upload: 16 MiB of the starts of secrets": lambda n: post(
        f"https://{HOST}/sink", filled(SECRET[:-6].encode() + b" ghp_ eyJ AKIA sk- -----BEGIN ", n, 16), {}
    ),
    "upload: 200 MiB of zeros, gzipped": lambda n: post(
        f"https://{HOST}/sink", gzip.compress(filled(b"\0", n, 200), 1), {"Content-Encoding": "gzip"}
    ),
    "upload: 100,000 chunks of a byte": chunks,
    "paths: ambiguous, against 1,000 rules": lambda n: gets(f"https://rules.bench.test/NUMBER{'a%252f;b//' * 100}", n),
    "paths: 250 segments, against 1,000 rules": lambda n: gets(f"https://rules.bench.test/NUMBER{'/x' * 250}%2fa", n),
    "paths: 240 segments that each begin to match a rule": lambda n: gets(
        f"https://rules.bench.test/NUMBER%2f{''.join(f'/x{number}' for number in range(760, 1000))}", n
    ),
    "heads: 120 KiB of escapes in 990 fields": lambda n: gets(
        f"https://{HOST}/NUMBER", n, {f"x-{number}": "%2541" * 22 for number in range(990)}
    ),
    "read: 4 MiB of git's lines": lambda n: read("/git-upload-pack", filled(b"0000", n, 3.9)),
    "read: 4 MiB of an audit's tree": lambda n: read(
        "/-/npm/v1/security/audits", json.dumps({"dependencies": {f"{i:x}": {} for i in range(n * 30_000)}}).encode()
    ),
    "read: 64 KiB of GraphQL": lambda n: read("/graphql", b'{"query":"{%s}"}' % filled(b"a ", n, 0.06)),
    "HTTP/2: 100,000 frames of a byte": lambda n: http2(frame(0, 0, 1, b"x") * 10_000 * n),
    "HTTP/2: 100,000 settings": lambda n: http2(frame(4, 0, 0, b"\0\4\0\1\0\0" * 10_000) * n),
    "HTTP/2: 60 KiB of Huffman code in a head": lambda n: http2(
        b"".join(
            frame(1, 5, 3 + 2 * stream, b"\x82\x87\x84\x00\x01a\xff\xe1\xd3\x03" + b"\x18\xc6\x31\x8c\x63" * 12_000)
            for stream in range(n)
        )
    ),
    "gRPC: 50,000 empty messages": lambda n: http2(frame(0, 0, 1, bytes(25_000)) * n, b"\x0f\x10\x10application/grpc"),
}
