"""Local files in each format, the options of a load on them, and how a file is replaced."""

import argparse
import errno
import io
import json
import os
import stat
import subprocess
import sys
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorhold
from tensorhold import DenseTensor
from tests.checks import assert_same, flip_byte, paddle, random_array

STATE = {"a/w": random_array("float32", (4, 3)), "n": random_array("int8", (4, 2))}
READERS = {
    "m.safetensors": lambda path: dict(sorted(safetensors.numpy.load_file(path).items())),
    "m.npz": lambda path: dict(np.load(io.BytesIO(path.read_bytes()))),
    "m.pt": lambda path: {key: tensor.numpy() for key, tensor in torch.load(path).items()},
    "m.bin": lambda path: {key: tensor.numpy() for key, tensor in torch.load(path).items()},
    "m.anything": lambda path: paddle.load(str(path), return_numpy=True),
}


@pytest.mark.parametrize(
    "file_name", [pytest.param(it, marks=[pytest.mark.paddle] * (it == "m.anything")) for it in READERS]
)
def test_the_suffix_picks_the_format_of_a_save_and_the_content_that_of_a_load(file_name, tmp_path):
    tensorhold.save(STATE, path := tmp_path / "new" / "folder" / file_name)
    assert_same(READERS[file_name](path), STATE)
    for place in (io.BytesIO(path.read_bytes()), path.rename(tmp_path / "misnamed.npy")):
        assert_same(tensorhold.load(place, framework="numpy"), STATE)


@pytest.mark.parametrize("file_name", READERS)
def test_load_options_work_on_files(file_name, tmp_path):
    tensorhold.save(
        state := {"w": np.arange(12.0).reshape(4, 3), "n": STATE["n"]}, path := tmp_path / file_name
    )
    found = tensorhold.load(path, exclude="n", framework="torch", dtype="float16", slice=np.s_[1:, ::2])
    assert_same(found, {"w": torch.tensor(state["w"][1:, ::2]).half()})
    target = {"w": torch.zeros(4, 3, dtype=torch.float64)}
    with pytest.raises(tensorhold.InvalidDataError, match="'n'"):
        tensorhold.load(path, into=target)
    assert list(tensorhold.load(path, into=target, strict=False).skipped) == ["n"]
    assert_same(target["w"].numpy(), state["w"])
    with pytest.raises(tensorhold.NotFoundError, match="no key matches"):
        tensorhold.load(path, keys="absent")


def test_options_come_before_the_suffix(tmp_path):
    tensor = DenseTensor(STATE["n"], [[0, 1, 4]])
    tensorhold.save(tensor, path := tmp_path / "t.npy", use_binary_format=True)
    assert_same(
        tensorhold.load(path, sequences=(1, 2), return_numpy=True), DenseTensor(STATE["n"][1:], [[0, 3]])
    )
    tensorhold.save(STATE["n"], path)
    assert_same([np.load(path), tensorhold.load(path)], [STATE["n"]] * 2)
    for format in ("npz", "torch", "safetensors"):
        (buffer := io.BytesIO()).write(b"before")
        tensorhold.save(STATE, buffer, format=format)
        buffer.seek(6)
        assert_same(tensorhold.load(buffer, framework="numpy"), STATE)


@pytest.mark.paddle
def test_paddles_tensors_make_a_bin_file_paddles(tmp_path):
    tensorhold.save(state := {"w": paddle.ones([2])}, tmp_path / "m.bin")
    assert_same(paddle.load(str(tmp_path / "m.bin")), state)


@pytest.mark.parametrize("file_name", ["m.safetensors", "m.npz", "m.pt"])
def test_a_loss_is_refused_unless_lossy(file_name, tmp_path):
    state = {"w": DenseTensor(STATE["n"], [[0, 4]])}
    with pytest.raises(tensorhold.UnsupportedError, match=r"a LoD at 'w'.*lossy"):
        tensorhold.save(state, tmp_path / file_name)
    assert not list(tmp_path.iterdir())
    tensorhold.save(state, tmp_path / file_name, lossy=True)
    assert_same(tensorhold.load(tmp_path / file_name, framework="numpy"), {"w": STATE["n"]})


def test_npz_files_of_numpy(tmp_path):
    state = {"f": np.asfortranarray(STATE["a/w"]), "big": np.arange(3, dtype=">i4"), "none": np.ones((0, 2))}
    np.savez_compressed(path := tmp_path / "m.npz", **state)
    assert_same(tensorhold.load(path), state)
    np.savez(path, w=np.zeros(10_000))
    flip_byte(path, 50_000)
    with pytest.raises(tensorhold.InvalidDataError, match="CRC"):
        tensorhold.load(path)
    np.savez(path, w=np.array([None]))
    with pytest.raises(tensorhold.UnsupportedError, match="pickle"):
        tensorhold.load(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)}
        )
    with pytest.raises(tensorhold.InvalidDataError, match="cut off"):
        tensorhold.load(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_go_through_its_restricted_loader(zipped, tmp_path):
    state, path = {"model": torch.nn.Linear(2, 2).bfloat16().state_dict(), "epoch": 3}, tmp_path / "m.pt"
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    assert_same(tensorhold.load(path), state)
    state["args"] = argparse.Namespace(lr=1)
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(tensorhold.UnsupportedError, match=r"argparse\.Namespace"):
        tensorhold.load(path)
    assert_same(tensorhold.load(path, allow_pickle=True), state)
    with pytest.raises(tensorhold.UnsupportedError, match="weights_only"):
        tensorhold.save({"loss": np.float32(1)}, path)


def test_a_sharded_hugging_face_folder(tmp_path):
    places = {key: f"model-{number}.safetensors" for number, key in enumerate(STATE)}
    for key, name in places.items():
        safetensors.numpy.save_file({key: STATE[key]}, tmp_path / name, {"format": "pt"})
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "config.json").write_text("{}")
    for path in (tmp_path, index):
        assert_same(dict(found := tensorhold.load(path)), STATE)
    tensorhold.save(found, tmp_path / "whole.safetensors")
    with safetensors.safe_open(tmp_path / "whole.safetensors", "numpy") as whole:
        assert whole.metadata() == {"format": "pt"}
    for name, message in (("../other", "outside"), ("absent", "absent"), (places["a/w"], "lacks it")):
        index.write_text(json.dumps({"weight_map": {**places, "n": name}}))
        with pytest.raises(tensorhold.InvalidDataError, match=message):
            tensorhold.load(tmp_path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    tensorhold.save([1], path := tmp_path / "m")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tensorhold.NoSpaceError, match=str(path)):
        tensorhold.save(STATE, path)
    assert (list(tmp_path.iterdir()), tensorhold.load(path)) == ([path], [1])


def test_a_save_syncs_the_file_before_its_name_and_the_folders_too(tmp_path, monkeypatch):
    path, synced = tmp_path / "new" / "m", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists()))
    )
    tensorhold.save(STATE, path)
    inodes = [each.stat().st_ino for each in (tmp_path.parent, tmp_path, path, path.parent)]
    assert synced == list(zip(inodes, (False, False, False, True), strict=True))


def test_modes_links_and_pipes(tmp_path):
    path, link, pipe = tmp_path / "m", tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("m")
    umask = os.umask(0o027)
    try:
        tensorhold.save([1], link)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        tensorhold.save([2], link)
    finally:
        os.umask(umask)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), tensorhold.load(path)) == (True, 0o604, [2])
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(tensorhold.save, STATE, pipe)
        assert_same(tensorhold.load(pipe, return_numpy=True), STATE)
        saving.result()
    assert pipe.is_fifo()


WITHOUT_FRAMEWORKS = """
import sys
sys.modules["paddle"] = sys.modules["torch"] = None
import tensorhold
tensorhold.load
assert "tensorhold.formats.pickles" not in sys.modules
state = tensorhold.load(sys.argv[1])
assert state["h"].dtype.name == "bfloat16"
tensorhold.save(state, sys.argv[1])
"""


@pytest.mark.paddle
def test_paddle_files_need_no_paddle(tmp_path):
    paddle.save(state := {"h": paddle.ones([2], "bfloat16")}, path := str(tmp_path / "m.pdparams"))
    subprocess.run([sys.executable, "-c", WITHOUT_FRAMEWORKS, path], check=True)
    assert_same(paddle.load(path), state)


@pytest.mark.paddle
def test_token_ids_in_a_pickle_stay_uint16_for_numpy(tmp_path):
    paddle.save(state := {"ids": np.array([1, 50256], "uint16"), "n": 3}, str(tmp_path / "ids"))
    assert_same(tensorhold.load(tmp_path / "ids", return_numpy=True), state)


def test_metadata_that_is_not_text_is_not_dropped_silently(tmp_path):
    state, path = OrderedDict(w=np.ones(1)), tmp_path / "m.safetensors"
    state.metadata = {"format": "pt", "step": 5}
    with pytest.raises(tensorhold.UnsupportedError, match="metadata other than text at 'step'"):
        tensorhold.save(state, path)
    tensorhold.save(state, path, lossy=True)
    assert tensorhold.load(path).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    ("state", "file_name"),
    [
        ({"c": {"v": torch.float32}}, "m.pd"),
        ({"v": 2**3000}, "m.pt"),
        ({"k" * 70_000: np.ones(1)}, "m.npz"),
        (1, "\ud800"),
    ],
    ids=["dtype", "integer", "key", "path"],
)
def test_a_save_that_could_not_be_loaded_is_refused(tmp_path, state, file_name):
    with pytest.raises(tensorhold.InvalidDataError):
        tensorhold.save(state, tmp_path / file_name)
    assert not list(tmp_path.iterdir())


@pytest.mark.paddle
@pytest.mark.parametrize(("file_name", "options"), [("scheduler.bin", {}), ("best.pth", {"protocol": 2})])
def test_paddle_reads_what_was_plainly_meant_for_it(tmp_path, file_name, options):
    tensorhold.save({"last_epoch": 3}, tmp_path / file_name, **options)
    assert paddle.load(str(tmp_path / file_name)) == {"last_epoch": 3}
