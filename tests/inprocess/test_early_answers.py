"""An origin may answer before it has read the request, and go on reading."""

import contextlib
import time

import pytest
from h2.exceptions import H2Error

from dsh_egress.model import limits
from tests.e2e.lab.client import eventually, read_reply
from tests.e2e.lab.origin import reads_body
from tests.inprocess import http2
from tests.inprocess.http2 import TRAILERS, Client, head


@reads_body
def accepts_at_once(handler):
    handler.reply(b"ok", 202)
    time.sleep(0.3)
    for piece in handler.pieces():
        handler.seen.body += piece


class EarlyOrigin(http2.Origin):
    def _serve(self, raw):
        with contextlib.suppress(OSError, H2Error), self._context.wrap_socket(raw, server_side=True) as sock:
            self.peers.append(peer := http2.Peer(sock, is_client=False))
            while not (peer.streams or peer.is_closed):
                peer.step()
            self.requests.append(peer.streams[1])
            peer.h2.send_headers(1, [(":status", "202")], end_stream=True)
            peer.flush()
            time.sleep(0.3)
            while not peer.is_closed:
                peer.step()


@pytest.mark.parametrize("hook", ["running", "request", "response"])
@pytest.mark.parametrize("client_leaves", [False, True])
def test_upload_arrives_whole(world, origin, hook, client_leaves):
    origin.routes["/up"], size = accepts_at_once, 20 * limits.MIB
    proxy = world.start("allow: [good.test]", addon=[world.write("look.py", f"def {hook}(*_):\n    pass\n")])
    with proxy.open("https://good.test/up", "POST", body=bytes(size)) as sock:
        assert read_reply(sock).status == 202
        if not client_leaves:
            proxy.records(1)
    eventually(lambda: len(origin.requests[0].body) == size)
    assert not proxy.records(1)[0]["aborted"]


def test_upload_that_is_larger_than_an_http2_window_arrives_whole(world, origins_ca):
    world.origin = EarlyOrigin(origins_ca)
    with contextlib.closing(world.origin):
        client, size = Client(world.start("allow: [good.test]")), 200_000
        client.until(lambda: client.h2.outbound_flow_control_window > size)
        number = client.send(head("/up", "POST", more=TRAILERS), end=False)
        for at in range(0, size, 10_000):
            client.h2.send_data(number, bytes(10_000), end_stream=at + 10_000 == size)
        client.flush()
        assert client.reply(number).status == 202
        eventually(lambda: world.origin.requests[0].has_ended)
        assert len(world.origin.requests[0].body) == size


def test_answer_that_streams_outlives_a_quiet_upload(world, origin, monkeypatch):
    @reads_body
    def ticks(handler):
        handler.start_events()
        for _ in range(15):
            handler.chunk(b"tick")
            time.sleep(0.1)
        handler.chunk(b"")

    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    origin.routes["/"] = ticks
    client = Client(world.start("allow: [good.test]"))
    seen = client.outcome(client.send(head("/", "POST"), b"x", end=False))
    assert (seen.body.count(b"tick"), seen.has_ended) == (15, True)
