"""Exported models, folders of one-tensor files and distributed checkpoints."""

import os
import pickle
import resource
import subprocess
import sys

import numpy as np
import pytest

import tensorhold
from tests.checks import assert_same, dense_bytes, paddle, random_array

EXPORT = """
import sys, paddle
model = paddle.nn.Sequential(*(paddle.nn.Linear(2 + at, 3 + at) for at in range(11)))
paddle.jit.save(model, sys.argv[1], [paddle.static.InputSpec([None, 2])])
paddle.save(model.state_dict(), sys.argv[1] + ".pdparams")
"""


@pytest.mark.paddle
@pytest.mark.parametrize("program", ["json", "pdmodel"])
def test_an_exported_model_gets_its_names(program, tmp_path):
    prefix = str(tmp_path / "m")
    # The kind of program is fixed when Paddle is imported.
    environment = {**os.environ, "FLAGS_enable_pir_api": str(int(program == "json"))}
    (tmp_path / "export.py").write_text(EXPORT)
    subprocess.run([sys.executable, tmp_path / "export.py", prefix], env=environment, check=True)
    state = paddle.load(f"{prefix}.pdparams")
    by_name = dict(sorted((tensor.name, tensor) for tensor in state.values()))
    assert_same(found := tensorhold.load(f"{prefix}.pdiparams"), by_name)
    assert [tensor.name for tensor in found.values()] == list(by_name)
    by_prefix = by_name if program == "json" else state
    assert_same(sorted(tensorhold.load(prefix).items()), sorted(by_prefix.items()))
    named = tensorhold.load(tmp_path, model_filename=f"m.{program}", params_filename="m.pdiparams")
    assert_same(named, by_name)

    streams = [dense_bytes(tensor.numpy()) for tensor in by_name.values()]
    for wrong, message in ((streams[1:], "22 parameters, but it has 21"), (streams[::-1], "the shape")):
        (tmp_path / "m.pdiparams").write_bytes(b"".join(wrong))
        with pytest.raises(RuntimeError, match=message):
            tensorhold.load(f"{prefix}.pdiparams")
    os.remove(f"{prefix}.{program}")
    assert_same(tensorhold.load(f"{prefix}.pdiparams"), list(by_name.values())[::-1])


@pytest.mark.paddle
def test_a_folder_of_more_tensors_than_files_can_be_open(tmp_path):
    for name in ["sub/b", *(f"w{at}" for at in range(300))]:
        paddle.save(paddle.rand([2]), str(tmp_path / name), use_binary_format=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        found = tensorhold.load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(found, dict(sorted(paddle.load(str(tmp_path)).items())))
    (tmp_path / "notes.txt").write_text("no tensor")
    with pytest.raises(tensorhold.InvalidDataError, match=r"notes\.txt"):
        tensorhold.load(tmp_path)


@pytest.mark.paddle
@pytest.mark.parametrize("safetensors", [False, True])
def test_a_distributed_checkpoint(safetensors, tmp_path):
    state = {"model": {"a.b": paddle.rand([2, 3]), "h": paddle.ones([4], "bfloat16")}, "t": paddle.rand([1])}
    paddle.distributed.save_state_dict(state, str(tmp_path), safetensors=safetensors)
    assert_same(tensorhold.load(tmp_path), state)


@pytest.mark.paddle
def test_a_checkpoint_with_stale_metadata_is_refused(tmp_path):
    for length in (1, 5):
        paddle.distributed.save_state_dict({"t": paddle.rand([length])}, str(tmp_path))
    with pytest.raises(tensorhold.InvalidDataError, match="old metadata"):
        tensorhold.load(tmp_path)


def write_ranks(folder, whole, shards):
    """Each shard is an offset, a shape, and a range of its flat elements or None."""
    from paddle.distributed.flex_checkpoint.dcp.metadata import (
        LocalTensorIndex,
        LocalTensorMetadata,
        Metadata,
    )

    described, places = [], {}
    for rank, (offset, shape, span) in enumerate(shards):
        data = whole[tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))]
        data = data.ravel()[span] if span else data.copy()
        paddle.save({"w": paddle.to_tensor(data)}, str(folder / f"{rank}_0.distcp"))
        described.append(LocalTensorMetadata(offset, shape, "int32", whole.shape, bool(span), span))
        places[LocalTensorIndex("w", offset, bool(span), span, rank, shape)] = f"{rank}_0.distcp"
    (folder / "0.metadata").write_bytes(pickle.dumps(Metadata({"w": described}, places, {"w": ("w",)})))


@pytest.mark.paddle
def test_shards_of_several_ranks_are_put_together(tmp_path):
    whole = random_array("int32", (4, 6))
    left = ((0, 0), (4, 2), None)
    shards = [left, left, ((0, 2), (4, 4), slice(0, 7)), ((0, 2), (4, 4), slice(7, 16))]
    write_ranks(tmp_path, whole, shards)
    assert_same(tensorhold.load(tmp_path, return_numpy=True), {"w": whole})
    assert_same(tensorhold.load(tmp_path, return_numpy=True, slice=np.s_[1:3, 1:5]), {"w": whole[1:3, 1:5]})
    write_ranks(tmp_path, whole, shards[:3])
    with pytest.raises(tensorhold.InvalidDataError, match="do not make up"):
        tensorhold.load(tmp_path)


@pytest.mark.paddle
@pytest.mark.filterwarnings("ignore")
def test_an_exported_recurrent_layer(tmp_path):
    layer = paddle.nn.LSTM(2, 2)
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "model"), input_spec=[paddle.static.InputSpec([1, 3, 2])])
    expected = {weight.name: weight.numpy() for weight in layer.parameters()}
    loaded = tensorhold.load(tmp_path / "model", return_numpy=True)
    assert_same(loaded, dict(sorted(expected.items())))


def test_a_stale_index_beside_a_whole_model_is_refused(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    tensorhold.save({"a": np.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(tensorhold.InvalidDataError, match="has both"):
        tensorhold.load(tmp_path)
