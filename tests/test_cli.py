"""The command line, against real servers. Only what needs a process or a terminal gets one."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from tensorhold import cli
from tests.servers import COMMAND, Server

STATE = {"w": np.arange(6, dtype="float32").reshape(2, 3), "b": np.arange(2)}


@pytest.fixture
def run(server, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORHOLD_URL", server.url)
    monkeypatch.setenv("TENSORHOLD_TOKEN", server.token)

    def command(*arguments, code=0):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return err if code else out

    return command


@pytest.fixture(scope="module")
def backup(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("backup"), token="another-token") as running:
        yield running


@pytest.fixture
def copy(run, backup, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_TO_TOKEN", backup.token)
    return lambda *arguments, **options: run("copy", "--to", backup.url, *arguments, **options)


def on_terminal(server, command, typed=b""):
    near, far = pty.openpty()
    environment = {**server.environment, "TERM": "xterm"}
    with subprocess.Popen(command, env=environment, stdin=far, stdout=far, stderr=far) as process:
        os.close(far)
        os.write(near, typed)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(near, 65536):
                shown += data
    os.close(near)
    return process.returncode, shown.decode()


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pdparams", "pt", "json", "npy", "pdtensor"])
def test_each_format_goes_out_and_in(run, client, name, suffix):
    client.save(STATE, name)
    lone = suffix in ("npy", "pdtensor")
    run("pull", f"th://{name}", f"file.{suffix}", *["--key", "w"] * lone)
    run("push", f"file.{suffix}", name, "--step", 5, "--metric", "loss=2.5")
    np.testing.assert_equal(client.load(name, step=5, framework="numpy"), STATE["w"] if lone else STATE)
    assert json.loads(run("ls", name, "--json"))[1]["metrics"] == {"loss": 2.5}


def test_standard_streams_and_raw_bytes(run, name, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"abcd")))
    run("push", "-", name, "--dtype", "uint8", "--shape", "2,2")
    assert run("pull", name, "-", "--format", "raw", "--slice", "1") == "cd"


def test_a_refused_pull_leaves_the_old_file(run, client, name, tmp_path):
    client.save({**STATE, "epoch": 3}, name)
    (file := tmp_path / "old.npz").write_bytes(b"old")
    assert "'epoch'. Choose another format, or pass --lossy" in run("pull", name, file, code=2)
    assert (os.listdir(), file.read_bytes()) == (["old.npz"], b"old")
    run("pull", name, file, "--lossy")
    run("convert", file, "w.npy", "--key", "w", "--dtype", "float16")
    np.testing.assert_array_equal(np.load("w.npy"), STATE["w"].astype("float16"), strict=True)
    assert "float16" in run("show", "w.npy")


def test_keys_stay_text(run, client, name):
    client.save({"\x1b[2J[red]": {"w": STATE["w"]}, "note": "\x9b"}, name)
    shown = run("show", name)
    assert "\\x1b[2J[red]/" in shown
    assert "float32  [2, 3]  24 B" in shown
    assert (shown + run("show", name, "--json")).replace("\n", "").isprintable()
    assert "[3., 4., 5.]" in run("show", name, "\x1b[2J[red]/w")


def test_errors_are_one_line_with_a_code(run, client, monkeypatch):
    client.save(1, "spelling/right")
    assert "did you mean 'spelling/right'" in run("ls", "spelling/rihgt", code=3)
    assert run("push", "absent", "x", code=3) == "tensorhold: No such file or directory: 'absent'\n"
    monkeypatch.setenv("TENSORHOLD_TOKEN", "wrong")
    assert "set TENSORHOLD_TOKEN" in run("ls", code=4)
    assert run("token", "show") == "wrong\n"


def test_rm_asks_first(run, server, client, name):
    for step in range(4):
        client.save(1, name, step=step, keep=tensorhold.Keep(last=9))
    assert run("rm", name, "--step", 0) == f"Deleted {name} version 1 (step 0)\n"
    assert run("rm", name, "--dry-run") == f"Would delete 3 versions of {name} (2, 3, 4)\n"
    assert "--yes" in run("rm", name, code=2)
    run("rm", name, "-v", 2, "-v", 9, "--yes", code=3)
    assert on_terminal(server, [COMMAND, "rm", name], b"n\n")[0] == 1
    assert len(client.versions(name)) == 3
    run("rm", name, "--yes")
    assert (name in client.names(), client.keep(name)) == (False, None)


def test_keep_place_and_watch(run, client, name):
    client.save(STATE, name, step=1)
    run("keep", name, "--last", 2, "--best", "loss:min")
    assert client.keep(name) == tensorhold.Keep(last=2, best=("loss", "min", 1))
    assert run("place", name, "cpu").endswith("is on cpu\n")
    assert json.loads(run("devices", "--json"))[0]["versions"] >= 1
    assert json.loads(run("watch", name, "--after", 0, "--count", 1, "--json"))["step"] == 1
    run("rm", name)


def test_help_has_examples_and_needs_no_numpy(run):
    for command in cli.application().registered_commands:
        called = command.name or command.callback.__name__
        assert f"tensorhold {called}" in run(called, "--help").partition("Examples:")[2]
    done = subprocess.run([sys.executable, "-X", "importtime", COMMAND, "--help"], capture_output=True)
    assert (done.returncode, b"numpy" in done.stderr, b"rich" in done.stderr) == (0, False, False)


def test_progress_shows_on_a_terminal_alone(server, client, name, tmp_path, capfd):
    script = """
import sys, numpy as np, tensorhold
state, into = {"w": np.arange(1 << 20)}, {"w": np.zeros(1 << 20, int)}
for where in sys.argv[1:]:
    tensorhold.save(state, where, progress=True)
    assert (tensorhold.load(where, progress=True)["w"] == state["w"]).all()
tensorhold.resume(sys.argv[1], into=into, progress=True)
assert (into["w"] == state["w"]).all()
"""
    code, shown = on_terminal(server, [sys.executable, "-c", script, f"th://{name}", tmp_path / "w.npz"])
    assert code == 0, shown
    assert all(text in shown for text in ("Sending", "Loading", "Writing", "8.4/8.4 MB"))
    client.save(client.load(name, progress=True), name, progress=True)
    assert capfd.readouterr().err == ""


def test_copy_sends_each_pack_once(copy, client, backup, name):
    frozen, there = np.arange(1 << 18), backup.client()
    for step in range(3):
        client.save({"w": frozen, "step": step}, name, step=step, metrics={"loss": 1 / (step + 1)})
    client.keep(name, rule := tensorhold.Keep(last=5))
    assert [json.loads(it)["sent_bytes"] > 0 for it in copy(name, "--json").splitlines()] == [True, False, False]
    assert copy(name) == "Copied 0 versions and sent 0 B; 3 already there\n"
    described = [[(it.id, it.step, it.metrics) for it in side.versions(name)] for side in (client, there)]
    assert (described[0], there.keep(name)) == (described[1], rule)
    there.delete(name, all=True)
    assert "Copied 3 versions" in copy(name)
    assert "Copied 0 versions" in copy(name)
    np.testing.assert_equal(there.load(name), {"w": frozen, "step": 2})


def test_copy_loses_nothing_to_retention(copy, client, backup, name):
    client.save(0, name)
    client.hold(name, 600)
    for round in range(2):
        for value in range(4):
            client.save(value + 4 * round + 1, name)
        copy(name)
        assert [backup.client().load(name, version=it.version) for it in backup.client().versions(name)][0] == 0
        assert {it.id for it in client.versions(name)} == {it.id for it in backup.client().versions(name)}


def test_copy_keeps_ranks_apart_and_pull_will_not_drop_them(run, copy, client, backup, name):
    def save(rank):
        shard = tensorhold.Shard(STATE["w"][rank : rank + 1], (rank, 0), (2, 3))
        client.save({"w": shard, "seed": rank}, name, step=1, rank=rank, world_size=2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    copy(name)
    loaded = backup.client().load(name, version=1, rank=1, world_size=2)
    np.testing.assert_equal(loaded, {"w": STATE["w"], "seed": 1})
    assert "other ranks' values at 'seed'" in run("pull", name, "all.pdparams", code=2)
    run("pull", name, "w.npy", "--key", "w")


def test_copy_guards_the_targets_own_versions_and_the_token(copy, client, backup, name, monkeypatch):
    client.save(1, name)
    backup.client().save(2, name)
    assert "--append" in copy(name, code=1)
    copy(name, "--append")
    assert backup.client().load(name) == 1
    monkeypatch.delenv("TENSORHOLD_TO_TOKEN")
    monkeypatch.setenv("TENSORHOLD_FROM_TOKEN", os.environ["TENSORHOLD_TOKEN"])
    monkeypatch.setenv("TENSORHOLD_TOKEN", backup.token)
    assert "TENSORHOLD_TO_TOKEN" in copy(name, code=4)


def test_copy_leaves_out_a_damaged_version(run, start_server, server, client, name, monkeypatch):
    origin = start_server(token=None)
    monkeypatch.setenv("TENSORHOLD_TO_TOKEN", server.token)
    monkeypatch.delenv("TENSORHOLD_TOKEN")
    assert run("token", "show", "--url", origin.url).strip() == (origin.data / "token").read_text().strip()
    origin.client().save(STATE["w"], name, step=1)
    (pack,) = origin.files("packs")
    pack.write_bytes(pack.read_bytes()[:-1] + b"x")
    origin.client().save(STATE["b"], name, step=2)
    assert "version 1 (step 1), which is damaged" in run("copy", "--all", "--from", origin.url, code=6)
    assert [it.step for it in client.versions(name)] == [2]
