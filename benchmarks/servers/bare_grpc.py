"""grpcio with no protobuf, which drops what it gets: `python -m benchmarks.servers.bare_grpc PORT`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

MESSAGE = os.urandom(2**20)

if __name__ == "__main__":
    methods = {
        "Up": grpc.stream_unary_rpc_method_handler(lambda messages, _: b"%d" % sum(map(len, messages))),
        "Down": grpc.unary_stream_rpc_method_handler(lambda count, _: iter([MESSAGE] * int(count))),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Bare", methods)])
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
