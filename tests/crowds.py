"""Clients that stall or trickle. Each is a generator that makes one small step when it is asked."""

import socket
import threading

import grpc

from tensorhold.formats import protos
from tensorhold.transports.grpc_wire import PACKAGE, SERVICE, messages_of
from tests.checks import dense_bytes, noise
from tests.servers import read_response

LARGE = "large"
"""The name that readers ask for. It must hold more than the buffers between server and client do."""
BODY, SMALL_BODY = dense_bytes(noise(2.2)), dense_bytes(noise(0.01))
_START_BYTES = (1 << 20) + 100


def _sending(server, data, at_once, status):
    """Some at once, then a byte a step, and the rest when told to finish."""
    with server.connect() as connection:
        connection.sendall(data[:at_once])
        while not (yield):
            if at_once < len(data) - 1:
                at_once += connection.send(data[at_once : at_once + 1])
        connection.sendall(data[at_once:])
        with connection.makefile("rb") as answers:
            assert read_response(answers)[0] == status


def http_head(server, name):
    return _sending(server, server.head("GET", "/v1/names"), 1, 200)


def http_small_upload(server, name):
    return _sending(server, server.head("PUT", f"/v1/data/{name}", len(SMALL_BODY)) + SMALL_BODY, 500, 201)


def http_upload(server, name):
    return _sending(server, server.head("PUT", f"/v1/data/{name}", len(BODY)) + BODY, _START_BYTES, 201)


def http_chunked_upload(server, name):
    head = server.head("PUT", f"/v1/data/{name}", None, "Transfer-Encoding: chunked")
    return _sending(server, head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY), _START_BYTES, 201)


def http_download(server, name):
    with server.connect() as connection, connection.makefile("rb") as answers:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.sendall(server.head("GET", f"/v1/data/{LARGE}", 0, "Connection: close"))
        assert answers.readline().split()[1] == b"200"
        while not (yield):
            answers.read(1000)
        assert answers.read().endswith(BODY[-100:])


def _message(kind, **fields):
    return protos.message(f"{PACKAGE}.{kind}")(**fields).SerializeToString()


def _channel(server):
    own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", own_connection)


def _call(server, channel, method, requests):
    metadata = [("authorization", f"Bearer {server.token}")]
    return channel.stream_stream(f"/{SERVICE}/{method}")(requests, timeout=200, metadata=metadata)


def grpc_upload(server, name):
    steps, finishing = threading.Semaphore(0), threading.Event()

    def requests():
        yield _message("PutRequest", header={"name": name, "size": len(BODY)})
        yield from messages_of([BODY[: (sent := _START_BYTES)]])
        while steps.acquire() and not finishing.is_set():
            yield from messages_of([BODY[sent : (sent := sent + 1)]])
        yield _message("PutRequest", data=BODY[sent:], commit=True)

    try:
        with _channel(server) as channel:
            answers = _call(server, channel, "Put", requests())
            while not (yield):
                steps.release()
            finishing.set()
            steps.release()
            assert len(list(answers)) == 1
    finally:
        finishing.set()
        steps.release()


def grpc_download(server, name):
    with _channel(server) as channel:
        answers = _call(server, channel, "Get", iter([_message("GetRequest", name=LARGE)]))
        next(answers)
        while not (yield):
            pass  # its least step would be a megabyte
        assert b"".join(answers).endswith(BODY[-100:])


def grpc_silence(server, name):
    with server.connect("grpc") as connection:
        connection.sendall(b"PRI * HT")
        while not (yield):
            pass


KINDS = {
    "http": [http_head, http_small_upload, http_upload, http_chunked_upload, http_download],
    "grpc": [grpc_upload, grpc_download, grpc_silence],
}
