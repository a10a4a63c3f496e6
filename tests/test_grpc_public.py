"""The public gRPC methods, as another language sees them: through stubs made from protos/, and grpcurl."""

import base64
import functools
import importlib
import json
import queue
import shutil
import struct
import subprocess
import sys
import types
from pathlib import Path

import grpc
import numpy as np
import pytest

import tensorhold
from tests.checks import flip_byte, noise, paddle
from tests.servers import eventually, require

PROTOS = Path(__file__).parent.with_name("protos")
Status = grpc.StatusCode


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("stubs"), {}
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    # The folders are left out of the modules' names, which would else be inside the client's package.
    for file in sorted(PROTOS.rglob("*.proto")):
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={file.parent}"]
        subprocess.run([*protoc, *outputs, file.name], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for module in ("store_pb2", "store_pb2_grpc", "var_desc_pb2"):
            modules[module] = importlib.import_module(module)
    return types.SimpleNamespace(**modules)


@pytest.fixture
def pb(generated):
    return generated.store_pb2


@pytest.fixture
def store(server, generated):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        stub, options = generated.store_pb2_grpc.StoreStub(channel), {"timeout": 200}
        options["metadata"] = [("authorization", f"Bearer {server.token}")]
        methods = {name: functools.partial(method, **options) for name, method in vars(stub).items()}
        yield types.SimpleNamespace(**methods, start_put=functools.partial(stub.Put.future, **options))


def dense_header(generated, kind, *dims):
    described = generated.var_desc_pb2.TensorDesc(data_type=kind, dims=dims).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(described)) + described


@pytest.mark.paddle
def test_stubs_alone_store_a_tensor_that_paddle_reads(store, pb, generated, server, name, tmp_path):
    array = np.random.default_rng(0).random((1280, 1024), np.float32)  # one message of 5 MiB
    file = dense_header(generated, "FP32", *array.shape) + array.tobytes()
    header = pb.PutHeader(name=name, step=0, metrics={"loss": 2.5}, place="cpu")
    parts = [
        pb.PutRequest(header=header),
        pb.PutRequest(data=file[:7]),
        pb.PutRequest(data=file[7:], commit=True),
    ]
    version = store.Put(iter(parts)).version
    assert (version.version, version.HasField("step"), version.place) == (1, True, "cpu")
    assert dict(version.metrics) == {"loss": 2.5}

    first, *rest = store.Get(pb.GetRequest(name=name, step=0))
    assert (first.header.size, first.header.format, first.header.shape.dims) == (
        len(file),
        "dense",
        [1280, 1024],
    )
    (path := tmp_path / "w.pdtensor").write_bytes(b"".join(part.data for part in rest))
    assert path.read_bytes() == file == server.curl(f"/v1/data/{name}").stdout
    assert np.array_equal(np.array(paddle.load(str(path))), array)

    sliced = store.Get(pb.GetRequest(name=name, slice="3,:2", format="raw"))
    assert b"".join(part.data for part in sliced) == array[3, :2].tobytes()
    assert [key for part in store.List(pb.ListRequest(prefix=name)) for key in part.names][:1] == [name]
    assert [it.id for part in store.List(pb.ListRequest(name=name)) for it in part.versions] == [version.id]
    assert store.Delete(pb.DeleteRequest(name=name, all=True)).deleted == [1]
    with pytest.raises(grpc.RpcError) as refusal:
        list(store.Info(pb.InfoRequest(name=name)))
    assert refusal.value.code() == Status.NOT_FOUND
    assert dict(refusal.value.trailing_metadata())["tensorhold-error"] == "no-version"


@pytest.mark.parametrize(
    ("header", "rest", "cause"),
    [
        ({}, [{"data": b"[1]"}], "did not set commit"),
        ({"size": 3}, [{"data": b"[1]"}], "did not set commit"),
        ({"dtype": "uint8", "shape": {"dims": [2]}}, [{"data": b"ab"}], "did not set commit"),
        ({"size": 4}, [{"data": b"[1]", "commit": True}], "has 3 bytes"),
        ({"size": 2}, [{"data": b"[1]", "commit": True}], "longer than"),
        ({}, [{"data": b"[1]", "commit": True}, {"data": b" "}], "follows the one with commit"),
        ({}, [{"header": {"name": "x"}}], "only the first"),
        ({"format": "tar"}, [], "'format' is wrong"),
        ({"place": "moon"}, [], "is not a place"),
        (None, [{"data": b"[1]", "commit": True}], "needs a header"),
    ],
)
def test_a_faulty_put_stores_nothing(store, pb, client, name, header, rest, cause):
    start = [] if header is None else [{"header": {"name": name, **header}}]
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        store.Put(pb.PutRequest(**part) for part in start + rest)
    assert refusal.value.code() == Status.INVALID_ARGUMENT
    assert name not in client.names(name)


@pytest.mark.one_machine
def test_a_cancelled_put_never_commits(store, pb, generated, server, client, name):
    file, parts = dense_header(generated, "UINT8", 5 << 20) + bytes(5 << 20), queue.Queue()
    before = set(server.files("packs"))
    parts.put(pb.PutRequest(header={"name": name, "size": len(file)}, data=file))
    call = store.start_put(iter(parts.get, None))
    arrived = eventually(lambda: set(server.files("packs")) - before)
    call.cancel()
    parts.put(None)
    eventually(lambda: not any(path.exists() for path in arrived))
    assert name not in client.names(name)


@pytest.mark.one_machine
def test_damage_ends_a_get_with_data_loss(store, pb, server, client, name):
    before = set(server.files("packs"))
    client.save(noise(20), name)
    (pack,) = set(server.files("packs")) - before
    flip_byte(pack, 15 << 20)
    with pytest.raises(grpc.RpcError) as refusal:
        list(store.Get(pb.GetRequest(name=name)))
    assert refusal.value.code() == Status.DATA_LOSS


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_every_method_needs_the_token(store, pb, metadata):
    for method in pb.DESCRIPTOR.services_by_name["Store"].methods:
        request = getattr(pb, method.input_type.name)()
        given = iter([request]) if method.client_streaming else request
        with pytest.raises(grpc.RpcError) as refusal:
            list(getattr(store, method.name)(given, metadata=metadata))
        assert refusal.value.code() == Status.UNAUTHENTICATED


def test_100_000_tensors_meet_no_limit(store, pb, server, name):
    values = np.arange(100_000, dtype=np.int32).reshape(-1, 1)
    state = {f"the.model.has.many.layers.and.this.is.{at}": row for at, row in enumerate(values)}
    with server.client("grpc") as client:
        client.save(state, name)
        assert np.array_equal(np.stack(list(client.load(name).values())), values)
    first, *rest = store.Info(pb.InfoRequest(name=name))
    assert first.version.tensor_count == 100_000
    assert [tensor.key for part in rest for tensor in part.tensors] == list(state)
    means = [tensor.mean for part in store.Stats(pb.StatsRequest(name=name)) for tensor in part.tensors]
    assert means == list(range(100_000))


def test_stats_and_diff_give_what_python_does(store, pb, client, name):
    random = np.random.default_rng(0)
    client.save({"w": random.random((3, 4)), "zero": np.zeros(2), "gone": 1, "epoch": 1}, name, step=1)
    state = {"w": random.random((3, 4)), "zero": np.array([1, np.nan]), "none": np.zeros(0), "epoch": 2}
    client.save(state, name, step=2)

    def figures(message, *names):
        return [getattr(message, it) if message.HasField(it) else None for it in names]

    first, second = store.Stats(pb.StatsRequest(name=name, bins=3))
    assert first.version.step == 2
    for found, it in zip(second.tensors, client.stats(name, bins=3), strict=True):
        assert (found.key, found.dtype, tuple(found.shape.dims)) == (it.key, it.dtype, it.shape)
        assert (found.count, found.nans, found.zeros) == (it.count, it.nans, it.zeros)
        expected = [it.min, it.max, it.mean, it.std, it.norm]
        assert figures(found, "min", "max", "mean", "std", "norm") == expected
        assert (found.histogram.edges, found.histogram.counts) == (it.histogram.edges, it.histogram.counts)
    assert [it.key for part in store.Stats(pb.StatsRequest(name=name, nan=True)) for it in part.tensors] == [
        "zero"
    ]

    first, second = store.Diff(pb.DiffRequest(name=name, old_step=1))
    diff = client.diff(name)
    assert (first.header.old.step, first.header.new.step, dict(first.header.counts)) == (1, 2, diff.counts)
    for found, it in zip(second.changes, diff.changes, strict=True):
        assert (found.key, found.status) == (it.key, it.status)
        assert figures(found, "largest", "relative", "nonfinite") == [it.largest, it.relative, it.nonfinite]
        for side, leaf in zip(figures(found, "old", "new"), (it.old, it.new), strict=True):
            assert (side and (side.dtype, side.value)) == (leaf and (leaf.dtype or "", leaf.value or ""))
    with pytest.raises(grpc.RpcError, match="'order' is wrong") as refusal:
        list(store.Diff(pb.DiffRequest(name=name, order="size")))
    assert refusal.value.code() == Status.INVALID_ARGUMENT


def test_a_tensor_of_over_2_gib_meets_no_limit(store, pb, server, name):
    rows, row = 2049, np.random.default_rng(0).bytes(1 << 20)
    header = {"name": name, "dtype": "uint8", "shape": {"dims": [rows, len(row)]}, "format": "raw"}
    store.Put(
        iter([pb.PutRequest(header=header), *[pb.PutRequest(data=row)] * rows, pb.PutRequest(commit=True)])
    )
    with server.client("grpc") as client:
        loaded = client.load(name)
        client.delete(name, all=True)
    assert len(loaded) == rows
    assert all(each.tobytes() == row for each in loaded)


def test_grpcurl_needs_only_the_address(server, client, name):
    require(shutil.which("grpcurl"), "grpcurl is not installed; `make test` installs it with micromamba")

    def grpcurl(verb, request=None, token=server.token):
        options = ["-H", f"authorization: Bearer {token}", *(["-d", json.dumps(request)] if request else [])]
        command = ["grpcurl", "-plaintext", *options, f"127.0.0.1:{server.grpc_port}", verb]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    assert "tensorhold.v1.Store" in grpcurl("list", token="").split()
    health = grpcurl("grpc.health.v1.Health/Check", {"service": "tensorhold.v1.Store"}, token="")
    assert json.loads(health) == {"status": "SERVING"}
    file = base64.b64encode(tensorhold.save_dense_tensor_to_memory(np.arange(3.0))).decode()
    put = {"header": {"name": name}, "data": file, "commit": True}
    assert "Unauthenticated" in grpcurl("tensorhold.v1.Store/Put", put, token="wrong")
    assert json.loads(grpcurl("tensorhold.v1.Store/Put", put))["version"]["version"] == "1"
    assert client.load(name).tolist() == [0, 1, 2]
    assert '"float64"' in grpcurl("tensorhold.v1.Store/Info", {"name": name})
    assert '"mean": 1,' in grpcurl("tensorhold.v1.Store/Stats", {"name": name})
    client.save(np.arange(3.0) * 4, name)
    assert '"largest": 6,' in grpcurl("tensorhold.v1.Store/Diff", {"name": name})
