"""The Python client over gRPC, where that differs from HTTP. `--transport=grpc` runs the rest on it."""

import contextlib
import pickle
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import tensorhold
from tensorhold.model.manifest import Layout, to_column
from tensorhold.model.versions import Draft, Ref
from tensorhold.transports import grpc_wire
from tests.checks import assert_same
from tests.servers import oldest_python


@pytest.fixture
def client(server):
    with server.client("grpc") as connected:
        yield connected


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16384, 1 << 20, (5 << 20) + 1])
def test_what_goes_in_by_one_transport_comes_out_by_the_other(server, client, name, size):
    state = {"w": np.random.default_rng(size).integers(0, 256, size, np.uint8), "blob": bytes(size)}
    with server.client("http") as other:
        for writer, reader in ((client, other), (other, pickle.loads(pickle.dumps(client)))):
            writer.save(state, name)
            assert_same(reader.load(name), state)
            state["w"] += 1


def test_fields_in_any_order_are_understood():
    assert bytes(grpc_wire.data_of("CallResponse", b"\x10\x01\x0a\x02hi")) == b"hi"
    assert bytes(grpc_wire.data_of("CallResponse", b"\x0a\x02no\x0a\x02hi")) == b"hi"


def test_errors_are_the_same_and_a_long_one_is_cut(server, client, name):
    errors = set()
    for transport in ("http", "grpc"):
        with server.client(transport) as each, pytest.raises(tensorhold.NotFoundError) as raised:
            each.load("never/saved")
        errors.add(repr(raised.value))
    assert len(errors) == 1
    with pytest.raises(tensorhold.InvalidDataError, match=r"^'%?é.*\.\.\.$"):
        client._service().call("place", Ref(name), "é%" * 20_000)
    with pytest.raises(tensorhold.DeniedError, match="the token is wrong"):
        tensorhold.Client(server.urls["grpc"], token="wrong").save(np.zeros(1 << 20), name)


def test_a_failure_to_make_a_pack_is_raised_as_it_is(client, name):
    def chunks():
        yield b"half"
        raise ZeroDivisionError

    service = client._service()
    with pytest.raises(ZeroDivisionError):
        service.put_pack(service.begin(Draft(name)), Layout(8, to_column([0]), to_column([8])), chunks())


def test_a_silent_or_absent_server_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = tensorhold.Client(f"grpc://127.0.0.1:{silent.getsockname()[1]}", token="x", timeout=0.2)
        with pytest.raises(tensorhold.DeadlineError, match="made no progress on names"):
            client.names()
    with pytest.raises(tensorhold.UnavailableError, match=r"cannot reach grpc://.*tensorhold serve"):
        client.names()


def test_the_default_token_is_found_and_goes_to_no_other_server(start_server):
    mine, heard = start_server(token=None), []
    url = f"grpc://localhost:{mine.grpc_port}"
    used = tensorhold.Client(url, timeout=5)
    used.save(1, "x")
    mine.kill()
    mine.start()
    assert used.load("x") == 1
    mine.kill()

    class Successor(grpc.GenericRpcHandler):
        def service(self, details):
            heard.append(dict(details.invocation_metadata))

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        successor = grpc.server(pool, [Successor()])
        successor.add_insecure_port(f"127.0.0.1:{mine.grpc_port}")
        successor.start()
        stack.callback(lambda: successor.stop(0).wait())
        with pytest.raises(tensorhold.Error, match="not as a Tensorhold server"):
            tensorhold.Client(url).names()
        with pytest.raises(tensorhold.UnavailableError, match="has stopped"):
            used.load("x", timeout=0.2)
    assert heard
    assert not any("authorization" in metadata for metadata in heard)


_BESIDE_OLDEST = """
import os, sys, grpc, numpy, tensorhold
state = numpy.arange(2_000_000)
tensorhold.save(state, sys.argv[1])
if not os.fork():
    try:
        tensorhold.load(sys.argv[1])
    except tensorhold.Error as error:
        sys.exit("spawn" not in str(error))
    sys.exit(1)
assert os.wait()[1] == 0
assert (tensorhold.load(sys.argv[1]) == state).all()
print(grpc.__version__)
"""


@pytest.mark.parametrize("oldest", [False, True])
def test_a_forked_child_gets_advice_and_the_oldest_grpcio_works(server, name, oldest):
    python = oldest_python() if oldest else sys.executable
    environment = server.environment | {"TENSORHOLD_URL": server.urls["grpc"], "no_proxy": ""}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment["http_proxy"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        command = [python, "-c", _BESIDE_OLDEST, f"th://{name}"]
        version = subprocess.check_output(command, env=environment, text=True, timeout=60).strip()
    project = tomllib.loads(Path(__file__).parent.with_name("pyproject.toml").read_text())["project"]
    assert (project["optional-dependencies"]["grpc"] == [f"grpcio>={version.removesuffix('.0')}"]) == oldest
