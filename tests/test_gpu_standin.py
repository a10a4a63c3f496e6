"""What only the stand-in can show: how bytes travel, failures of CUDA, and that it matches the real thing."""

import ctypes
import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import distribution

import cupy
import jax
import numpy as np
import pytest
import simulated_cuda as cuda
import torch

import tensorhold
from benchmarks.bench import Bench
from benchmarks.cases import gpu as gpu_benchmark
from benchmarks.contenders import Tensorhold
from tensorhold.buffers.cuda import driver
from tensorhold.buffers.cuda.lanes import Lane
from tensorhold.buffers.pages import PagePool
from tensorhold.model.streams import ChunkReader
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer import download
from tensorhold_server.placement.cuda import find_gpus
from tensorhold_server.placement.memory import Memory
from tensorhold_server.settings import Settings
from tests import gpus
from tests.checks import assert_same, noise, paddle
from tests.test_jax import sharding

MIB = 2**20


@pytest.fixture
def counts():
    cuda.counts.clear()
    yield cuda.counts
    cuda.refused.clear()


@pytest.mark.parametrize("way", ["save", "async_save", "ranks"])
def test_a_save_crosses_the_bus_once_into_reused_pinned_memory(client, name, counts, way):
    state = [cupy.asarray(noise(size)) for size in (66, 5)]

    def save():
        if way == "ranks":
            other = client.async_save([noise(66), noise(5)], name, rank=1, world_size=2)
            client.save(state, name, rank=0, world_size=2)
            other.result()
        elif way == "async_save":
            client.async_save(state, name).result()
        else:
            client.save(state, name)

    save()
    assert (counts["device to host"], counts["unpinned"]) == (71 * MIB, 0)
    assert counts["pinned"] < 150e6
    if way == "async_save":
        counts.clear()
        save()
        assert not counts["pinned"]
    assert_same(client.load(name, device="cpu"), [noise(66), noise(5)])


def test_many_small_tensors_share_their_waits(client, name, counts):
    arrays = [noise(1 / 256, seed) for seed in range(2000)]
    client.save(list(map(cupy.asarray, arrays)), name)
    loaded = client.load(name)
    assert counts["waits"] < 20
    assert (counts["host to device"], counts["unpinned"]) == (2000 * 4096, 0)
    assert_same([array.get() for array in loaded], arrays)


@pytest.mark.parametrize("kind", [gpus.Torch, gpus.Paddle, gpus.Jax])
def test_each_framework_takes_the_direct_way(client, name, counts, kind, monkeypatch):
    kit = kind(monkeypatch)
    client.save([kit.put(noise(3))], name)
    client.load(name, into=client.load(name, device="cuda"))
    assert (counts["device to host"], counts["host to device"]) == (3 * MIB, 6 * MIB)
    kit.close()


def test_sharded_jax_arrays_are_filled_once_for_all_replicas(client, name, counts, monkeypatch):
    kit, array = gpus.Jax(monkeypatch), noise(4).reshape(2048, 2048)
    client.save([jax.device_put(array, sharding("x", "y"))], name)
    target = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding("x"))]
    client.load(name, into=target)
    assert (counts["device to host"], counts["host to device"]) == (4 * MIB, 4 * MIB)
    assert target[0].sharding == sharding("x")
    assert all((np.asarray(it.data) == array[it.index]).all() for it in target[0].addressable_shards)
    kit.close()


def test_the_callers_current_device_stays(client, name):
    with cupy.cuda.Device(1):
        state = [cupy.asarray(noise(2))]
    with cupy.cuda.Device(0):
        client.save([*state, cupy.asarray(noise(2, 1))], name)
        loaded = client.load(name, device="cuda:1")
        assert cuda.thread.devices == [0]
    assert [array.device.id for array in loaded] == [1, 1]
    assert_same([array.get() for array in loaded], [noise(2), noise(2, 1)])


@pytest.mark.parametrize("sharing", ["on", "off", "failing"])
@pytest.mark.one_machine
def test_a_placed_version_goes_from_gpu_to_gpu_if_it_can(client, name, counts, monkeypatch, sharing):
    state = {"large": noise(5), "small": noise(0.01), "host": noise(1, 1)}
    client.save(state, name, place="cuda:1")
    monkeypatch.setenv("TENSORHOLD_SAME_HOST", str(int(sharing != "off")))
    cuda.refused.update(["open_exported"] * (sharing == "failing"))
    target = {key: np.zeros_like(array) for key, array in state.items()}
    target |= {key: cupy.asarray(target[key]) for key in ("large", "small")}
    client.load(name, into=target)
    assert_same({key: it if key == "host" else it.get() for key, it in target.items()}, state)
    ways = ["device to device", "host to device"][:: 1 if sharing == "on" else -1]
    assert [counts[way] for way in ways] == [state["large"].size + state["small"].size, 0]
    assert not counts["open handles"]


def test_a_copy_from_a_server_that_died_meanwhile_is_not_trusted(start_server, monkeypatch):
    server = start_server()
    with server.client(timeout=1) as client:
        client.save(noise(2), "doomed", place="cuda:0")
        opened = cuda.open_exported
        monkeypatch.setattr(cuda, "open_exported", lambda handle: (opened(handle), server.kill())[0])
        with pytest.raises(tensorhold.UnavailableError):
            client.load("doomed", device="cuda")


def test_a_save_goes_on_when_memory_cannot_be_pinned(client, name, counts, monkeypatch):
    monkeypatch.setattr("tensorhold.transfer.staging._packs", PagePool())
    cuda.refused.add("pin")
    with pytest.warns(UserWarning, match="cannot be pinned.*OUT_OF_MEMORY"):
        client.save(cupy.asarray(noise(2)), name)
    assert_same(client.load(name, device="cpu"), noise(2))


@pytest.mark.paddle
def test_the_frameworks_own_devices_are_understood(round_trip):
    for framework, device in [("torch", torch.device("cpu")), ("paddle", paddle.CPUPlace())]:
        assert round_trip(np.ones(2), framework=framework, device=device).tolist() == [1, 1]
    last = jax.devices()[-1]
    assert round_trip(np.ones(2, "float32"), framework="jax", device=last).devices() == {last}
    for framework in ("torch", "paddle", "jax"):
        with pytest.raises(tensorhold.UnsupportedError, match="no cuda:3"):
            round_trip(np.ones(2, "float32"), framework=framework, device=torch.device("cuda:3"))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("STANDIN_DRIVER", "0", "NVIDIA driver is missing"),
        ("STANDIN_DRIVER", "11000", "driver.*too old"),
        ("STANDIN_GPUS", "0", "sees no GPU"),
        ("PYTHONPATH", None, "CuPy is not installed"),
    ],
)
def test_the_server_says_what_is_missing(start_server, monkeypatch, tmp_path, variable, value, message):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cupy'] = None")
    monkeypatch.setenv(variable, value or str(tmp_path), prepend=None if value else ":")
    with start_server().client() as client:
        with pytest.raises(tensorhold.UnsupportedError, match=message):
            client.save(np.ones(2), "a", place="cuda")
        assert client.save(np.ones(2), "a", place="auto").place == "cpu"


def test_the_server_leaves_room_for_other_users_of_the_card(start_server, monkeypatch):
    monkeypatch.setenv("STANDIN_TOTAL", str(10_000 * MIB))
    monkeypatch.setenv("STANDIN_TAKEN", str(9_480 * MIB))
    with start_server().client() as client:
        client.save(noise(5), "fits", place="cuda")
        assert {it.name: it.budget for it in client.devices()}["cuda:0"] == 260 * MIB
        with pytest.raises(tensorhold.NoSpaceError, match=f"room for {2 * MIB:,}"):
            client.save(noise(5), "does-not", place="cuda")


def test_only_a_gpu_that_is_asked_for_gets_a_context(start_server, monkeypatch, tmp_path):
    (contexts := tmp_path / "contexts").mkdir()
    monkeypatch.setenv("STANDIN_CONTEXTS", str(contexts))
    monkeypatch.setenv("STANDIN_BUSY", "0")
    server = start_server()
    with server.client() as client:
        client.save(noise(2), "a", place="cpu")
        assert [it.name for it in client.devices()] == ["cpu", "cuda:0", "cuda:1"]
        assert not list(contexts.iterdir())
        assert client.save(noise(2), "a", place="auto").place == "cuda:1"
        assert [it.name for it in contexts.iterdir()] == ["1"]
        assert server.log.count("cuda:0 failed with CUDA error 46") == 1


def test_a_version_whose_rounded_packs_would_not_fit_is_refused_before_the_upload(start_server):
    server = start_server(gpu_budget="66MiB")
    with server.client() as client, pytest.raises(tensorhold.NoSpaceError, match=f"room for {66 * MIB:,}"):
        client.save([noise(32.5), noise(32.5, 1)], "a", place="cuda")


def test_with_no_budget_even_an_upload_of_unknown_size_keeps_off_the_gpus():
    memory = Memory(Settings(gpu_budget=0))
    assert memory.reserve("holder", Draft("a", place="auto", durable=False)).device.name == "cpu"


def test_durable_versions_outlive_their_gpu(start_server, monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_BROKEN", str(broken := tmp_path / "broken"))
    with start_server().client() as client:
        for key, size in [("large", 3), ("small", 0.01)]:
            client.save(noise(size), key, place="cuda")
        client.save(noise(0.01), "passed", place="cuda", durable=False)
        broken.touch()
        monkeypatch.delenv("STANDIN_BROKEN")
        assert_same(client.load("large", device="cuda").get(), noise(3))
        assert_same(client.load("small"), noise(0.01))
        with pytest.raises(tensorhold.Error, match="cuda:0 failed with CUDA error 214"):
            client.load("passed")
        assert client.save(noise(3, 1), "large", place="auto").place == "cpu"


def test_the_real_cupy_is_asked_in_a_way_that_it_understands():
    script = "from tensorhold_server.placement.cuda import find_gpus; print(find_gpus(None))"
    said = subprocess.check_output(
        [sys.executable, "-c", script], env=gpus.environment_without_standin(), text=True
    )
    assert re.search("CudaDevice|NVIDIA driver", said)


@pytest.mark.one_machine
def test_a_handle_is_only_for_those_who_may_have_one(client, name):
    client.save(noise(2), name, place="cuda:0")
    service = client._service()
    lease = service.open(Ref(name), True).lease
    assert service.share(name, lease, False) is None
    assert service.share(name, lease, True).place == "cuda:0"
    service.close(lease)


def test_a_garbled_block_never_reaches_the_gpu(client, name, counts, monkeypatch):
    client.save(noise(3), name)
    take, spoiled = download._take, iter([True])

    def garble_once(reader, expected, block):
        return take(reader, b"" if next(spoiled, False) else expected, block)

    monkeypatch.setattr(download, "_take", garble_once)
    assert_same(client.load(name, device="cuda").get(), noise(3))
    assert (counts["host to device"], next(spoiled, None)) == (3 * MIB, None)


@pytest.mark.parametrize("skipped", [None, "reserve", "drain", "_arrived"])
def test_a_segment_holds_its_bytes_and_then_zeros_unless_a_wait_is_removed(monkeypatch, skipped):
    wait, data = Lane._wait, noise(9).tobytes()
    monkeypatch.setattr(
        Lane, "_wait", lambda lane, slot: sys._getframe(1).f_code.co_name == skipped or wait(lane, slot)
    )
    with cupy.cuda.Device(0):
        device = find_gpus(None)[0][0]
        segment = device.allocate(device.footprint(len(data)))
        segment.fill(len(data), ChunkReader([data]))
        is_held = cuda.device_bytes(segment.address, 10 * MIB).tobytes() == data + bytes(MIB)
        is_given = b"".join(map(bytes, segment.chunks(0, len(data)))) == data
        segment.free()
    assert (is_held and is_given) == (skipped is None)


def test_without_its_wait_for_the_producer_a_save_stores_stale_bytes(client, name, monkeypatch):
    monkeypatch.setattr("tensorhold.buffers.source.await_producers", lambda buffers: None)
    array = cupy.asarray(noise(2, 1))
    array[...] = cupy.asarray(noise(2, 2))
    client.save(array, name)
    assert_same([client.load(name, device="cpu"), array.get()], [noise(2, 1), noise(2, 2)])


def test_the_gpu_benchmark_runs(tmp_path, counts, monkeypatch):
    monkeypatch.setattr(gpu_benchmark, "settle", lambda: None)
    outcome = gpu_benchmark.run(Bench(tmp_path, [Tensorhold], rounds=1), count=2)
    assert len(outcome.targets) == 3
    assert counts["device to device"] == 2 * 2 * gpu_benchmark.TENSOR_BYTES


_PARAMETERS = """
import inspect, json, operator, re, sys, cupy
def parameters(path):
    found = operator.attrgetter(path)(cupy)
    if not callable(found):
        return found
    try:
        return list(inspect.signature(found).parameters)
    except ValueError:  # Cython puts them in the docstring
        listed = re.search(r"\\((.*?)\\)", found.__doc__)[1]
        return [part.partition("=")[0].split()[-1] for part in listed.split(",") if part]
print(json.dumps([cupy.__file__, {path: parameters(path) for path in sys.argv[1:]}]))
"""


def test_the_stand_in_has_the_signatures_of_the_installed_cupy():
    owners = {"": cupy, "ndarray.": cupy.ndarray, "cuda.": cupy.cuda, "cuda.runtime.": cupy.cuda.runtime}
    ours = {
        prefix + name: list(inspect.signature(found).parameters) if callable(found) else found
        for prefix, owner in owners.items()
        for name, found in vars(owner).items()
        if name[0] != "_" and (inspect.isfunction(found) or isinstance(found, int) or name == "Device")
    }
    command = [sys.executable, "-c", _PARAMETERS, *ours]
    path, theirs = json.loads(subprocess.check_output(command, env=gpus.environment_without_standin()))
    assert gpus.STANDIN not in path
    assert ours == theirs
    assert len(ours) > 20


def test_the_prototypes_are_those_of_nvidias_bindings():
    declared = distribution("cuda-bindings").locate_file("cuda/bindings/cydriver.pxd").read_text()
    kinds = dict.fromkeys(["CUcontext", "CUstream", "CUevent", "void*"], ctypes.c_void_p)
    kinds |= dict.fromkeys(["CUresult", "CUdevice", "int"], ctypes.c_int)
    kinds |= {"unsigned int": ctypes.c_uint, "size_t": ctypes.c_size_t, "CUdeviceptr": ctypes.c_ulonglong}
    kinds |= {"const char*": ctypes.c_char_p, "CUipcMemHandle": driver.IpcHandle}
    for name, prototype in driver.PROTOTYPES.items():
        listed = re.search(rf"CUresult {name.removesuffix('_v2')}\((.*?)\)", declared)[1]
        names = [parameter.rpartition(" ")[0] for parameter in listed.split(", ")]
        assert prototype == tuple(kinds.get(it) or ctypes.POINTER(kinds[it[:-1]]) for it in names), name
