"""Saves in the background: what they capture, their order, their failures and the end of the process."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import tensorhold
from tensorhold.frameworks.live import live_source
from tensorhold.model.tensors import Shards
from tensorhold.transfer import background
from tensorhold.transfer.snapshot import Snapshot
from tests.checks import assert_same, noise, random_array, to_paddle
from tests.ranks import on_ranks, shard


@pytest.fixture(autouse=True)
def _nothing_left_over():
    yield
    background.wait(30)


@pytest.fixture
def gate(proxy):
    """The proxy holds every call back until this is set."""
    opened = threading.Event()
    proxy.on_call = lambda name: opened.wait(30)
    yield opened
    opened.set()


@pytest.fixture
def denied(server):
    with tensorhold.Client(server.urls[server.transport], token="wrong") as client:
        yield client


def varied_state():
    return {
        "big": noise(40),
        "odd": random_array("bfloat16", (3, 7)),
        "strided": torch.arange(600_000.0).reshape(1000, 600).T,
        "lod": tensorhold.DenseTensor(np.ones((5, 2)), [[0, 2, 5]]),
        "empty": np.zeros((0, 3)),
        "plain": {"seen": [1, 2], "raw": bytearray(b"abc"), "tags": {"a"}},
    }


def test_later_changes_do_not_reach_the_version(proxy, gate, client, name):
    state, metrics, array = varied_state(), {"loss": 2.0}, random_array("int32", (3000, 3001))
    shards = Shards([shard(array, at, 2, axis=1) for at in range(2)])
    saved = {**state, "shards": shards, "tie": state["big"]}
    future = proxy.client.async_save(saved, name, step=3, metrics=metrics)
    for tensor in (state["big"], state["odd"], state["strided"], state["lod"].data, shards.parts[1].data):
        tensor[...] = 0
    state["lod"].lod[0][1] = 1
    state["plain"]["seen"].append(3)
    state["plain"]["raw"][0] = 0
    state["plain"]["tags"].clear()
    metrics["loss"] = 0
    assert not future.done()
    assert not future.cancel()
    gate.set()
    assert (future.result().step, future.result().metrics) == (3, {"loss": 2.0})
    loaded = client.load(name)
    assert loaded.pop("tie") is loaded["big"]
    assert_same(loaded, varied_state() | {"shards": array})


@pytest.mark.paddle
def test_later_changes_to_paddles_tensors_do_not_reach_the_version(proxy, gate, client, name):
    tensor = to_paddle(array := random_array("float32", (2, 3)))
    future = proxy.client.async_save({"named": tensor, "big": noise(40)}, name)
    tensor.zero_()
    assert not future.done()
    gate.set()
    future.result()
    assert_same(loaded := client.load(name)["named"], to_paddle(array))
    assert loaded.name == tensor.name


def test_a_snapshot_keeps_the_keys_of_buffers():
    live = live_source({"mean": np.ones(2)})
    live.model_buffers = ["mean"]
    assert Snapshot(live).source().model_buffers == ["mean"]


def test_saves_wait_rather_than_pile_up_and_commit_in_call_order(proxy, gate, client, name):
    first = proxy.client.async_save(noise(8), name, step=0)
    with pytest.raises(tensorhold.DeadlineError, match=f"step 0 of '{name}' is still under way"):
        background.wait(0.05)
    threading.Timer(0.2, gate.set).start()
    client.async_save(noise(8, 1), name, step=1)
    assert first.done()
    for step in range(2, 8):
        (client.async_save if step % 3 else client.save)(noise(8 * (step % 3), step), name, step=step)
    background.wait()
    assert [version.step for version in client.versions(name)] == list(range(8))


def test_what_cannot_be_saved_is_refused_by_the_call(client, name):
    with pytest.raises(tensorhold.UnsupportedError, match="'x'"):
        client.async_save({"x": object()}, name)
    with pytest.raises(tensorhold.InvalidDataError, match="timeout"):
        background.wait(-1)
    assert client.async_save(1, name).result().version == 1


@pytest.mark.parametrize("where", ["result", "wait", "save", "async_save"])
def test_a_failure_is_raised_once(denied, client, name, where):
    future = denied.async_save(1, name, step=4)
    notice = {"result": future.result, "wait": background.wait}.get(
        where, lambda: getattr(client, where)(2, name)
    )
    with pytest.raises(tensorhold.DeniedError, match="background save of step 4"):
        notice()
    assert client.save(3, name).version == 1


def test_a_callback_may_see_the_failure_and_save_again(proxy, gate, client, name):
    again = []
    with tensorhold.Client(proxy.url, token="wrong") as denied:
        future = denied.async_save(1, name)
        future.add_done_callback(lambda it: it.exception() and again.append(client.async_save(2, name)))
        gate.set()
        background.wait()
    assert again[0].result().version == 1


def test_threads_stand_for_ranks(client, name):
    array = random_array("float32", (2, 50))

    def train(rank, world):
        state = {"w": shard(array, rank, 3), "own": rank}
        for step in range(4):
            (client.save if step == 2 else client.async_save)(state, name, step=step, **world)
            state["w"].data.view(np.int32)[...] += 1
        background.wait()

    assert on_ranks(3, train) == [None] * 3
    assert [version.step for version in client.versions(name)] == [0, 1, 2, 3]
    for step in range(4):
        expected = {"w": (array.view(np.int32) + step).view(np.float32), "own": 2}
        assert_same(client.load(name, version=step + 1, rank=2, world_size=3), expected)


def test_a_rank_that_cannot_take_its_snapshot_fails_the_others(client, name):
    healthy = client.async_save(1, name, step=1, rank=0, world_size=2)
    with pytest.raises(tensorhold.UnsupportedError):
        client.async_save(object(), name, step=1, rank=1, world_size=2)
    assert "rank 1 failed" in str(healthy.exception())


PRELUDE = """
import atexit, multiprocessing, os, signal, sys, time
import numpy as np
import tensorhold
from tensorhold.transfer.background import wait

name = sys.argv[1]
client = tensorhold.Client(token=sys.argv[2])
state = np.arange(3_000_000)
"""


@pytest.fixture
def run(server, name, tmp_path):
    def run_script(script, token=server.token):
        (path := tmp_path / "script.py").write_text(PRELUDE + script)
        command = [sys.executable, path, name, token]
        return subprocess.run(command, env=server.environment, text=True, capture_output=True, timeout=60)

    return run_script


CHILD = """
def work():
    client.async_save(state, name)

if __name__ == "__main__":
    child = multiprocessing.get_context("{}").Process(target=work)
    child.start()
    child.join()
    print("handled")
    sys.exit(child.exitcode)
"""
ENDINGS = {
    "main": "atexit.register(print, 'handled'); client.async_save(state, name)",
    "exit handler": "atexit.register(print, 'handled'); atexit.register(client.async_save, state, name)",
    "unclosed file": "log = open(os.dup(1), 'w'); log.write('handled\\n'); client.async_save(state, name)",
    "fork": CHILD.format("fork"),
    "forkserver": CHILD.format("forkserver"),
    "spawn": CHILD.format("spawn"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_process_drains_or_fails(run, client, name, ending):
    failed = run(ENDINGS[ending], token="wrong")
    assert (failed.returncode, failed.stdout) == (1, "handled\n"), failed.stderr
    assert failed.stderr.count("This was the background save") == 1
    done = run(ENDINGS[ending])
    assert (done.returncode, done.stdout, done.stderr) == (0, "handled\n", "")
    assert_same(client.load(name), np.arange(3_000_000))


def test_a_failure_that_an_exit_handler_saw_leaves_the_status_alone(run):
    script = """
atexit.register(lambda: print(type(future.exception()).__name__))
future = client.async_save(state, name)
"""
    done = run(script, token="wrong")
    assert (done.returncode, done.stdout, done.stderr) == (0, "DeniedError\n", "")


def test_the_memory_is_reused_and_a_forked_child_starts_afresh(run, server, client, name, monkeypatch):
    monkeypatch.setattr(server, "transport", "http")
    script = """
def snapshots():
    blocks = open("/proc/self/smaps").read().split("VmFlags:")
    return [
        before.splitlines()[1].split()[0]
        for before, after in zip(blocks, blocks[1:])
        if "dc" in after.splitlines()[0].split()
    ]

client.async_save(state, name).result()
first = snapshots()
client.async_save(state + 1, name)
assert len(first) == 1 and snapshots() == first
if not os.fork():
    wait(0)
    assert snapshots() == []
    client.async_save(state + 2, name + "/child")
    sys.exit()
assert os.wait()[1] == 0
"""
    done = run(script)
    assert done.returncode == 0, done.stderr
    assert len(client.versions(name)) == 2
    assert_same(client.load(f"{name}/child"), np.arange(3_000_000) + 2)


def test_the_recipe_for_sigterm(server, client, name):
    script = """
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
for step in range(10**6):
    state[:] = step
    stop = bool(stopping)
    if stop or step % 50 == 0:
        client.async_save(state, name, step=step)
        print(step, flush=True)
    if stop:
        wait(timeout=25)
        break
"""
    with server.python(PRELUDE + script, name, server.token) as trainer:
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGTERM)
        last = int(trainer.stdout.readlines()[-1])
    assert (trainer.returncode, client.info(name).step) == (0, last)
    assert (client.load(name) == last).all()


@pytest.mark.parametrize(
    "interrupted",
    [
        "client.async_save(Interrupting(), name, step=2, allow_pickle=True)",
        "with future._condition: signal.raise_signal(signal.SIGTERM)",
    ],
    ids=["a snapshot", "the future's lock"],
)
def test_a_signal_handler_may_save_whatever_it_interrupts(run, client, name, interrupted):
    script = """
class Interrupting:
    def __reduce__(self):
        signal.raise_signal(signal.SIGTERM)

def last_words(*_):
    wait(timeout=20)
    client.save(state, name, step=3)
    client.async_save(state, name, step=4)
    sys.exit(143)

signal.signal(signal.SIGTERM, last_words)
future = client.async_save(state, name, step=1)
"""
    done = run(script + interrupted)
    assert (done.returncode, done.stderr) == (143, "")
    assert [version.step for version in client.versions(name)] == [1, 3, 4]
