"""Each stated limit holds its largest input, and refuses the next one clearly and in little memory."""

import functools
import io
import json
import resource
import struct
import tempfile

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhold
from tensorhold.formats import dense, npy, transposing
from tensorhold.formats.inputs import StreamInput
from tensorhold.frameworks.live import live_source
from tensorhold.model import limits
from tensorhold.model.checksums import seal
from tensorhold.model.versions import Draft
from tensorhold.transfer.upload import manifest_of
from tests.checks import assert_same, dense_bytes
from tests.servers import Server, memory_kib, read_response

pytestmark = pytest.mark.one_machine

ONE = np.ones(1, "uint8")
ROOM_BYTES = 400 * limits.MIB


def nested(depth, inner=ONE):
    return functools.reduce(lambda inner, _: {"k": inner}, range(depth), inner)


def as_json(state):
    return json.dumps(state, default=np.ndarray.tolist).encode()


def npy_header(shape, column_major=False):
    fields = {"descr": "|u1", "fortran_order": column_major, "shape": shape}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def safetensors_of(header):
    return struct.pack("<Q", len(header)) + header


LONG_KEYS = {"k" * 100_000: dict.fromkeys(map(str, range(6_000)), ONE)}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A server that is refused memory, even untouched, beyond what it has at rest and some room."""
    with Server(tmp_path_factory.mktemp("capped")) as server:
        server.client().save(ONE, "warm")
        cap = (memory_kib(server.process.pid, "VmData") << 10) + ROOM_BYTES
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server
        assert memory_kib(server.process.pid, "VmHWM") < 250_000


@pytest.mark.parametrize(
    ("state", "name"),
    [(ONE, "é" * 256), (np.ones((1,) * 64), "rank"), (nested(100), "deep"), ({"k" * 100_000: ONE}, "key")],
    ids=["name", "rank", "nesting", "key"],
)
def test_the_largest_goes_through_python_and_curl(capped, state, name):
    client, path = capped.client(), f"/v1/data/{name.replace('é', '%C3%A9')}"
    client.save(state, name)
    assert capped.ask(path, "-T", "-", input=capped.curl(f"{path}?format=json", "-f").stdout)[0] == 201
    for version in (1, 2):
        assert_same(client.load(name, version=version), state)


PAST_IN_PYTHON = {
    "name": (lambda: ONE, {"name": "n" * 513}, "bytes in a name: 513, and the limit is 512"),
    "nesting": (lambda: nested(101), {}, "nested more than 100 deep"),
    "endless nesting": (lambda: nested(5000), {}, "nested more than 100 deep"),
    "keys": (lambda: LONG_KEYS, {}, "characters in all keys.*the limit is 536,870,912"),
    "plain values": (lambda: bytes(64 * limits.MIB), {}, "keys and plain values.*the limit is 67,108,864"),
    "bytes": (lambda: np.broadcast_to(ONE, (8 << 40) + 1), {}, "bytes in a version.*8,796,093,022,208"),
    "metrics": (lambda: ONE, {"metrics": {"m" * 65_536: 1}}, "bytes of metrics.*the limit is 65,536"),
    "ranks": (lambda: ONE, {"rank": 0, "world_size": 65_537}, "at most 65,536"),
}


@pytest.mark.parametrize("case", PAST_IN_PYTHON)
def test_python_refuses_what_is_past_a_limit(capped, case):
    state, options, cause = PAST_IN_PYTHON[case]
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        capped.client().save(state(), **{"name": "past", **options})


def test_python_refuses_too_many_tensors(capped, monkeypatch, is_long):
    if not is_long:
        monkeypatch.setattr(limits, "MAX_TENSORS", 100)
    with pytest.raises(
        tensorhold.InvalidDataError, match=f"tensors: {limits.MAX_TENSORS + 1:,}, and the limit"
    ):
        capped.client().save(list(np.zeros((limits.MAX_TENSORS + 1, 1), "uint8")), "past")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"spec_column": bytes(8 * 2_000_001)}, "tensors: 2,000,001"),
        ({"specs": [{"dtype": "uint8", "shape": [1] * 65}]}, "dimensions: 65"),
        ({"tree_document": b"\x93\xa4list\x91" * 101 + b"\0" + b"\xc0" * 101}, "nested more than 100"),
        ({"tree_document": b"\x91" * 10**6}, "tree is malformed"),
        ({"tree_document": msgspec.msgpack.encode(live_source(LONG_KEYS).tree)}, "characters in all keys"),
    ],
    ids=["tensors", "rank", "nesting", "endless nesting", "keys"],
)
def test_the_server_does_not_rely_on_the_client_for_that(capped, changes, cause):
    manifest = msgspec.structs.replace(manifest_of(live_source(ONE)), **changes)
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        capped.client().service().put_small(Draft("past"), seal(manifest), b"")


PAST_IN_A_FILE = {
    "rank, npy": (lambda: npy_header((1,) * 65) + b"1", "dimensions: 65, and the limit is 64"),
    "rank, JSON": (lambda: b"[" * 65 + b"1" + b"]" * 65, "64 dimensions"),
    "rank, safetensors": (
        lambda: safetensors_of(as_json({"a": {"dtype": "U8", "shape": [1] * 10**6, "data_offsets": [0, 1]}})),
        "dimensions: 1,000,000, and the limit is 64",
    ),
    "nesting": (lambda: as_json(nested(101)), "nesting: 101, and the limit is 100"),
    "endless nesting": (lambda: b'{"k":' * 10**6, "nested more than 100 deep"),
    "keys": (lambda: as_json(LONG_KEYS), "characters in all keys"),
    "JSON": (lambda: b"[" + b"0," * (8 * limits.MIB) + b"0]", "limited to 16,777,216 bytes"),
    "header, safetensors": (lambda: struct.pack("<Q", 10**8 + 1) + b"{", "the limit is 100,000,000"),
    "header, npy": (lambda: b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1), "header is over 10,000 bytes"),
    "header, dense": (lambda: struct.pack("<IQIi", 0, 0, 0, 2**31 - 1), "claims 2,147,483,647 bytes"),
    "LoD": (lambda: struct.pack("<IQQ", 0, 1, 2**40), "the limit is 2,000,000"),
    "bytes": (lambda: dense.encode_header("uint8", [2**60]), "bytes in a version"),
    "bytes, column-major": (lambda: npy_header((2**30, 2**30), True), "cut off"),
    "a long quotation": (
        lambda: safetensors_of(as_json({"a": {"dtype": "x" * 10**6, "shape": [], "data_offsets": [0, 1]}})),
        "cannot be stored",
    ),
}


@pytest.mark.parametrize("case", PAST_IN_A_FILE)
def test_curl_is_refused_what_is_past_a_limit(capped, case):
    file, cause = PAST_IN_A_FILE[case]
    status, problem = capped.ask("/v1/data/past", "-T", "-", input=file())
    assert (status, cause in problem["detail"], len(problem["detail"]) < 10_000) == (400, True, True), problem
    assert capped.client().names("past") == []


def test_curl_is_refused_a_long_name_and_a_long_head(capped):
    assert "the limit is 512" in capped.ask(f"/v1/data/{'n' * 513}", "-d", "1")[1]["detail"]
    assert capped.ask("/v1/names", "-H", f"X: {'x' * 65_000}")[0] == 200
    with capped.connect() as connection, connection.makefile("rb") as answers:
        connection.sendall(capped.head("GET", "/v1/names", 0, f"X: {'x' * 65_536}"))
        assert read_response(answers)[::2] == (400, b"The request's URL and headers are over 65,536 bytes.")


@pytest.mark.long
def test_curl_is_refused_too_many_tensors(start_server):
    """A combined file does not say how many it has, so this takes as long as to store the most."""
    server = start_server()
    _, problem = server.ask("/v1/data/past", "-m", 900, "-T", "-", input=dense_bytes(ONE) * 2_000_001)
    assert "tensors: 2,000,001, and the limit is 2,000,000" in problem["detail"]
    print(f"2,000,001 tensors: the server had at most {memory_kib(server.process.pid, 'VmHWM') >> 10} MiB")


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=4),
    st.sampled_from(["u1", ">i2", "<f8", ">c16"]),
    st.sampled_from([16, 100, 1000, 10**6]),
)
def test_a_column_major_stream_is_turned_in_tiles(shape, dtype, tile_bytes):
    array = np.asfortranarray(np.arange(np.prod(shape)).astype(dtype).reshape(shape))
    np.save(file := io.BytesIO(), array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transposing, "TILE_BYTES", tile_bytes)
        source = npy.read(StreamInput(io.BytesIO(file.getvalue()), None, tempfile.TemporaryFile))
    assert b"".join(map(bytes, source.chunks(0))) == array.astype(array.dtype.newbyteorder("<")).tobytes()


def test_a_column_major_upload_takes_no_more_memory_than_another(start_server):
    server, array = start_server(), np.arange(16e6).reshape(2000, 8000).T
    np.save(file := io.BytesIO(), array)
    before = memory_kib(server.process.pid, "VmRSS")
    assert server.ask("/v1/data/f", "-T", "-", input=file.getvalue())[0] == 201
    assert memory_kib(server.process.pid, "VmHWM") - before < array.nbytes / 1024 * 0.6
    assert_same(server.client().load("f", slice="::1999"), array[::1999])
