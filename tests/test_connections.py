"""The lending of sockets to threads, and each way in which it could go wrong."""

import contextlib
import json
import os
import re
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import tensorhold
from tensorhold.model.manifest import Layout, to_column
from tensorhold.model.versions import Draft
from tensorhold.transports import wire
from tensorhold_server.blobs.aligned import BUFFER_BYTES, BufferPool
from tests.checks import assert_same, dense_bytes, noise
from tests.servers import connections, eventually, memory_kib, read_response

pytestmark = pytest.mark.one_machine


@contextlib.contextmanager
def connected(server):
    with server.connect() as connection, connection.makefile("rb") as answers:
        yield connection, answers


def put(server, name, data, *lines):
    return server.head("PUT", f"/v1/data/{name}", len(data), *lines) + data


@pytest.mark.parametrize("sizes", [(0.001, 3), (3, 3), (3, 0.001), (0.26, 0.26)], ids=str)
def test_pipelined_requests_keep_their_own_bodies(server, name, sizes):
    bodies = [dense_bytes(noise(size, seed)) for seed, size in enumerate(sizes)]
    puts = [put(server, f"{name}/{at}", body) for at, body in enumerate(bodies)]
    gets = [server.head("GET", f"/v1/data/{name}/{at}") for at in (0, 1)]
    with connected(server) as (connection, answers):
        connection.sendall(b"".join(puts + gets))
        responses = [read_response(answers) for _ in range(4)]
    assert [status for status, _, _ in responses] == [201, 201, 200, 200]
    assert [body == sent for (_, _, body), sent in zip(responses[2:], bodies, strict=True)] == [True, True]


@pytest.mark.parametrize("padding", [100, 300_000, 3_000_000])
def test_the_rest_of_a_refused_body_never_runs_as_a_request(server, client, name, padding):
    client.save("kept", name)
    hidden = server.head("DELETE", f"/v1/data/{name}?all=true")
    with connected(server) as (connection, answers):
        connection.sendall(
            put(server, f"{name}/bad", hidden * (padding // len(hidden) + 1), "Connection: close")
        )
        assert read_response(answers)[0] == 400
        assert answers.read() == b""
    with connected(server) as (connection, answers):
        connection.sendall(server.head("PUT", f"/v1/data/{name}/bad", 10**7) + b"\1" * 100)
        status, headers, _ = read_response(answers)
        assert (status, headers["connection"]) == (400, "close")
        connection.sendall(hidden)
        assert answers.read() == b""
    assert client.load(name) == "kept"


def test_100_continue_comes_before_the_body_is_awaited(server, name):
    data = dense_bytes(noise(2))
    with connected(server) as (connection, answers):
        connection.sendall(server.head("PUT", f"/v1/data/{name}", len(data), "Expect: 100-continue"))
        assert read_response(answers)[0] == 100
        connection.sendall(data)
        assert read_response(answers)[0] == 201


@pytest.mark.parametrize(
    "authorization", ["Authorization: Bearer wrong\r\n", "Authorization: Bearer é\r\n", ""]
)
@pytest.mark.parametrize("path", ["/v1/data/x", "/v1/calls/put_pack"])
def test_a_wrong_token_is_refused_before_the_body_is_read(server, path, authorization):
    with connected(server) as (connection, answers):
        head = (
            f"POST {path} HTTP/1.1\r\nHost: x\r\n{authorization}"
            f"Content-Length: {2**30}\r\nExpect: 100-continue\r\n\r\n"
        )
        connection.sendall(head.encode())
        status, headers, body = read_response(answers)
    assert (status, headers["www-authenticate"], json.loads(body)["code"]) == (401, "bearer", "denied")


@pytest.mark.parametrize("mebibytes", [0.01, 5])
def test_a_connection_that_ends_in_mid_body_stores_nothing(server, client, name, mebibytes):
    with connected(server) as (connection, answers):
        connection.sendall(put(server, name, dense_bytes(noise(mebibytes)))[:-1])
        connection.shutdown(socket.SHUT_WR)
        assert answers.read()[:12] in (b"", b"HTTP/1.1 400")
    assert client.names(name) == []


@pytest.mark.parametrize(("length", "cause"), [(2**22 - 1, "shorter"), (2**22 + 1, "longer")])
def test_a_pack_whose_size_lies_is_refused(server, client, name, length, cause):
    upload = client._service().begin(Draft(name))
    body = wire.encode_arguments((upload, Layout(2**22, to_column([0]), to_column([2**22])))) + bytes(length)
    with connected(server) as (connection, answers):
        connection.sendall(server.head("POST", "/v1/calls/put_pack", len(body)) + body)
        status, _, problem = read_response(answers)
    assert (status, cause in problem.decode()) == (400, True)


def test_a_slow_reader_gets_the_right_bytes_while_memory_is_reused(server, client, name):
    for seed in (1, 2):
        client.save(noise(24, seed), f"{name}/{seed}")
    with connected(server) as (connection, answers):
        connection.sendall(server.head("GET", f"/v1/data/{name}/1"))
        answers.peek(1)
        assert server.curl(f"/v1/data/{name}/2", "-f", "-o", os.devnull).returncode == 0
        client.save(noise(24, 3), f"{name}/3")
        same = read_response(answers)[2] == dense_bytes(noise(24, 1))
    assert same


def test_an_endless_head_is_cut_short(server):
    with connected(server) as (connection, answers):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert read_response(answers)[0] == 400


def stall(server, count, stack):
    """Half of them stop sending, and half stop reading."""
    request = put(server, "stalled", dense_bytes(noise(12)))[: 2**20]
    for number in range(count):
        connection = stack.enter_context(server.connect())
        connection.sendall(request if number % 2 else server.head("GET", "/v1/data/big"))
    eventually(lambda: len(server.files("unfinished")) == count // 2)


def test_stalled_clients_block_neither_others_nor_a_stop(start_server):
    server = start_server()
    client, state = server.client(timeout=20), noise(80)
    client.save(state, "big")
    with contextlib.ExitStack() as stack:
        stall(server, 128, stack)
        client.save(state[::-1], "other")
        assert_same(client.load("other"), state[::-1])
        assert memory_kib(server.process.pid, "VmHWM") < 400_000
        assert server.stop() == 0
    assert "Cancel" not in server.log
    assert server.files("unfinished") == []


def test_aborted_and_silent_clients_leak_nothing(start_server):
    server = start_server(idle_timeout=3)
    server.client().save(noise(40), "big")
    stored = server.bulk_files()

    before = connections(server)
    for _ in range(3):
        with contextlib.ExitStack() as stack:
            stall(server, 32, stack)
        eventually(lambda: connections(server) <= before and server.bulk_files() == stored)
    with contextlib.ExitStack() as stack:
        stall(server, 8, stack)
        eventually(lambda: connections(server) <= before and server.bulk_files() == stored)


def test_a_silent_small_body_gets_a_timeout(start_server):
    server = start_server(idle_timeout=0.2)
    with connected(server) as (connection, answers):
        connection.sendall(server.head("PUT", "/v1/data/x", 50))
        assert read_response(answers)[0] == 408


def test_a_stop_lets_an_upload_under_way_finish(start_server):
    server, data = start_server(), dense_bytes(noise(8))
    request = put(server, "x", data)
    with connected(server) as (connection, answers):
        connection.sendall(request[: 2**21])
        eventually(lambda: server.files("unfinished"))
        server.process.terminate()
        eventually(lambda: "event=stopping" in server.log)
        time.sleep(0.2)
        connection.sendall(request[2**21 :])
        assert read_response(answers)[0] == 201
    assert server.process.wait(20) == 0
    assert_same(server.start().client().load("x"), noise(8))


def test_buffers_return_after_a_failure_and_stay_out_of_forks():
    pool = BufferPool(1)
    with pytest.raises(tensorhold.Error), pool.borrow() as first:
        raise tensorhold.Error
    with pool.borrow() as again, pool.borrow() as spare:
        assert again is first
        assert len(spare) < len(first) == BUFFER_BYTES
        maps = Path("/proc/self/smaps").read_text()
    address = np.frombuffer(first, "uint8").ctypes.data
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", maps, re.MULTILINE | re.DOTALL)
    (flags,) = [flags for start, stop, flags in regions if int(start, 16) <= address < int(stop, 16)]
    assert "dc" in flags.split()
