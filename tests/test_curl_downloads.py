"""Parts, casts, formats, ranges and conditions of a download."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from tensorhold.model.tensors import DenseTensor, SelectedRows
from tests.checks import PADDLE_DTYPES, assert_same, dense_bytes, noise, paddle, random_array
from tests.servers import eventually

ARRAY = np.arange(24, dtype="float32").reshape(4, 6)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)


@pytest.fixture
def get(server, name):
    def download(query="", *options):
        done = server.curl(f"/v1/data/{name}?{query}", "--fail-with-body", *options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return download


@pytest.fixture
def head(server, name):
    def ask(query="", *options):
        done = server.curl(f"/v1/data/{name}?{query}", "-D", "-", "-o", "/dev/null", *options)
        status, *lines = done.stdout.decode().strip().splitlines()
        return int(status.split()[1]), {
            key.lower(): it for key, it in (line.split(": ", 1) for line in lines)
        }

    return ask


def test_a_lone_tensor_in_each_format(client, name, get, head):
    client.save(ARRAY, name)
    assert get() == get("format=dense") == dense_bytes(ARRAY)
    assert get("format=raw") == ARRAY.tobytes()
    assert_same(np.load(io.BytesIO(get("format=npy"))), ARRAY)
    assert_same(safetensors.numpy.load(get("format=safetensors")), {"tensor": ARRAY})
    assert json.loads(get("format=json")) == {"dtype": "float32", "shape": [4, 6], "data": ARRAY.tolist()}
    etags = set()
    for form in ("dense", "raw", "npy", "safetensors", "json", "text"):
        _, headers = head(f"format={form}", "-I")
        assert int(headers["content-length"]) == len(get(f"format={form}"))
        assert (headers["tensorhold-dtype"], headers["tensorhold-shape"]) == ("float32", "4,6")
        etags.add(headers["etag"])
    assert len(etags) == 6


@pytest.mark.paddle
def test_a_lone_tensor_as_text(client, name, get):
    client.save(ARRAY, name)
    assert get("format=text").decode() == f"{paddle.to_tensor(ARRAY)}\n"


def test_a_tree_is_safetensors_that_torch_can_map(client, name, get, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 1).half(), torch.nn.BatchNorm1d(1))
    tied, flag = model[0].weight.detach(), torch.ones(1).bool()
    client.save({"model": model.state_dict(), "a/b": [flag, tied]}, name)
    get("", "-o", tmp_path / "all")
    expected = {f"model/{key}": tensor for key, tensor in model.state_dict().items()} | {
        "a~1b/0": flag,
        "a~1b/1": tied,
    }
    assert_same(sorted(safetensors.torch.load_file(tmp_path / "all").items()), sorted(expected.items()))
    assert not model.load_state_dict(safetensors.torch.load(get("key=model"))).missing_keys


def test_flat_keys_and_metadata_survive_the_way_through(server, name, get, tmp_path):
    tree = {"a/b": ARRAY, "~0": ARRAY[0], "": ARRAY[1]}
    server.ask(f"/v1/data/{name}", "-T", "-", input=safetensors.numpy.save(tree, {"format": "np"}))
    get("", "-o", tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "np") as file:
        assert file.metadata() == {"format": "np"}
        assert_same({key: file.get_tensor(key) for key in tree}, tree)


def test_a_list_is_dense_records(client, name, get):
    client.save([ARRAY, DenseTensor(ARRAY, lod=[[0, 4]]), ARRAY[0]], name)
    assert get("format=dense") == dense_bytes(ARRAY) + dense_bytes(ARRAY, [[0, 4]]) + dense_bytes(ARRAY[0])


@pytest.mark.paddle
def test_a_tree_as_text(client, name, get):
    client.save({"w\x1b": ARRAY[0, :1], "step": 3, "blob": b"x"}, name)
    tensor = paddle.to_tensor(ARRAY[0, :1])
    assert get("format=text").decode() == f"'w\\x1b': {tensor}\n'step': 3\n'blob': b'x'\n"


def test_json_comes_back_as_it_went(server, client, name, get):
    tree = {dtype: random_array(dtype, (2, 3)) for dtype in PADDLE_DTYPES}
    for array in tree.values():
        with np.errstate(invalid="ignore"):
            array[array != array] = 0  # JSON has one NaN
    tree |= {
        "odd": np.array([np.nan, np.inf, -0.0]),
        "empty": np.zeros((0, 3), "complex64"),
        "0-d": np.array(1j),
    }
    tree |= {"lod": DenseTensor(ARRAY, lod=[[0, 4]]), "rows": SelectedRows(ARRAY, rows=[3], height=0)}
    tree |= {"plain": {"step": 3, "lr": 0.5, "name": "x", "none": None}}
    client.save(tree, name)
    text = get("format=json")
    json.loads(text, parse_constant=pytest.fail)
    assert server.ask(f"/v1/data/{name}/again", "-T", "-", input=text)[0] == 201
    assert_same(client.load(f"{name}/again"), tree)


def as_text(index):
    items = index if isinstance(index, tuple) else (index,)
    parts = [(item.start, item.stop, item.step) if isinstance(item, slice) else (item,) for item in items]
    return ",".join(":".join(map(str, part)) for part in parts).replace("None", "").replace("Ellipsis", "...")


@with_fixtures
@given(array_strategies.array_shapes(min_dims=0, max_dims=4, min_side=0), st.data())
def test_any_slice_is_numpys(client, name, get, shape, data):
    array, index = random_array("int16", shape), data.draw(array_strategies.basic_indices(shape))
    client.save(array, name)
    expected = np.asarray(array[index])
    assert_same(client.load(name, slice=index), expected)
    assert_same(np.load(io.BytesIO(get(f"slice={as_text(index) or '...'}&format=npy"))), expected)


@pytest.mark.parametrize(
    "index",
    [np.s_[100:4000], np.s_[:, 7], np.s_[::-1], np.s_[::700, ::-3], np.s_[5::2, 1000:3000:5], np.s_[-1]],
    ids=as_text,
)
def test_slices_and_casts_across_packs(client, name, get, index):
    array = np.arange(4500 * 4000, dtype="float32").reshape(4500, 4000)
    client.save(array, name)
    same = get(f"slice={as_text(index)}&dtype=f8&format=raw") == array[index].astype("f8").tobytes()
    assert same
    assert_same(client.load(name, slice=index), array[index])


def test_a_small_slice_reads_little(start_server):
    server = start_server()
    server.client().save(array := noise(200).reshape(-1, 1000 + 24), "big")
    server.client().stats("big")

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path(f"/proc/{server.process.pid}/io").read_text())[1])

    def cost(rows):
        before = bytes_read()
        assert server.curl(f"/v1/data/big?format=raw&slice={as_text(rows)}").stdout == array[rows].tobytes()
        return bytes_read() - before

    for rows in (slice(1, 1025), slice(65_000, 66_024), slice(None, None, 150_000)):
        eventually(lambda rows=rows: cost(rows) < 3 * 2**20, 60)  # the scan may still be reading too


def test_sequences(client, name, get):
    client.save(DenseTensor(ARRAY, lod=[[0, 1, 3, 4]]), name)
    assert get("sequences=1:3") == dense_bytes(ARRAY[1:], [[0, 2, 3]])


LOD = DenseTensor(ARRAY, lod=[[0, 4]])


@pytest.mark.parametrize(
    ("state", "query", "named", "lossy"),
    [
        ({"w": ARRAY, "step": 1}, "", "a plain value at 'step'", {"w": ARRAY}),
        ({"w": LOD}, "", "a LoD at 'w'", {"w": ARRAY}),
        ({"w": SelectedRows(ARRAY, rows=[], height=1)}, "", "row numbers", {"w": ARRAY}),
        ({"w": ARRAY, "z": np.ones(1, "complex128")}, "", "complex128 [1] at 'z'", {"w": ARRAY}),
        (LOD, "format=npy", "a LoD", ARRAY),
        (torch.tensor(ARRAY).bfloat16(), "format=npy", "bfloat16", ARRAY),
        ({"w": ARRAY}, "format=npy", "the key at 'w'", ARRAY),
        (LOD, "format=raw", "a LoD", ARRAY.tobytes()),
        ({"w": ARRAY}, "format=dense", "the key at 'w'", dense_bytes(ARRAY)),
        ({"b": b"x"}, "format=json", "the value at 'b'", b'{"b":null}\n'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_export_that_loses_something_needs_lossy(server, client, name, get, state, query, named, lossy):
    client.save(state, name)
    status, problem = server.ask(f"/v1/data/{name}?{query}")
    assert (status, named in problem["detail"], "lossy" in problem["detail"]) == (400, True, True)
    read = {dict: safetensors.numpy.load, np.ndarray: lambda data: np.load(io.BytesIO(data)), bytes: bytes}
    assert_same(read[type(lossy)](get(f"{query}&lossy=true")), lossy)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("format=npy&lossy=true", "choose one by its key"),
        ("key=i&dtype=float32", "not int64 to float32"),
        ("key=w&dtype=int32", "not float32 to int32"),
        ("key=w&slice=4", "outside the shape [4, 6]"),
        ("slice=0,0", "'i': the slice has 2 axes"),
        ("key=w&slice=::0", "not a slice"),
        ("key=w&slice=1.5", "not a slice"),
        ("key=w&slice=1:2:3:4", "not a slice"),
        ("key=w/x", "no key matches 'w/x'"),
        ("key=i&format=json", "take a slice"),
        ("format=pickle", "'format' is wrong"),
    ],
)
def test_bad_requests(server, client, name, query, cause):
    client.save({"w": ARRAY, "i": np.zeros(600_000, int)}, name)
    assert cause in server.ask(f"/v1/data/{name}?{query}")[1]["detail"]


@pytest.fixture(scope="module")
def mixed(server):
    tree = {f"s{at}": random_array("float64", (at,)) for at in range(20)}
    server.client().save(tree | {"big": random_array("float32", (700, 3, 301)), "last": noise(0.01)}, "mixed")
    return {
        query: server.curl(f"/v1/data/mixed?{query}", "-f").stdout
        for query in ("", "dtype=f2", "key=big&slice=::-2,1:")
    }


@with_fixtures
@given(st.data())
def test_any_range_of_any_form(server, mixed, data):
    query = data.draw(st.sampled_from(list(mixed)))
    positions = st.integers(0, 4000) | st.integers(0, len(mixed[query]) - 1)
    first, last = sorted(data.draw(st.tuples(positions, positions)))
    same = (
        server.curl(f"/v1/data/mixed?{query}", "-fr", f"{first}-{last}").stdout
        == mixed[query][first : last + 1]
    )
    assert same


def test_the_forms_of_a_range(client, name, get, head):
    client.save(ARRAY, name)
    whole = get()
    assert [get("", "-r", text) for text in ("-5", "100-", "110-999", "0-1,5-6")] == [
        whole[-5:],
        whole[100:],
        whole[110:],
        whole,
    ]
    assert head("", "-r", "10-19")[1]["content-range"] == f"bytes 10-19/{len(whole)}"
    status, headers = head("", "-r", f"{len(whole)}-")
    assert (status, headers["content-range"]) == (416, f"bytes */{len(whole)}")


def test_conditions(client, name, head):
    client.save(ARRAY, name)
    etag = head()[1]["etag"]
    conditions = [
        ["-H", f'If-None-Match: "x", W/{etag}'],
        ["-H", f"If-Match: {etag}"],
        ["-H", f"If-Range: {etag}", "-r", "5-"],
    ]
    assert [head("", *options)[0] for options in conditions] == [304, 200, 206]
    client.save(ARRAY, name)
    assert [head("", *options)[0] for options in conditions] == [200, 412, 200]


def test_a_download_resumes_and_never_splices_two_versions(server, client, name, tmp_path):
    first, path = noise(3, 1), tmp_path / "part"
    whole = dense_bytes(first)

    def resume(query):
        path.write_bytes(whole[:1_500_001])
        done = server.curl(f"/v1/data/{name}?{query}", "-C", "-", "-o", path)
        intact = path.read_bytes() == (whole[:1_500_001] if done.returncode else whole)
        assert intact
        return done.returncode == 0

    client.save(first, name, step=1)
    assert [resume(query) for query in ("", "step=1", "version=1")] == [True, True, True]
    client.save(noise(3, 2), name, step=2)
    assert [resume(query) for query in ("", "step=1", "version=1")] == [False, True, True]
    client.save(noise(3, 3), name, step=1)
    client.delete(name, version=1)
    assert [resume(query) for query in ("", "step=1", "version=1")] == [False, False, False]
    assert "version=3" in server.ask(f"/v1/data/{name}", "-r", "5-")[1]["detail"]
