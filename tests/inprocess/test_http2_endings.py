"""HTTP/2: bodies arrive whole, streams share their connection fairly, and what a connection held is given back."""

import asyncio
import contextlib
import os
import struct
import time

import pytest
from h2.settings import SettingCodes

from dsh_egress.model import limits
from dsh_egress.secrets.upload import UploadScanner
from tests.e2e.lab.client import eventually
from tests.e2e.lab.origin import raw
from tests.inprocess.http2 import TRAILERS, Client, head


def endless(handler):
    handler.start_events()
    while True:
        handler.chunk(bytes(1 << 16))


def silent(handler):
    handler.start_events()
    handler.chunk(b"one")
    handler.rfile.read()


def test_upload_may_end_in_an_empty_frame_while_we_dial(world, origin):
    usual, may_go_on = world.names.resolve, []

    async def resolve(host):
        may_go_on.append(False)
        while not may_go_on[-1]:
            await asyncio.sleep(0.05)
        return await usual(host)

    world.names.resolve = resolve
    client = Client(world.start("allow: [good.test]"))
    number = client.send(head("/up", "POST"), b"data", end=False)
    eventually(lambda: may_go_on)
    client.h2.end_stream(number)
    client.flush()
    may_go_on.append(True)
    assert (client.reply(number).status, origin.requests[0].body) == (200, b"data")


def test_upload_is_whole_if_it_ends_during_a_scan(world, origin, monkeypatch):
    usual, scanned = UploadScanner.scan, []

    async def scan(self, data):
        scanned.append(data)
        await asyncio.sleep(0.2 if data.startswith(b"second") else 0)
        await usual(self, data)

    monkeypatch.setattr(UploadScanner, "scan", scan)
    world.setenv("PASSWORD", "pw-9d2c4b6a8e1f3057c8b7a6d5")
    client = Client(world.start("allow: [good.test]\nsecrets: {variables: [PASSWORD]}"))
    number = client.send(head("/up", "POST"), b"first ", end=False)
    eventually(lambda: b"first " in scanned)
    client.h2.send_data(number, b"second pw-9d2")
    client.flush()
    eventually(lambda: b"second pw-9d2" in scanned)
    client.h2.end_stream(number)
    client.flush()
    assert (client.reply(number).status, origin.requests[0].body) == (200, b"first second pw-9d2")


def test_downloads_do_not_starve_a_later_stream(world, origin):
    origin.routes["/big"] = endless
    client = Client(world.start(""))
    downloads = [client.streams[client.send(head("/big"))] for _ in range(6)]
    client.until(lambda: downloads[0].body)
    time.sleep(0.3)
    small, received = client.streams[client.send(head("/small"))], 0
    while not small.has_ended and received < 200 * limits.MIB:
        client.step()
        for download in downloads:
            received, download.body = received + len(download.body), b""
    assert small.body == b"hello"


def test_broken_tls_record_gives_back_the_places_of_its_streams(world, origin):
    origin.routes["/"] = silent
    proxy = world.start("")
    client = Client(proxy)
    streams = [client.streams[client.send(head())] for _ in range(5)]
    client.until(lambda: all(stream.body for stream in streams))
    os.write(client.sock.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
    assert len(proxy.records(5)) == 5
    eventually(lambda: not proxy.open_connections)
    assert proxy._server.occupancy.streams == 0


def test_idle_connections_make_room_for_a_stream(world, origin, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 8)
    proxy = world.start("")
    with contextlib.ExitStack() as idle:
        for _ in range(8):
            idle.enter_context(proxy.connect())
        eventually(lambda: proxy.open_connections == 8)
        assert Client(proxy).ask(head()).status == 200


def test_connection_to_the_origin_is_closed_when_the_client_goes_during_a_held_body(world, origin):
    proxy = world.start("allow: [good.test]")
    client = Client(proxy)
    assert client.ask(head()).status == 200
    time.sleep(0.1)
    client.send(head("/v1/traces", "POST"), b"{", end=False)
    time.sleep(0.2)
    client.sock.close()
    assert len(proxy.records(2)) == 2
    proxy._loop.call_soon_threadsafe(proxy.proxy.guard.gate.close_unused)
    eventually(lambda: not origin.open)


def test_client_that_opens_streams_and_never_reads_loses_its_connection(world, origin, monkeypatch):
    monkeypatch.setattr(limits, "HTTP2_STREAMS", 8)
    origin.routes["/big"] = endless
    proxy = world.start("deny: [{host: good.test, paths: [/]}]")
    client = Client(proxy)
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    client.h2.increment_flow_control_window(1 << 30)
    client.send(head("/big"))
    time.sleep(0.5)
    block = b"\x82\x87\x84\x01\x09good.test"
    with contextlib.suppress(OSError):
        for number in range(3, 6000, 2):
            client.sock.sendall(struct.pack(">IBI", len(block) << 8 | 1, 5, number) + block)
            time.sleep(0.02 if number < 60 else 0)
    eventually(lambda: not proxy.open_connections)


def test_asking_for_trailers_skips_no_addon_and_no_kept_connection(world, origin):
    addon = world.write("edit.py", "def response(flow):\n    flow.response.content = b'edited' * 50_000\n")
    client = Client(world.start("", addon=[addon]))
    assert [client.ask(head(more=TRAILERS)).body == b"edited" * 50_000 for _ in range(10)] == [True] * 10
    assert len(origin.connections) <= 2


@pytest.mark.parametrize(
    "answer",
    [
        b"204 No Content\r\nContent-Length: 5",
        b"200 OK\r\nX-A: a\x01b\r\nContent-Length: 0",
        b"200 OK\r\nTE: gzip\r\nContent-Length: 0",
    ],
)
def test_field_that_only_http1_overlooks_is_dropped(world, origin, answer):
    origin.routes["/"] = raw(b"HTTP/1.1 %s\r\n\r\n" % answer)
    headers = Client(world.start("")).ask(head()).headers
    assert headers in ({":status": "204"}, {":status": "200", "content-length": "0"})


def test_trailers_survive_an_addon_that_reads_the_response(world, h2_origin):
    client = Client(world.start("", addon=[world.write("look.py", "def response(flow):\n    pass\n")]))
    assert client.outcome(client.send(head(more=TRAILERS))).trailers == {"x-trailer": "last"}
