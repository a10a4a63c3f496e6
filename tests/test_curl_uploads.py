"""Every kind of file that curl can bring, in every way that it can send one."""

import base64
import hashlib
import io
import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from tensorhold.model.tensors import DenseTensor, SelectedRows
from tests.checks import assert_same, dense_bytes, noise, paddle, random_array
from tests.servers import memory_kib

WAYS = ["-T", "pipe", "--data-binary", "-F"]
ARRAY = random_array("float32", (2, 3))


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def safetensors_bytes(header, elements=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + elements


def entry(start, stop, shape=(4,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.fixture
def send(server, name, tmp_path):
    def upload(data, query="", way="-T", *options):
        (path := tmp_path / "file").write_bytes(data)
        target = {"-T": path, "pipe": "-", "-F": f"file=@{path}"}.get(way, f"@{path}")
        arguments = ["-T" if way == "pipe" else way, target, *options]
        return server.ask(f"/v1/data/{name}?{query}", *arguments, input=data)

    return upload


@pytest.fixture
def refused(send, client, name):
    def detail(*arguments):
        status, problem = send(*arguments)
        assert 400 <= status < 500
        assert client.names(name) == []
        return problem["detail"]

    return detail


@pytest.mark.parametrize("rows", [2, 1500], ids=["small", "streamed"])
@pytest.mark.parametrize("way", WAYS)
def test_every_format_every_way(send, client, name, way, rows):
    array = random_array("float32", (rows, 900))
    tree = {
        "b.weight": array,
        "a/x": random_array("int8", (5,)),
        "none": np.zeros((0, 2)),
        "one": np.array(1),
    }
    records = [array, DenseTensor(array[:2], lod=[[0, 2]]), np.zeros(0), array[::-1], np.array(True)]
    several = dense_bytes(array) + dense_bytes(array[:2], [[0, 2]]) + b"".join(map(dense_bytes, records[2:]))
    for data, query, expected in [
        (dense_bytes(array), "", array),
        (several, "", records),
        (npy_bytes(array), "", array),
        (npy_bytes(np.asfortranarray(array)), "", array),
        (npy_bytes(array.astype(">f4")), "", array.astype(">f4")),
        (npy_bytes(array.astype(">f4").T), "", array.astype(">f4").T),
        (array.tobytes(), f"dtype=float32&shape={rows},900", array),
        (npy_bytes(array), f"dtype=float32&shape={rows},900", array),
        (dense_bytes(array), f"dtype=float32&shape={rows},900", array),
        (b"[[1, 2],\n [3, 4]]\n", "", np.array([[1, 2], [3, 4]])),
    ]:
        assert send(data, query, way)[0] == 201
        assert_same(client.load(name), expected)
    assert send(safetensors.numpy.save(tree, {"format": "np"}), "", way)[0] == 201
    loaded = client.load(name)
    assert_same({key: loaded[key] for key in tree}, tree)
    assert (len(loaded), loaded.metadata) == (len(tree), {"format": "np"})


@pytest.mark.parametrize("mebibytes", [0.001, 0.8, 3])
@pytest.mark.parametrize("way", WAYS)
def test_an_offer_of_http2_is_declined_and_the_body_kept(send, client, name, way, mebibytes):
    assert send(npy_bytes(noise(mebibytes)), "", way, "--http2")[0] == 201
    assert_same(client.load(name), noise(mebibytes))


def test_many_small_records_stream(send, client, name):
    arrays = list(random_array("int32", (9000, 256)))
    assert send(b"".join(map(dense_bytes, arrays)), "", "pipe")[0] == 201
    assert np.array_equal(client.load(name), arrays)


@pytest.mark.paddle
@pytest.mark.parametrize("count", [0, 1, 3, 200])
def test_selected_rows_that_paddle_wrote(server, send, client, name, count):
    array, rows = random_array("float32", (3, 2)), paddle.base.core.SelectedRows(list(range(count)), 500)
    rows.get_tensor().set(array, paddle.CPUPlace())
    data = paddle.base.core.save_selected_rows_to_memory(rows)
    send(data)
    assert_same(client.load(name), SelectedRows(array, rows=range(count), height=500))
    assert server.curl(f"/v1/data/{name}", "-f").stdout == data


def test_every_safetensors_dtype_in_and_out(server, send, client, name):
    kinds = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    )
    kinds += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    tree = {
        kind: torch.ones(3, 8, dtype=torch.uint8).view(getattr(torch, kind)) for kind in sorted(kinds.split())
    }
    send(written := safetensors.torch.save(tree))
    assert_same(dict(sorted(client.load(name, framework="torch").items())), tree)
    found = safetensors.deserialize(server.curl(f"/v1/data/{name}", "-f").stdout)
    assert dict(found) == dict(safetensors.deserialize(written))


@pytest.mark.parametrize(
    "query",
    [
        "dtype=Float32&shape=2,3",
        "dtype=fp32&shape=2x3",
        "dtype=f4&shape=(2,%203)",
        "dtype=%3Cf4&shape=%5B2+3%5D",
    ],
)
def test_spellings_of_dtypes_and_shapes(send, client, name, query):
    send(ARRAY.tobytes(), query)
    assert_same(client.load(name), ARRAY)


@pytest.mark.parametrize(
    ("array", "shape"),
    [
        (np.zeros(8, "uint8"), "(8,)"),
        (np.array(3, "uint8"), "()"),
        (np.zeros((4, 0), "uint8"), "4x0"),
        (np.frombuffer(b"\x80\x04PK", "uint8"), "4"),
        (np.frombuffer(b"[abc", "uint8"), "4"),
        (np.frombuffer(npy_bytes(ARRAY), "uint8"), "152"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_bytes_that_look_like_something_else(send, client, name, array, shape):
    send(array.tobytes(), f"dtype=uint8&shape={shape}")
    assert_same(client.load(name), array)


@pytest.mark.parametrize(
    ("text", "query", "expected"),
    [
        ("[1, 2.5]", "", np.array([1, 2.5])),
        ("[true, false]", "", np.array([True, False])),
        ("7", "", np.array(7)),
        ("[[], []]", "", np.zeros((2, 0))),
        ('[NaN, "-Infinity"]', "dtype=f2", np.array([np.nan, -np.inf], "f2")),
        ("[0.1, 2]", "dtype=float32", np.array([0.1, 2], "float32")),
        ("[1, 2.0, 3, 4]", "dtype=int8&shape=2x2", np.array([[1, 2], [3, 4]], "int8")),
        ("[18446744073709551615]", "dtype=uint64", np.array([2**64 - 1], "uint64")),
        ('{"loss": NaN}', "", {"loss": float("nan")}),
        ('{"shape": [1, 2], "data": [1, 2]}', "", np.array([[1, 2]])),
        ('{"shape": [2.0], "dtype": "i2", "data": [1.0, 2.0]}', "", np.array([1, 2], "i2")),
        ('[{"dtype": "i1", "data": [1]}]', "", [np.ones(1, "i1")]),
        ("[[1, 2]]", "dtype=complex64", np.array([1 + 2j], "complex64")),
        ('{"w": [1], "cfg": {"é": 3, "n": ["a"]}}', "", {"w": np.array([1]), "cfg": {"é": 3, "n": ["a"]}}),
        ('{"dtype": "i2", "data": [1], "lod": [[0, 1]]}', "", DenseTensor(np.ones(1, "i2"), lod=[[0, 1]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json(send, client, name, text, query, expected, encoding):
    assert send(f"{text}\r\n".encode(encoding), query)[0] == 201
    assert_same(client.load(name), expected)


def torch_file():
    torch.save({"w": torch.ones(1)}, file := io.BytesIO())
    return file.getvalue()


BAD = {
    "ragged": (b"[[1, 2], [3]]", "", "differ in length"),
    "deep": (b"[" * 80 + b"1" + b"]" * 80, "", "nested too deep"),
    "very deep": (b"[" * 100_000, "", "JSON is malformed"),
    "null": (b"[1, null]", "", "null, which is not a number"),
    "text": (b'["1"]', "", "not a number"),
    "mixed": (b"[true, 2]", "", "mixes"),
    "too large": (b"[300]", "dtype=int8", "does not fit int8"),
    "negative": (b"[-1]", "dtype=uint8", "does not fit uint8"),
    "fraction": (b"[1.5]", "dtype=int32", "does not fit int32"),
    "no bool": (b"[2]", "dtype=bool", "does not fit bool"),
    "overflow": (b"[1e6]", "dtype=float16", "does not fit float16"),
    "overflow in the text": (b"[1e999]", "", "does not fit float64"),
    "rounded integer": (b"[0.5, 9007199254740993]", "", "does not fit float64"),
    "other shape": (b"[[1, 2, 3], [4, 5, 6]]", "shape=3,2", "not [3, 2]"),
    "fraction in a shape": (b'{"shape": [1.5], "data": [1]}', "", "shape[0]"),
    "two dtypes": (b'{"dtype": "f4", "data": [1]}', "dtype=int8", "contradicts"),
    "key twice": (b'{"a": [1], "a": [2]}', "", "one key twice"),
    "JSON LoD": (b'{"dtype": "i2", "data": [1], "lod": [[0, 2]]}', "", "invalid LoD"),
    "JSON or raw": (b"[1.5,2.5,3]\n", "dtype=float32&shape=3", "format=json or format=raw"),
    "dense LoD": (dense_bytes(ARRAY, [[0, 1]]), "", "invalid LoD"),
    "raw alone": (ARRAY.tobytes(), "", "raw bytes need both dtype= and shape="),
    "raw zeros alone": (bytes(64), "dtype=float32", "raw bytes need both dtype= and shape="),
    "raw short": (bytes(23), "dtype=float32&shape=2,3", "24 bytes, but the data is cut off after 23"),
    "raw long": (bytes(25), "dtype=float32&shape=2,3", "24 bytes, but more follow"),
    "bad dtype": (bytes(24), "dtype=float&shape=6", "'float' is not a dtype"),
    "bad shape": (bytes(24), "dtype=f4&shape=-1,3", "not a shape"),
    "contradiction": (npy_bytes(ARRAY), "dtype=int32", "contradicts"),
    "npy short": (npy_bytes(ARRAY)[:-1], "", "cut off"),
    "npy header": (npy_bytes(ARRAY)[:40], "", ".npy header is malformed"),
    "npy twice": (npy_bytes(ARRAY) * 2, "", "more follow"),
    "npy objects": (npy_bytes(np.array([{}])), "", "pickle"),
    "npy bfloat16": (npy_bytes(random_array("bfloat16", (2,))), "", "use safetensors"),
    "pickle": (pickle.dumps({"w": ARRAY}), "", "tensorhold.load(FILE)"),
    "torch": (torch_file(), "", "tensorhold.load(FILE)"),
    "gap": (safetensors_bytes({"a": entry(1, 5)}, bytes(5)), "", "puts 'a' at [1, 5]"),
    "overlap": (safetensors_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "", "puts 'b' at [2, 6]"),
    "lying shape": (safetensors_bytes({"a": entry(0, 4, [5])}, bytes(4)), "", "belongs at [0, 5]"),
    "safetensors short": (safetensors_bytes({"a": entry(0, 4)}, bytes(3)), "", "cut off"),
    "safetensors long": (safetensors_bytes({"a": entry(0, 4)}, bytes(5)), "", "more follow"),
    "safetensors dtype": (safetensors_bytes({"a": entry(0, 4, dtype="Q")}, bytes(4)), "", "'Q'"),
    "huge header": (struct.pack("<Q", 2**31) + b"{}", "", "too many bytes in a safetensors header"),
    "metadata": (safetensors_bytes({"__metadata__": {"a": 1}}), "", "header is malformed"),
}


@pytest.mark.parametrize("way", ["-T", "pipe"])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_the_cause(refused, case, way):
    data, query, cause = BAD[case]
    assert cause in refused(data, query, way)


def binary_files():
    array = np.arange(400_000, dtype="float32")
    described = [dense_bytes(array), npy_bytes(array), safetensors.numpy.save({"w": array})]
    return [*((data, "") for data in described), (array.tobytes(), "dtype=f4&shape=400000")]


def test_a_body_mangled_by_curl_d_names_the_way_out(refused):
    for data, query in binary_files():
        assert "use -T or --data-binary" in refused(data, query, "-d")


def test_a_pipe_that_died_is_refused(refused):
    for data, query in binary_files():
        detail = refused(data[:1_000_000], query, "pipe")
        assert "cut off" in detail
        assert "pipe" in detail


@pytest.mark.parametrize("mebibytes", [0.001, 5])
@pytest.mark.parametrize("way", ["-T", "pipe"])
def test_content_digest(send, refused, way, mebibytes):
    data = npy_bytes(noise(mebibytes))

    def header(algorithm, of):
        encoded = base64.b64encode(hashlib.new(algorithm.replace("-", ""), of).digest()).decode()
        return "-H", f"Content-Digest: {algorithm}=:{encoded}:"

    assert "does not match its Content-Digest" in refused(data, "", way, *header("sha-256", b"other"))
    assert "sha-256=:BASE64:" in refused(data, "", way, *header("md5", data))
    in_hex = f"Content-Digest: sha-256=:{hashlib.sha256(data).hexdigest()}:"
    assert "hexadecimal" in refused(data, "", way, "-H", in_hex)
    assert [send(data, "", way, *header(each, data))[0] for each in ("sha-256", "sha-512")] == [201, 201]


def test_requests_that_mean_something_else_are_refused(refused):
    data = dense_bytes(ARRAY)
    assert "one file" in refused(data, "", "-F", "-F", "dtype=float32")
    assert "Content-Encoding" in refused(data, "", "-T", "-H", "Content-Encoding: gzip")
    assert "If-None-Match" in refused(data, "", "-T", "-H", "If-None-Match: *")
    form = b'--b\r\nContent-Disposition: form-data; name="f"\r\n\r\n' + data + b"\r\n--b"
    assert "cut off" in refused(form, "", "-T", "-H", "Content-Type: multipart/form-data; boundary=b")


def test_a_large_safetensors_file_streams_in_and_out_in_little_memory(start_server):
    server = start_server()
    script = """if True:
        import json, struct, sys
        size, count = 9 << 20, 120
        entry = lambda at: {"dtype": "U8", "shape": [size], "data_offsets": [at * size, at * size + size]}
        header = json.dumps({f"w{at}": entry(at) for at in range(count)}).encode()
        sys.stdout.buffer.write(struct.pack("<Q", len(header)) + header)
        for at in range(count):
            sys.stdout.buffer.write(bytes([at]) * size)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as producer:
        assert server.ask("/v1/data/big", "-T", "-", stdin=producer.stdout)[1]["tensor_count"] == 120
    assert (
        int(server.curl("/v1/data/big", "-f", "-o", "/dev/null", "-w", "%{size_download}").stdout)
        > 120 * 9 << 20
    )
    assert (server.client().load("big", keys="w77")["w77"] == 77).all()
    assert memory_kib(server.process.pid, "VmHWM") < 200_000
