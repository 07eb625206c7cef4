"""A gRPC echo server, given its key and certificate in one file; without one, its client."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

if len(sys.argv) > 1:
    pem = Path(sys.argv[1]).read_bytes()
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Many": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_secure_port("[::]:50051", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()
    server.wait_for_termination()
else:
    channel = grpc.secure_channel("rpc.test:50051", grpc.ssl_channel_credentials())
    one = channel.unary_unary("/Echo/One")(b"one", timeout=30)
    print(one, list(channel.stream_stream("/Echo/Many")(iter([b"a", b"b"]), timeout=30)))
