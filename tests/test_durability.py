"""Kills, damage and full disks, on real server processes."""

import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorhold
from tests.checks import assert_same, dense_bytes, flip_byte, noise
from tests.servers import COMMAND, eventually, require


def fsck(server, *options):
    return subprocess.run([COMMAND, "fsck", "--data", server.data, *options], capture_output=True, text=True)


def test_gpt2_with_adam_survives_a_kill_bit_for_bit(start_server):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    except OSError as error:
        require(False, f"GPT-2's weights cannot be downloaded: {error}")
    model = {key: weight.clone() for key, weight in weights.items() if not key.endswith(".attn.bias")}
    adam = torch.optim.Adam(model.values())
    for weight in model.values():
        weight.grad = torch.randn_like(weight)
    adam.step()
    adam.zero_grad()
    state = {"model": model, "opt": adam.state_dict()}
    server = start_server()
    saved = server.client().save(state, "gpt2", step=1)
    assert saved.nbytes == 3 * 4 * 124_439_808 + 4 * len(model)
    server.kill()
    assert_same(server.start().client().load("gpt2"), state)


def test_a_save_rides_out_a_server_killed_under_it(start_server):
    server, state = start_server(), [noise(60, seed) for seed in range(6)]
    client = server.client(connections=2)
    client.save("before", "run")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(client.save, state, "run")
        eventually(lambda: len(server.files("packs")) >= 1)
        server.kill()
        assert not saving.done()
        server.start()
        assert saving.result().version == 2
    assert_same(client.load("run"), state)
    eventually(lambda: len(server.bulk_files()) == 6 + 2)


def test_kills_at_any_moment_lose_nothing_acknowledged(start_server):
    server, acknowledged = start_server(upload_expiry=3), []
    client, stop = server.client(), threading.Event()

    def train():
        while not stop.is_set():
            step = len(acknowledged)
            acknowledged.append(client.save(np.full(3 if step % 3 else 400_000, step), "run", step=step))

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(6):
                goal = len(acknowledged) + 5
                eventually(lambda goal=goal: len(acknowledged) >= goal or training.done())
                server.kill()
                server.start()
        finally:
            stop.set()
        training.result()
    assert client.versions("run") == acknowledged
    assert all((client.load("run", step=step) == step).all() for step in range(len(acknowledged)))
    eventually(lambda: len(server.bulk_files()) == 2 * len(acknowledged))
    assert len(server.files("commits")) == len(acknowledged)


def test_a_client_killed_in_mid_save_leaves_nothing(start_server):
    server = start_server(upload_expiry=1)
    server.client().save(before := noise(3), "run")
    stored = server.bulk_files()
    script = """if True:
        import numpy, tensorhold
        tensorhold.Client(connections=1).save(numpy.broadcast_to(numpy.arange(2**20), (200, 2**20)), "run")
    """
    with server.python(script) as trainer:
        eventually(lambda: len(server.files("packs")) > 1)
        trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    eventually(lambda: server.bulk_files() == stored)
    assert_same(server.client().load("run"), before)


def test_everything_is_synced_in_order_before_the_answer(start_server, tmp_path):
    require(shutil.which("strace"), "strace is not installed")
    trace = tmp_path / "trace"
    calls = "trace=fsync,fdatasync,rename,renameat,renameat2,write,writev,sendto"
    server = start_server(prefix=["strace", "-D", "-f", "-y", "-o", trace, "-e", calls])
    server.client("http").save(np.ones(3), "x")
    eventually(lambda: "200 OK" in trace.read_text())
    found = []
    for line in trace.read_text().splitlines():
        if "200 OK" in line:
            break
        if "sync(" in line:
            found.append(re.search(r"(\w+)(/\w{32})?>", line)[1])
        elif "rename" in line and "(" in line:
            found.append("rename")
    file = ["unfinished", "rename"]
    assert found[-11:] == ["wal", *file, "packs", *file, "manifests", "wal", *file, "commits"]


@pytest.mark.parametrize("mebibytes", [0.01, 3], ids=["small", "large"])
def test_a_flipped_byte_names_the_tensor_and_curl_fails(start_server, mebibytes):
    server, state = start_server(), {"good": noise(mebibytes, 1), "layer": {"bad": noise(mebibytes, 2)}}
    client = server.client()
    client.save(state, "run")
    flip_byte(server.files("packs")[0], -10)
    with pytest.raises(tensorhold.CorruptError, match=r"^'layer/bad' in version 1 of 'run' is damaged"):
        client.load("run")
    assert_same(client.load("run", keys="good"), {"good": state["good"]})
    download = server.curl("/v1/data/run?key=layer/bad", "-f")
    assert download.returncode == (22 if mebibytes < 1 else 18)
    assert dense_bytes(state["layer"]["bad"]).startswith(download.stdout)
    client.save(state, "run")  # which must not reuse the damaged pack
    assert_same(client.load("run"), state)
    server.stop()
    checked = fsck(server)
    assert (checked.returncode, checked.stdout) == (1, "version 1 of 'run' is damaged in 'layer/bad'\n")


@pytest.mark.parametrize("mebibytes", [0.01, 3], ids=["small", "large"])
@pytest.mark.parametrize("folder", ["packs", "manifests"])
def test_cut_damaged_and_missing_files_are_errors(start_server, folder, mebibytes):
    server = start_server()
    client = server.client()
    client.save(state := {"w": noise(mebibytes)}, "run")
    (path,) = server.files(folder)
    for damage in (lambda: flip_byte(path, 70), lambda: path.write_bytes(path.read_bytes()[:9]), path.unlink):
        damage()
        with pytest.raises(
            tensorhold.CorruptError, match="'w' in" if folder == "packs" else "version 1 of 'run'"
        ):
            client.load("run")
    client.save(state, "run")
    assert_same(client.load("run"), state)


def test_a_full_disk_is_a_clear_error_and_a_delete_makes_room(start_server, tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=100m none "$0" && exec "$@"',
        tmp_path / "disk",
    ]
    (tmp_path / "disk").mkdir()
    possible = shutil.which("unshare") and subprocess.run([*mount, "true"]).returncode == 0
    require(possible, "a small disk cannot be mounted here")
    server = start_server(prefix=mount, read_grace=0.1, data=tmp_path / "disk" / "data")
    client, first, second = server.client(), noise(60, 1), noise(60, 2)
    client.save(first, "run", step=1)
    with pytest.raises(tensorhold.NoSpaceError, match="disk is full"):
        client.save(second, "run", step=2)
    refused = server.curl("/v1/data/run", "-T", "-", "-w", "%{http_code}", input=dense_bytes(second))
    assert refused.stdout.endswith(b"507")

    # Now something else takes the last byte, which the catalog too must survive.
    disk = Path(f"/proc/{server.process.pid}/root{tmp_path}/disk")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(100 * 2**20))
    with pytest.raises(tensorhold.NoSpaceError):
        client.save(1, "run")
    assert_same(client.load("run"), first)
    (disk / "filler").unlink()

    client.delete("run", step=1)
    eventually(lambda: shutil.disk_usage(disk).used < 10 * 2**20)
    assert client.save(second, "run", step=2).version == 2


def test_a_lost_catalog_blocks_the_store_until_it_is_rebuilt(start_server):
    server = start_server()
    client, shared = server.client(), noise(3)
    for step in (1, 2, 3):
        client.save([shared, step], "run", step=step, metrics={"loss": step})
    for value in range(5):
        client.save(value, "scratch")
    client.delete("run", version=3)
    listed = [client.versions(name) for name in client.names()]
    server.stop()
    for path in server.data.glob("catalog.db*"):
        path.unlink()
    server.start()
    for call in (lambda: client.save(0, "run"), lambda: client.load("run"), client.names):
        with pytest.raises(tensorhold.ConflictError, match="fsck --rebuild"):
            call()
    assert server.curl("/readyz", "-f").returncode == 22
    assert "another Tensorhold process" in fsck(server, "--rebuild").stderr
    server.stop()
    assert fsck(server, "--rebuild").stdout == "Every version is intact.\n"
    server.start()
    assert [client.versions(name) for name in client.names()] == listed
    assert client.save(0, "run").version == 4
    assert_same(client.load("run", step=2), [shared, 2])


@pytest.mark.parametrize("since", ["a save", "a delete"])
def test_an_old_copy_of_the_catalog_is_noticed(start_server, since):
    server = start_server(read_grace=0.1)
    client = server.client()
    client.save(np.ones(1), "run", step=1)
    client.save(np.ones(2), "run", step=2)
    server.stop()
    old = (server.data / "catalog.db").read_bytes()
    server.start()
    client.save(np.ones(3), "run", step=3) if since == "a save" else client.delete("run", step=2)
    server.stop()
    (server.data / "catalog.db").write_bytes(old)
    server.start()
    with pytest.raises(tensorhold.ConflictError, match="fsck --rebuild"):
        client.load("run")
    assert_same(client.load("run", version=1), np.ones(1))


@pytest.mark.parametrize("folder", ["packs", "manifests"])
def test_an_unreadable_file_stops_neither_saves_nor_fsck(start_server, folder):
    server = start_server()
    client = server.client(timeout=5)
    client.save(state := {"w": noise(3)}, "run")
    (path,) = server.files(folder)
    path.unlink()
    path.mkdir()
    client.save(state, "run")
    assert_same(client.load("run"), state)
    server.stop()
    checked = fsck(server)
    assert (checked.returncode, checked.stdout.count("\n")) == (1, 1)
    assert checked.stdout.startswith("version 1 of 'run' is damaged")


def test_fsck_names_no_key_for_a_lone_tensor(start_server):
    server = start_server()
    server.client().save(np.ones(100), "run")
    server.stop()
    flip_byte(server.files("packs")[0], -10)
    assert fsck(server).stdout == "version 1 of 'run' is damaged\n"


def test_fsck_mends_a_mark_and_lists_strays(start_server):
    server = start_server()
    server.client().save(1, "run")
    server.stop()
    flip_byte(server.files("commits")[0], -3)
    (server.data / "packs" / ("a" * 32)).touch()
    checked = fsck(server)
    assert checked.returncode == 0
    assert "has been written again" in checked.stdout
    assert f"packs/{'a' * 32} belongs to no version" in checked.stdout
    assert fsck(server, "--rebuild").returncode == 0
    assert server.start().client().load("run") == 1
