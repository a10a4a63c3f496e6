"""Tensors come back bit for bit, whatever their dtype, shape, layout and framework."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorhold
from tensorhold import DenseTensor
from tests.checks import CONVERTERS, PADDLE_DTYPES, assert_same, bits, paddle, random_array, to_torch
from tests.servers import memory_kib

SHAPES = [(), (0,), (4, 0), (1,), (3, 5)]
NARROW_FLOATS = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("wanted", [None, *CONVERTERS])
@pytest.mark.parametrize("origin", CONVERTERS)
def test_every_dtype_and_shape_between_all_frameworks(round_trip, origin, wanted):
    arrays = {(dtype, shape): random_array(dtype, shape) for dtype in PADDLE_DTYPES for shape in SHAPES}
    loaded = round_trip({key: CONVERTERS[origin](array) for key, array in arrays.items()}, framework=wanted)
    assert_same(loaded, {key: CONVERTERS[wanted or origin](array) for key, array in arrays.items()})


@pytest.mark.parametrize("framework", CONVERTERS)
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_bit_pattern(round_trip, framework, dtype):
    width = random_array(dtype, ()).itemsize
    patterns = np.arange(256**width).astype(f"u{width}").view(random_array(dtype, ()).dtype).reshape(16, -1)
    tensor = CONVERTERS[framework](patterns)
    plain, transposed = round_trip([tensor, tensor.T])
    assert (bits(plain), bits(transposed)) == (patterns.tobytes(), patterns.T.tobytes())


@pytest.mark.paddle
def test_uint16_is_not_bfloat16(client, name, round_trip):
    state = [
        convert(random_array(dtype, (3,)))
        for convert in CONVERTERS.values()
        for dtype in ("uint16", "bfloat16")
    ]
    assert [array.dtype for array in round_trip(state, framework="numpy")] == [
        np.uint16,
        ml_dtypes.bfloat16,
    ] * 3
    assert [tensor.dtype for tensor in client.info(name).tensors] == ["uint16", "bfloat16"] * 3


@pytest.mark.paddle
def test_dtypes_and_ranks_that_paddle_lacks(round_trip):
    raw = to_torch(random_array("uint8", (8,)))
    kinds = [torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
    state = [
        *(raw.view(kind) for kind in kinds),
        random_array("int16", (2,) * 12),
        random_array("int4", (3,)),
    ]
    assert_same(round_trip(state), state)
    with pytest.raises(tensorhold.UnsupportedError, match=r"'0'.*Paddle has no dtype float8_e4m3fnuz"):
        round_trip(state, framework="paddle")


@pytest.mark.parametrize("rows", [6, 1500], ids=["small", "many blocks"])
def test_numpy_layouts(round_trip, rows):
    base = random_array("float32", (rows, 700))
    read_only = base.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1)
    state = [base[1:4], base[:, 2], base.T, base[::-1, ::-2], np.broadcast_to(base[0], base.shape), read_only]
    state += [
        np.asfortranarray(base),
        base.astype(">f4"),
        base.view(">c8").T,
        base.view(">i2")[0, :1].reshape(()),
    ]
    state += [
        unaligned,
        base.view(ml_dtypes.bfloat16).T,
        base.view(np.complex128)[::2],
        base.reshape(rows, 7, 100).T,
    ]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert all(array.flags.writeable and array.flags.owndata for array in loaded)


def test_big_endian_values_reach_other_frameworks(round_trip):
    assert round_trip(np.array([1.5, -2], ">f8"), framework="torch").tolist() == [1.5, -2]


def test_a_memory_map_is_an_array(round_trip, tmp_path):
    np.save(tmp_path / "a.npy", array := random_array("int32", (4, 4)))
    assert_same(round_trip(np.load(tmp_path / "a.npy", mmap_mode="r")), array)


@pytest.mark.parametrize("rows", [4, 600], ids=["small", "many blocks"])
def test_torch_layouts(round_trip, rows):
    base = torch.randn(rows, 10, 8, 9)
    waves = torch.randn(rows, 700, dtype=torch.complex64)
    state = [base[1], base[:, 3, 2:5], base.transpose(0, 3), base[:1].expand(base.shape), base[0, 0, :1, 4]]
    state += [base.to(memory_format=torch.channels_last), base.bfloat16().mT, base.as_strided((5, 5), (1, 1))]
    state += [
        waves,
        waves.conj(),
        waves.mH,
        waves.imag,
        waves.conj().imag,
        base._neg_view(),
        waves[0, 0].conj(),
    ]
    assert state[-3].is_neg()
    assert_same(round_trip(state), state)


@pytest.mark.paddle
def test_paddle_layouts(round_trip):
    base = paddle.arange(24, dtype="float32").reshape([2, 3, 4])
    state = [base[1], base.transpose([2, 0, 1]), base[:, ::-1, 1::2], base[:, 1]]
    assert not state[1].is_contiguous()
    assert_same(round_trip(state), state)


def test_torchs_gradient_flags_come_back(round_trip):
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    leaf = torch.ones(2, requires_grad=True)
    loaded = round_trip([leaf, leaf * 2, torch.nn.Parameter(torch.ones(2)), frozen])
    assert [tensor.requires_grad for tensor in loaded] == [True, True, True, False]
    assert [type(tensor) for tensor in loaded] == [torch.Tensor] * 2 + [torch.nn.Parameter] * 2
    assert loaded[1].tolist() == [2, 2]


@pytest.mark.paddle
def test_paddles_gradient_flags_and_names_come_back(round_trip):
    weight = paddle.nn.Linear(2, 2).weight
    (loaded,) = round_trip([weight])
    assert (loaded.stop_gradient, loaded.name) == (False, weight.name)


@pytest.mark.parametrize("framework", CONVERTERS)
def test_tied_tensors_are_stored_once_and_tied_again(client, name, framework):
    tensor = CONVERTERS[framework](random_array("float32", (8, 8)))
    twin, alias = CONVERTERS[framework](random_array("float32", (8, 8))), tensor.reshape([8, 8])
    saved = client.save({"a": tensor, "b": [tensor], "alias": alias, "twin": twin, "T": tensor.T}, name)
    assert (saved.tensor_count, saved.nbytes) == (3, 3 * 256)
    loaded = client.load(name)
    assert loaded["a"] is loaded["b"][0] is loaded["alias"]
    assert loaded["twin"] is not loaded["a"]
    assert_same(loaded["T"], tensor.T)


def test_tied_weights_of_a_torch_model(round_trip):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    loaded = round_trip(model.state_dict())
    assert loaded["0.weight"] is loaded["1.weight"]


def test_storages_stay_resizable(client, name, round_trip):
    saved, target = torch.ones(1 << 20), torch.zeros(1 << 20)
    loaded = round_trip(saved)
    client.load(name, into=target)
    for tensor in (saved, loaded, target):
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_loaded_tensors_are_not_meta_tensors(client, name):
    client.save(torch.ones(2), name)
    with torch.device("meta"):
        loaded = client.load(name)
    assert loaded.tolist() == [1, 1]


@pytest.mark.parametrize("framework", CONVERTERS)
def test_a_lod_is_never_dropped(round_trip, framework):
    data = CONVERTERS[framework](random_array("int64", (5, 2)))
    state = [DenseTensor(data, lod=[[0, 2, 3], [0, 2, 4, 5]]), DenseTensor(data), data]
    assert_same(round_trip(state), state)


@pytest.mark.paddle
def test_a_paddle_tensors_own_lod(round_trip):
    tensor = paddle.ones([3, 1])
    tensor.get_tensor().set_lod([[0, 1, 3]])
    assert round_trip(tensor).lod == [[0, 1, 3]]


@pytest.mark.parametrize("lod", [[[0, 4]], [[1, 5]], [[0]], [[0, 3], [0, 5]], [0, 5], [[0, 2.5, 5]]], ids=str)
def test_an_invalid_lod_is_refused(client, name, lod):
    with pytest.raises(tensorhold.InvalidDataError, match="LoD"):
        DenseTensor(np.zeros(5), lod=lod)
    changed = DenseTensor(np.zeros(5))
    changed.lod = lod
    with pytest.raises(tensorhold.InvalidDataError, match=r"'x'.*LoD"):
        client.save({"x": changed}, name)


def test_tensors_larger_than_a_pack_in_any_layout(client, name, round_trip):
    base = random_array("int32", (2, 3, 6_000_001))
    state = {"plain": base, "turned": base.transpose(2, 1, 0)[:, :2]}
    assert_same(round_trip(state), state)
    target = {key: np.zeros(array.shape, "int32", order="F") for key, array in state.items()}
    client.load(name, into=target)
    assert_same(target, state)


def test_a_tensor_over_4_gib_in_bounded_memory(start_server):
    server = start_server()
    script = """if True:
        import numpy as np, resource, tensorhold
        count, step = 2**30 + 12345, 2**20
        tensor = np.arange(count, dtype="uint32")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert tensorhold.save(tensor, "th://huge").nbytes == 4 * count > 2**32
        del tensor
        loaded = tensorhold.load("th://huge")
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert loaded.shape == (count,)
        for at in range(0, count, step):
            assert np.array_equal(loaded[at : at + step], np.arange(at, min(at + step, count)))
        print(grown)
    """
    process = server.python(script)
    grown_kib, _ = process.communicate()
    assert process.returncode == 0
    assert int(grown_kib) < 150_000
    assert memory_kib(server.process.pid, "VmHWM") < 400_000


def test_a_missing_framework_gives_numpy(server, client, name):
    client.save(torch.ones(2, dtype=torch.bfloat16), name)
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import tensorhold
        loaded = tensorhold.load("th://" + sys.argv[1])
        print(type(loaded).__name__, loaded.dtype, loaded.sum())
    """
    assert server.python(script, name).communicate()[0] == "ndarray bfloat16 2\n"
