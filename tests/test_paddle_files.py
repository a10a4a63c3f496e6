"""`save` and `load` in place of Paddle's, with Paddle as the oracle in both directions."""

import io
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhold
from tensorhold import DenseTensor, SelectedRows, api
from tensorhold.formats.paddle_options import NAME_TABLE
from tensorhold.formats.pickles import writer
from tests.checks import PADDLE_DTYPES, assert_same, core, paddle, random_array, to_paddle

MISREAD = ("float8_e4m3fn", "float8_e5m2", "uint16", "uint32", "uint64")
shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
all_arrays = st.builds(random_array, st.sampled_from(PADDLE_DTYPES), shapes)
tensors = st.builds(
    random_array, st.sampled_from([dtype for dtype in PADDLE_DTYPES if dtype not in MISREAD]), shapes
).map(to_paddle)
values = st.none() | st.integers() | st.floats() | st.text(max_size=5) | st.sets(st.integers(), max_size=2)
keys = st.text(max_size=4) | st.integers(0, 3)
state_dicts = st.dictionaries(keys, tensors | st.dictionaries(keys, values, max_size=2), max_size=4)
trees = st.recursive(
    tensors | values | st.just(np.arange(3.0)),
    lambda below: (
        st.lists(below, max_size=3)
        | st.tuples(below)
        | st.dictionaries(keys, below, max_size=3).map(OrderedDict)
    ),
    max_leaves=6,
)


def saved(save, state, **options):
    buffer = io.BytesIO()
    assert save(state, buffer, **options) is None
    return buffer.getvalue()


def names(value):
    if isinstance(value, paddle.Tensor):
        return [value.name]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [name for item in items for name in names(item)]


@pytest.mark.paddle
@settings(max_examples=200)
@given(state_dicts | state_dicts.map(OrderedDict) | trees, st.integers(2, 4), st.booleans())
def test_pickles_in_both_directions(state, protocol, keep_name_table):
    theirs, ours = (saved(save, state, protocol=protocol) for save in (paddle.save, tensorhold.save))
    expected = paddle.load(io.BytesIO(theirs), keep_name_table=keep_name_table)
    assert ours[:2] == theirs[:2]
    for load, content in ((tensorhold.load, theirs), (paddle.load, ours), (tensorhold.load, ours)):
        assert_same(found := load(io.BytesIO(content), keep_name_table=keep_name_table), expected)
        assert not names(state) or names(found) == names(state)


@pytest.mark.paddle
def test_return_numpy_transposed_tensors_and_paddles_dense_tensor():
    weight = paddle.rand([3, 5])
    for state in ({"w": weight.T}, [weight.T, 1], weight.get_tensor()):
        content = saved(paddle.save, state)
        assert_same(tensorhold.load(io.BytesIO(content)), paddle.load(io.BytesIO(content)))
        expected = paddle.load(io.BytesIO(content), return_numpy=True)
        for written in (content, saved(tensorhold.save, state)):
            assert_same(tensorhold.load(io.BytesIO(written), return_numpy=True), expected)


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
def test_our_pickles_keep_every_dtype_and_the_lod(dtype):
    array = random_array(dtype, (5, 2))
    tensor = to_paddle(array)
    for state in ({"w": tensor}, [tensor, array], {"w": DenseTensor(tensor, [[0, 2, 5]])}):
        assert_same(tensorhold.load(io.BytesIO(content := saved(tensorhold.save, state))), state)
    assert paddle.load(io.BytesIO(content), return_numpy=True)["w"].tobytes() == array.tobytes()
    assert_same(tensorhold.load(io.BytesIO(saved(tensorhold.save, array)), return_numpy=True), array)


@pytest.mark.paddle
def test_paddle_reads_torch_tensors_and_a_dtype_that_it_lacks_is_refused():
    weights = torch.nn.Linear(2, 3).state_dict()
    assert_same(
        paddle.load(io.BytesIO(saved(tensorhold.save, weights)))["bias"].numpy(), weights["bias"].numpy()
    )
    state = {"odd": torch.ones(2).to(torch.float8_e4m3fnuz), "codes": random_array("int4", (2,)), "n": 1}
    with pytest.raises(tensorhold.UnsupportedError, match=r"float8_e4m3fnuz.*'odd'.*lossy"):
        saved(tensorhold.save, state)
    loaded = paddle.load(io.BytesIO(saved(tensorhold.save, state, lossy=True)))
    assert_same(loaded, {"odd": paddle.ones([2]), "n": 1})


@pytest.mark.paddle
@pytest.mark.parametrize("protocol", [2, 3])
def test_large_arrays_go_in_pieces(protocol, monkeypatch):
    monkeypatch.setattr(writer, "PIECE_BYTES", 50)
    state = {"small": paddle.rand([2]), "big": paddle.rand([5, 7])}
    content = saved(tensorhold.save, state, protocol=protocol)
    assert pickle.loads(content)["big@@.2"].shape == (11,)
    for load in (paddle.load, tensorhold.load):
        assert_same(load(io.BytesIO(content)), state)
    part = tensorhold.load(io.BytesIO(content), keys="big", slice=np.s_[1:4, 2:])
    assert_same(part, {"big": state["big"][1:4, 2:]})


@pytest.mark.paddle
def test_several_objects_in_one_buffer():
    states = [{"w": paddle.rand([2])}, paddle.rand([3]), [1, "a"]]
    for save, load in ((tensorhold.save, paddle.load), (paddle.save, tensorhold.load)):
        (buffer := io.BytesIO()).write(b"before")
        for state in states:
            save(state, buffer)
        buffer.seek(6)
        assert_same([load(buffer) for _ in states], states)
        with pytest.raises(EOFError):
            load(buffer)
    buffer = io.BytesIO()
    tensorhold.save(states[1], buffer, use_binary_format=True)
    tensorhold.save(states[0], buffer)
    buffer.seek(0)
    assert_same([tensorhold.load(buffer), tensorhold.load(buffer)], states[1::-1])


@pytest.mark.paddle
@given(all_arrays, st.booleans())
def test_the_codec_matches_paddles(array, with_lod):
    tensor = to_paddle(array)
    lod = [[0, 0, len(array)]] if with_lod and array.ndim else []
    if lod:
        tensor.get_tensor().set_lod(lod)
    stream = core.save_dense_tensor_to_memory(tensor.get_tensor())
    expected = DenseTensor(array, lod) if lod else array
    for _ in range(2):  # the second time, the header is a remembered one
        for given_as in (tensor, expected):
            assert api.save_dense_tensor_to_memory(given_as) == stream
        assert_same(api.load_dense_tensor_from_memory(stream, framework="numpy"), expected)
        assert_same(api.load_dense_tensor_from_memory(stream), DenseTensor(tensor, lod) if lod else tensor)
    assert saved(tensorhold.save, tensor, use_binary_format=True) == stream


def test_the_codec_takes_any_layout_and_refuses_a_wrong_size():
    array = random_array("int32", (4, 4))
    stream = api.save_dense_tensor_to_memory(array)
    for alike in (np.asfortranarray(array), array.astype(">i4"), torch.tensor(array.T.copy()).T) * 2:
        assert api.save_dense_tensor_to_memory(alike) == stream
    for _ in range(2):
        assert api.load_dense_tensor_from_memory(stream, framework="numpy").flags.writeable
        assert_same(api.load_dense_tensor_from_memory(stream, framework="torch"), torch.tensor(array))
    for wrong, message in ((stream[:-1], "cut off"), (stream + b"x", "more follow"), ("text", "bytes")):
        with pytest.raises(tensorhold.InvalidDataError, match=message):
            api.load_dense_tensor_from_memory(wrong)


@pytest.mark.paddle
def test_end_offsets(tmp_path):
    first, second, path = paddle.rand([2, 3]), paddle.rand([4]), tmp_path / "t"
    assert api.save_dense_tensor(first, path) == 50 == core.load_dense_tensor(core.DenseTensor(), str(path))
    buffer = io.BytesIO()
    ends = [api.save_dense_tensor(tensor, buffer) for tensor in (first, second)]
    assert ends == [50, len(buffer.getvalue())]
    path.write_bytes(buffer.getvalue())
    buffer.seek(0)
    for place, offset in ((buffer, None), (path, 50)):
        assert_same(api.load_dense_tensor(place), (first, ends[0]))
        assert_same(api.load_dense_tensor(place, offset=offset), (second, ends[1]))
    assert_same(tensorhold.load(path), [first, second])


@pytest.mark.paddle
def test_selected_rows_in_both_directions(tmp_path):
    values, path = random_array("float32", (3, 2)), str(tmp_path / "rows")
    theirs = core.SelectedRows([4, 0, 4], 10)
    theirs.get_tensor().set(values, paddle.CPUPlace())
    paddle.save(theirs, path, use_binary_format=True)
    ours = tensorhold.load(path)
    assert_same((ours.rows, ours.height, ours.data), ([4, 0, 4], 10, to_paddle(values)))
    for rows in (theirs, SelectedRows(values, [4, 0, 4], 10)):
        assert saved(tensorhold.save, rows, use_binary_format=True) == (tmp_path / "rows").read_bytes()


@pytest.mark.paddle
def test_the_safetensors_option_in_both_directions(tmp_path):
    state, path = {"h": paddle.ones([2], "bfloat16"), "w": paddle.rand([2, 3])}, str(tmp_path / "m.pdparams")
    for save, load in ((tensorhold.save, paddle.load), (paddle.save, tensorhold.load)):
        save(dict(state), path, safetensors=True)
        assert_same(dict(sorted(load(path, safetensors=True).items())), state)


ONE = paddle and paddle.ones([1])
MISUSES = {
    "no path": (ValueError, lambda m: m.save(ONE, 3)),
    "no file name": (ValueError, lambda m: m.save(ONE, "folder/")),
    "unknown save option": (ValueError, lambda m: m.save(ONE, "f", speed=1)),
    "unknown load option": (ValueError, lambda m: m.load("good", speed=1)),
    "protocol 5": (ValueError, lambda m: m.save(ONE, "f", 5)),
    "protocol text": (ValueError, lambda m: m.save(ONE, "f", protocol="4")),
    "layer": (ValueError, lambda m: m.save(paddle.nn.Linear(1, 1), "f")),
    "no storage": (ValueError, lambda m: m.save(core.DenseTensor(), "f", use_binary_format=True)),
    "missing": (ValueError, lambda m: m.load("missing")),
    "garbage": (ValueError, lambda m: m.load("garbage")),
    "binary flag": (TypeError, lambda m: m.save(ONE, "f", use_binary_format=1)),
    "table flag": (TypeError, lambda m: m.load("good", keep_name_table=1)),
    "safetensors buffer": (TypeError, lambda m: m.save({"w": ONE}, io.BytesIO(), safetensors=True)),
    "open file": (TypeError, lambda m: m.load(io.BufferedReader(io.BytesIO()))),
    "binary dict": (NotImplementedError, lambda m: m.save({"w": ONE}, "f", use_binary_format=True)),
    "bytes": (NotImplementedError, lambda m: m.save([b"x"], "f")),
    "named tuple": (NotImplementedError, lambda m: m.save([namedtuple("P", "x")(1)], "f")),
    "binary onto a folder": (RuntimeError, lambda m: m.save(ONE, "folder", use_binary_format=True)),
    "onto a folder": (IsADirectoryError, lambda m: m.save(ONE, "folder")),
    "empty": (EOFError, lambda m: m.load("empty")),
}


@pytest.mark.paddle
@pytest.mark.parametrize("case", MISUSES)
def test_misuse_raises_what_paddle_raises(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for name, content in {"good": saved(paddle.save, ONE), "garbage": b"\xffno tensor", "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
    kind, misuse = MISUSES[case]
    with pytest.raises(kind) as refusal:
        misuse(tensorhold)
    assert isinstance(refusal.value, tensorhold.Error)
    assert not (tmp_path / "f").exists()
    with pytest.raises(kind):
        misuse(paddle)


@pytest.mark.paddle
def test_misuse_of_streams(tmp_path):
    with pytest.raises(TypeError, match="use_binary_format"):
        tensorhold.save(SelectedRows(ONE, [0], 1), io.BytesIO())
    with pytest.raises(NotImplementedError):
        api.save_dense_tensor(ONE, 3)
    with pytest.raises(RuntimeError, match="missing"):
        api.load_dense_tensor(tmp_path / "missing")


@pytest.mark.paddle
def test_paddles_options_on_names(client, name):
    state = paddle.nn.Linear(2, 2).state_dict()
    client.save(state, name, protocol=2, use_binary_format=False, safetensors=False)
    expected = paddle.load(io.BytesIO(saved(paddle.save, state)), keep_name_table=True, return_numpy=True)
    assert_same(dict(client.load(name, keep_name_table=True, return_numpy=True)), expected)
    assert names(client.load(name)) == list(expected[NAME_TABLE].values())
    with pytest.raises(ValueError, match="protocol"):
        client.save(state, name, protocol=5)
    with pytest.raises(ValueError, match="no option speed"):
        client.load(name, speed=1)


class Training:
    def __init__(self, seed):
        paddle.seed(seed)
        with paddle.utils.unique_name.guard():  # as in a new process
            layers = paddle.nn.Linear(4, 8), paddle.nn.Dropout(0.3), paddle.nn.Linear(8, 1)
            self.model = paddle.nn.Sequential(*layers)
        self.schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.05, 10)
        self.optimizer = paddle.optimizer.AdamW(self.schedule, parameters=self.model.parameters())

    def losses(self, steps):
        found = []
        with paddle.utils.unique_name.guard():
            for _ in range(steps):
                batch = paddle.rand([16, 4])
                (loss := (self.model(batch) - batch.sum(1, keepdim=True)).square().mean()).backward()
                self.optimizer.step()
                self.optimizer.clear_grad()
                self.schedule.step()
                found.append(loss.item())
        return found


@pytest.mark.paddle
@pytest.mark.parametrize("way", ["file", "server", "written by Paddle", "read by Paddle"])
def test_training_resumes_to_the_same_losses(way, tmp_path, server, name, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_URL", server.urls[server.transport])
    monkeypatch.setenv("TENSORHOLD_TOKEN", server.token)
    prefix = f"th://{name}" if way == "server" else str(tmp_path)
    save = paddle.save if way == "written by Paddle" else tensorhold.save
    load = paddle.load if way == "read by Paddle" else tensorhold.load
    unbroken = Training(1).losses(8)
    first = Training(1)
    before = first.losses(4)
    save(first.model.state_dict(), f"{prefix}/m.pdparams")
    save(first.optimizer.state_dict(), f"{prefix}/m.pdopt")
    save({"rng": paddle.get_rng_state()}, f"{prefix}/rng")
    second = Training(2)
    second.model.set_state_dict(load(f"{prefix}/m.pdparams"))
    second.optimizer.set_state_dict(load(f"{prefix}/m.pdopt"))
    paddle.set_rng_state(load(f"{prefix}/rng")["rng"])
    assert before + second.losses(4) == unbroken
