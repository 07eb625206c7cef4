"""A gRPC echo server, given `serve` and its key and certificate in one file. Otherwise, one of its clients."""

import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def serve(path):
    def fail(_, context):
        context.set_trailing_metadata([("detail", "kept")])
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    pem = Path(path).read_bytes()
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Many": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_secure_port("[::]:50051", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port("[::]:50052")
    server.start()
    server.wait_for_termination()


def secure(host="rpc.test"):
    return grpc.secure_channel(f"{host}:50051", grpc.ssl_channel_credentials())


def in_turns(channel, messages):
    """Each is sent only once the one before it has come back."""
    waiting = queue.Queue()
    answers = channel.stream_stream("/Echo/Many")(iter(waiting.get, None), timeout=120)
    for message in messages:
        waiting.put(message)
        yield next(answers)
    waiting.put(None)
    assert list(answers) == []


def talk(transport="tls"):
    channel = secure() if transport == "tls" else grpc.insecure_channel("rpc.test:50052")
    one, large = channel.unary_unary("/Echo/One"), bytes(range(256)) * 12_000
    print(one(b"one", timeout=30), one(large, timeout=30) == large, list(in_turns(channel, [b"a", b"b"])))
    try:
        channel.unary_unary("/Echo/Fail")(b"", timeout=30)
    except grpc.RpcError as error:
        print(error.code().name, error.details(), dict(error.trailing_metadata()))


def leak(path):
    print(list(in_turns(secure(), [b"fine"])))
    try:
        secure().unary_unary("/Echo/One")(Path(path).read_bytes() * 9, timeout=30, compression=grpc.Compression.Gzip)
    except grpc.RpcError as error:
        print(error.code().name, error.details())
    try:
        list(in_turns(secure(), [b"fine", Path(path).read_bytes()]))
    except grpc.RpcError as error:
        print(error.code().name, error.details())


def measure(host):
    """Milliseconds for a call, for a turn of a stream, and for a MiB each way."""
    channel = secure(host)
    one, mib = channel.unary_unary("/Echo/One"), bytes(1 << 20)
    one(b"")
    for count, work in (
        (1000, lambda: [one(b"x" * 100) for _ in range(1000)]),
        (1000, lambda: list(in_turns(channel, [b"x" * 100] * 1000))),
        (100, lambda: sum(map(len, channel.stream_stream("/Echo/Many")(iter([mib] * 100))))),
    ):
        began = time.perf_counter()
        work()
        print((time.perf_counter() - began) * 1000 / count)


{"serve": serve, "talk": talk, "leak": leak, "measure": measure}[sys.argv[1]](*sys.argv[2:])
