"""Tensors on a GPU, in every framework. `make test-gpu` runs this on hardware."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from tests import gpus
from tests.checks import assert_same, noise, random_array

KITS = gpus.kits()
MUTABLE = [kit for kit in KITS if kit is not gpus.Jax]


@pytest.fixture(params=KITS, ids=lambda kit: kit.name)
def kit(request, monkeypatch):
    made = request.param(monkeypatch)
    yield made
    made.close()


mutable = pytest.mark.parametrize("kit", MUTABLE, indirect=True, ids=lambda kit: kit.name)
with_cupy = pytest.mark.parametrize("kit", [gpus.Cupy], indirect=True, ids=["cupy"])


def arrays(seed=0):
    shapes = {"float32": (1500, 1100), "bfloat16": (700, 301), "int8": (3,), "int32": (), "bool": (5, 7)}
    return {dtype: random_array(dtype, shape, seed) for dtype, shape in shapes.items()}


def mapped(function, state):
    return {key: function(value) for key, value in state.items()}


@pytest.mark.parametrize("place", ["disk", "cpu", "cuda:0"])
def test_tensors_come_back_bit_for_bit(kit, client, name, place):
    client.save(mapped(kit.put, arrays()) | {"host": np.arange(3)}, name, place=place)
    assert_same(client.load(name, framework="numpy"), arrays() | {"host": np.arange(3)})
    assert_same(mapped(kit.get, client.load(name, device="cuda", exclude="host")), arrays())
    target = mapped(kit.put, arrays(1))
    client.load(name, into=target, exclude="host")
    assert_same(mapped(kit.get, target), arrays())


def test_a_small_save_casts_and_slices(kit, client, name):
    array = np.arange(120_000, dtype="float32").reshape(400, 300) % 256
    client.save(kit.put(array), name)
    loaded = client.load(name, device="gpu:0", dtype="float16", slice=np.s_[1:, 7:200])
    assert_same(kit.get(loaded), array[1:, 7:200].astype("float16"))


def test_files(kit, tmp_path):
    tensorhold.save(mapped(kit.put, arrays()), path := tmp_path / "state.safetensors")
    loaded = tensorhold.load(path, framework=kit.name, device="cuda:0")
    assert_same({key: kit.get(loaded[key]) for key in arrays()}, arrays())


def test_shards_of_ranks(kit, client, name):
    whole = random_array("int32", (1024, 600))

    def shard(rank, array):
        return tensorhold.Shard(kit.put(array[:, 300 * rank :][:, :300].copy()), (0, 300 * rank), whole.shape)

    shards = [shard(rank, whole) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: client.save(shards[rank], name, rank=rank, world_size=2), range(2)))
    assert_same(client.load(name, framework="numpy"), whole)


@mutable
@pytest.mark.parametrize("way", ["save", "async_save", "stream"])
def test_a_save_comes_after_the_work_that_makes_the_tensor(kit, client, name, way):
    old, new = (random_array("int32", (2**19,), seed) for seed in (1, 2))
    tensor, stale = kit.put(old), kit.put(old)
    kit.copy_later(tensor, kit.put(new))
    if way == "stream":
        assert tensorhold.save_dense_tensor_to_memory(tensor).endswith(new.tobytes())
        return
    getattr(client, way)(tensor, name)
    kit.copy_later(tensor, stale)
    kit.get(tensor)
    assert_same(client.load(name, framework="numpy"), new)


@mutable
@pytest.mark.parametrize("place", ["disk", "cuda:0"])
def test_a_load_comes_after_earlier_uses_of_its_target(kit, client, name, place):
    old, new = (random_array("int32", (2**19,), seed) for seed in (1, 2))
    client.save(new, name, place=place)
    target, earlier = kit.put(old), kit.put(np.zeros_like(old))
    kit.copy_later(earlier, target)
    client.load(name, into=target)
    assert_same([kit.get(earlier), kit.get(target)], [old, new])


@mutable
def test_strided_tensors(kit, client, name):
    array = random_array("int32", (1300, 1000))
    client.save(kit.put(array).T, name)
    assert_same(client.load(name, framework="numpy"), array.T)
    target = kit.put(np.zeros_like(array))
    client.load(name, into=target.T)
    assert_same(kit.get(target), array)


@mutable
@pytest.mark.one_machine
def test_what_is_shared_on_the_host_becomes_the_callers_own(kit, client, name):
    array = random_array("int32", (2**20,))
    client.save(array, name, place="cuda:0", durable=False)
    loaded = client.load(name, framework=kit.name, device="cuda")
    kit.copy_later(loaded, kit.put(np.zeros_like(array)))
    assert not kit.get(loaded).any()
    assert_same(client.load(name), array)


@pytest.mark.parametrize(("switch", "reads"), [("1", False), ("0", True)])
@pytest.mark.one_machine
def test_cuda_ipc_skips_the_network_unless_turned_off(kit, proxy, name, monkeypatch, switch, reads):
    """A failure of IPC would go unseen elsewhere, since the socket then gives the same bytes."""
    monkeypatch.setenv("TENSORHOLD_SAME_HOST", switch)
    array = random_array("int32", (2**20,))
    proxy.client.save(array, name, place="cuda:0")
    assert_same(kit.get(proxy.client.load(name, framework=kit.name, device="cuda:0")), array)
    assert ("read" in proxy.calls) == reads


@with_cupy
def test_only_changed_packs_of_a_large_state_are_sent(kit, start_server):
    server, state = start_server(), {"a": noise(70), "b": noise(40, 1), "c": noise(3, 2)}
    with server.client() as client:
        client.save(mapped(kit.put, state), "large", step=1)
        before = set(server.files("packs"))
        state["c"] = noise(3, 3)
        client.save(mapped(kit.put, state), "large", step=2)
        assert sum(map(os.path.getsize, set(server.files("packs")) - before)) < 4 * 2**20
        assert_same(mapped(kit.get, client.load("large")), state)


@with_cupy
def test_two_offers_may_find_the_same_stored_pack(kit, client, name):
    same = np.zeros(40 * 2**20, "uint8")
    client.save({"a": same}, name)
    client.save({"a": kit.put(same), "b": kit.put(same)}, name)
    assert_same(client.load(name, device="cpu"), {"a": same, "b": same})


@with_cupy
def test_numpy_and_cupy_stand_in_for_each_other(kit, round_trip):
    array = np.arange(5)
    assert_same(kit.get(round_trip(array, device=kit.module.cuda.Device(0))), array)
    assert_same(round_trip(kit.put(array), device="cpu"), array)
    assert round_trip(kit.put(np.ones((0, 3)))).shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, 'device= is "cpu"'),
        ({"device": "cuda:-1"}, 'device= is "cpu"'),
        ({"device": "cuda:99"}, "no cuda:99: CuPy sees only"),
        ({"device": "cuda:99", "framework": "torch"}, "no cuda:99: PyTorch sees"),
        ({"device": "cuda", "framework": "numpy"}, "cannot lie on a GPU"),
        ({"device": "cpu", "framework": "cupy"}, "lie on a GPU"),
        ({"device": "cpu", "into": np.ones(2)}, "device= is for fresh tensors"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(round_trip, options, message):
    pytest.importorskip(options.get("framework", "numpy"))
    with pytest.raises(tensorhold.InvalidDataError, match=message):
        round_trip(np.ones(2), **options)
