"""`push`, `pull` and `convert`, and progress bars."""

import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorhold
from tests.checks import assert_same, dense_bytes, flip_byte, noise, paddle, random_array
from tests.servers import COMMAND, eventually, memory_kib
from tests.terminals import on_terminal

FLAT = {"a.weight": random_array("float32", (3, 4)), "b": random_array("int64", (5,))}
ONE = np.arange(6, dtype="float32").reshape(2, 3)
# Each by its own library.
FILES = {
    ".safetensors": (safetensors.numpy.save_file, safetensors.numpy.load_file),
    ".npz": (lambda state, path: np.savez(path, **state), lambda path: dict(np.load(path))),
    ".pdparams": (
        lambda state, path: paddle.save(state, path),
        lambda path: paddle.load(path, return_numpy=True),
    ),
    ".pt": (
        lambda state, path: torch.save({key: torch.tensor(it) for key, it in state.items()}, path),
        lambda path: {key: it.numpy() for key, it in torch.load(path).items()},
    ),
}
OTHERS = [suffix for suffix in FILES if suffix != ".pdparams"]


@pytest.mark.parametrize(
    ("origin", "suffixes"),
    [pytest.param(it, OTHERS, id=it) for it in OTHERS]
    + [pytest.param(it, [".pdparams"], id=f"paddle from {it}") for it in OTHERS]
    + [pytest.param(".pdparams", FILES, id="paddle to all")],
)
def test_every_format_becomes_every_other(cli, name, origin, suffixes):
    FILES[origin][0](dict(FLAT), f"in{origin}")
    assert cli("push", f"in{origin}", name)[1:] == (
        f"Stored {name} version 1: 2 tensors, 88 B\n".encode(),
        "",
    )
    for suffix in suffixes:
        cli("pull", f"th://{name}", f"pulled{suffix}")
        cli("convert", f"in{origin}", f"converted{suffix}")
        for path in (f"pulled{suffix}", f"converted{suffix}"):
            assert_same(dict(sorted(FILES[suffix][1](path).items())), FLAT)


def test_one_tensor_in_each_of_its_formats(cli, client, name):
    client.save({"layer": {"w": ONE}}, name)
    described = {"w.raw": ["--dtype", "float32", "--shape", "2,3"], "w.json": ["--dtype", "float32"]}
    for path in ("w.npy", "w.pdtensor", "w.raw", "w.json"):
        cli("pull", name, path, "--key", "layer/w")
        cli("push", path, f"{name}/back", *described.get(path, []))
        assert_same(client.load(f"{name}/back", framework="numpy"), ONE)
    assert (Path("w.pdtensor").read_bytes(), Path("w.raw").read_bytes()) == (dense_bytes(ONE), ONE.tobytes())
    assert_same(np.load("w.npy"), ONE)


def test_a_tree_goes_out_and_in_as_json(cli, client, name):
    client.save(state := {"w": ONE, "b": np.arange(2)}, name)
    cli("pull", name, "tree.json")
    cli("push", "tree.json", name)
    assert_same(client.load(name, version=2), state)


def test_a_folder_goes_in_with_its_step_and_metrics(cli, client, name):
    os.mkdir("model")
    safetensors.numpy.save_file(FLAT, "model/model.safetensors")
    pushed = cli("push", "model", f"th://{name}", "-s", 7, "-m", "loss=2.5", "-m", "seen=3", "--json").json
    assert (pushed["step"], client.info(name).metrics) == (7, {"loss": 2.5, "seen": 3})
    assert_same(client.load(name)["b"], FLAT["b"])


def test_pull_takes_a_part(cli, client, name):
    client.save({"model": {"w": ONE, "v": ONE + 1}, "epoch": 1}, name, step=1)
    client.save(0, name, step=2)
    part = ["--key", "model", "--exclude", "*/v", "--slice", "1:", "--dtype", "float16"]
    cli("pull", name, "part.npz", "--step", 1, *part)
    assert_same(dict(np.load("part.npz")), {"w": ONE[1:].astype("float16")})


def test_pipes(cli, server, client, name):
    data = safetensors.numpy.save(FLAT)
    subprocess.run([COMMAND, "push", "-", name], env=server.environment, input=data, check=True)
    assert_same(dict(sorted(safetensors.numpy.load(cli("pull", name, "-").data).items())), FLAT)
    assert_same(np.load(io.BytesIO(cli("pull", name, "-", "--format", "npz").data))["b"], FLAT["b"])
    assert_same(
        torch.load(io.BytesIO(cli("pull", name, "-", "--format", "torch").data))["b"].numpy(), FLAT["b"]
    )


def test_nothing_is_dropped_unless_lossy(cli, client, name):
    client.save({"w": tensorhold.DenseTensor(ONE, lod=[[0, 2]]), "epoch": 3}, name)
    refusal = cli("pull", name, "out.safetensors", code=2).err
    assert all(word in refusal for word in ("'w'", "'epoch'", "--lossy"))
    assert not os.listdir()
    cli("pull", name, "out.safetensors", "--lossy")
    assert_same(safetensors.numpy.load_file("out.safetensors"), {"w": ONE})


def test_bad_input_stores_and_writes_nothing(cli, client, name):
    client.save(ONE, f"{name}/kept")
    Path("cut.safetensors").write_bytes(safetensors.numpy.save(FLAT)[:-1])
    Path("words").write_text("hello there")
    for arguments, code in (
        (["push", "cut.safetensors", name], 2),
        (["push", "words", name], 2),
        (["push", "words", name, "--dtype", "float32", "--shape", "2,3"], 2),
        (["push", "words", name, "--metric", "loss"], 2),
        (["push", "absent", name], 3),
        (["push", f"th://{name}", "words"], 2),
        (["pull", f"{name}/kept", "out.unknown"], 2),
        (["pull", f"{name}/kept", "."], 2),
    ):
        assert cli(*arguments, code=code).err.count("\n") == 1
    assert (name in client.names(name), sorted(os.listdir())) == (False, ["cut.safetensors", "words"])


def test_a_damaged_version_leaves_the_old_file(cli, start_server):
    server = start_server()
    server.client().save({"w": noise(3)}, "run")
    flip_byte(server.files("packs")[0], -10)
    Path("out.safetensors").write_text("old")
    assert "'w'" in cli("pull", "run", "out.safetensors", "--url", server.url, code=6).err
    assert (os.listdir(), Path("out.safetensors").read_text()) == (["out.safetensors"], "old")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_pull_leaves_nothing(server, client, proxy, name, tmp_path, how):
    client.save({"w": noise(4)}, name)
    proxy.faults["read"] = [("stall response", 2**21)]
    # A shell has a job in the background ignore SIGINT, and its children inherit that.
    command = [
        "env",
        "--default-signal",
        COMMAND,
        "pull",
        name,
        tmp_path / "out.safetensors",
        "--url",
        proxy.url,
    ]
    with subprocess.Popen(command, env=server.environment, stderr=subprocess.PIPE) as pull:
        eventually(lambda: proxy.calls["read"] and os.listdir(tmp_path), 60)
        pull.send_signal(how)
        assert (pull.wait(30), pull.stderr.read(), os.listdir(tmp_path)) == (128 + how, b"", [])


def test_pull_streams(server, client, name):
    client.save({"w": np.zeros(200 * 2**20, "uint8")}, name)
    with subprocess.Popen(
        [COMMAND, "pull", name, "-"], env=server.environment, stdout=subprocess.PIPE
    ) as pull:
        assert sum(len(pull.stdout.read(2**20)) for _ in range(190)) == 190 * 2**20
        assert memory_kib(pull.pid, "VmHWM") < 120_000
        pull.stdout.read()
    client.delete(name, all=True)


def test_a_terminal_gets_a_bar_and_no_binary(server, name, tmp_path):
    np.save(tmp_path / "w.npy", noise(3))
    code, shown = on_terminal([COMMAND, "push", tmp_path / "w.npy", name], server.environment)
    assert code == 0
    assert re.search(r"Sending .* 100% 3.1/3.1 MB .+ \d\d:\d\d", shown)
    code, shown = on_terminal([COMMAND, "pull", name, "-"], server.environment)
    assert (code, "not for a terminal" in shown) == (2, True)


PROGRESS = """
import sys, numpy as np, tensorhold
name, path = sys.argv[1:]
state = {"w": np.arange(500_000.0), "b": np.arange(5)}
for where in (name, name, path):
    tensorhold.save(state, where, progress=True)
    print("then", flush=True)
    assert (tensorhold.load(where, progress=True)["w"] == state["w"]).all()
    print("then", flush=True)
into = {key: np.zeros_like(it) for key, it in state.items()}
tensorhold.resume(name, into=into, progress=True)
assert (into["w"] == state["w"]).all()
print("then", flush=True)
tensorhold.save(state, name)
tensorhold.load(name)
"""


def test_progress_in_python(server, name, tmp_path):
    command = [sys.executable, "-c", PROGRESS, f"th://{name}", tmp_path / "w.safetensors"]
    code, shown = on_terminal(command, server.environment)
    *bars, rest = shown.split("then")
    ends = [re.findall(r"(\w+) \S+ +(\d+%) (\S+) MB", bar)[-1] for bar in bars]
    labels = ["Sending", "Loading", "Sending", "Loading", "Writing", "Loading", "Loading"]
    assert (code, ends, rest.strip()) == (0, [(label, "100%", "4.0/4.0") for label in labels], "")


def test_a_log_gets_no_bar(client, name, capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    client.save(noise(2), name, progress=True)
    assert_same(client.load(name, progress=True), noise(2))
    assert capfd.readouterr() == ("", "")
