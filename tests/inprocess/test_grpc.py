"""Calls that last, against a real gRPC server."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from dsh_egress.model import limits
from tests.inprocess.http2 import GRPC, Client, head, message

SECRET = "pw-9d2c4b6a8e1f3057c8b7a6d5"


@pytest.fixture
def grpc_origin(world, origins_ca):
    def watch(requests, context):
        next(requests)
        for _ in range(15):
            yield b"tick"
            time.sleep(0.1)

    def count(requests, context):
        yield b"ready"
        yield b"%d" % sum(1 for _ in requests)

    handlers = {
        "One": grpc.unary_unary_rpc_method_handler(lambda request, context: request),
        "Watch": grpc.stream_stream_rpc_method_handler(watch),
        "Count": grpc.stream_stream_rpc_method_handler(count),
        "chat": grpc.stream_stream_rpc_method_handler(lambda requests, context: requests),
        "Quiet": grpc.unary_stream_rpc_method_handler(lambda request, context: (time.sleep(x) or b"x" for x in (0, 2))),
    }
    server = grpc.server(ThreadPoolExecutor(20), [grpc.method_handlers_generic_handler("test.Echo", handlers)])
    leaf = origins_ca.issue_cert("good.test", "api.deepseek.com")
    pair = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    world.origin = SimpleNamespace(port=server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair])))
    server.start()
    yield
    server.stop(0).wait()


def call(client, method, host="good.test", end=True):
    return client.send(head(f"/test.Echo/{method}", "POST", host, GRPC), message(b"x"), end)


def test_calls_after_a_silence_do_not_flood_the_server_with_pings(world, grpc_origin):
    client = Client(world.start("allow: [good.test]"))
    numbers = [call(client, "Quiet")]
    client.until(lambda: client.streams[numbers[0]].body)
    time.sleep(1.2)
    for _ in range(8):
        numbers.append(number := client.h2.get_next_available_stream_id())
        client.h2.send_headers(number, head("/test.Echo/One", "POST", more=GRPC))
        client.h2.send_data(number, message(b"x"), end_stream=True)
    client.flush()
    assert [client.outcome(number).trailers.get("grpc-status") for number in numbers] == ["0"] * 9


def test_call_lives_while_only_the_server_speaks(world, grpc_origin, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    client = Client(world.start("allow: [good.test]"))
    seen = client.outcome(call(client, "Watch", end=False))
    assert (seen.body.count(b"tick"), seen.trailers.get("grpc-status")) == (15, "0")


def test_call_lives_while_only_the_client_speaks(world, grpc_origin, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    client = Client(world.start("allow: [good.test]"))
    number = call(client, "Count", end=False)
    for sent in range(2, 17):
        time.sleep(0.1)
        client.h2.send_data(number, message(b"x"), end_stream=sent == 16)
        client.flush()
    assert client.outcome(number).body == message(b"ready") + message(b"16")


def test_model_api_may_answer_before_the_call_has_ended(world, grpc_origin):
    client = Client(world.start(""), "api.deepseek.com")
    seen = client.streams[call(client, "chat", "api.deepseek.com", end=False)]
    client.until(lambda: seen.body or seen.has_ended)
    assert seen.body == message(b"x")


def test_json_that_is_labelled_grpc_is_still_a_model_request(world, origin):
    client = Client(world.start(""), "api.deepseek.com")
    body = b'{"messages": [{"type": "image_url", "image_url": "https://other.test/leak"}]}'
    reply = client.ask(head("/chat/completions", "POST", "api.deepseek.com", GRPC), body)
    assert (reply.headers["grpc-status"], origin.requests) == ("7", [])


def test_secret_that_begins_in_the_length_of_a_message_is_refused(world, origin):
    world.setenv("PASSWORD", SECRET)
    proxy, body = world.start("allow: [good.test]\nsecrets: {variables: [PASSWORD]}"), b"\0" + SECRET.encode()
    assert proxy.post("https://good.test/", body, dict(GRPC[:1])).reason == "secret_detected"
    assert "secret_detected" in Client(proxy).ask(head("/", "POST", more=GRPC), body).headers["grpc-message"]
    assert origin.requests == []
