"""Names, versions, steps and the module's own functions."""

import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorhold
from tests.checks import assert_same, noise


def numbers(client, name):
    return [version.version for version in client.versions(name)]


def test_latest_is_the_last_committed_whatever_its_step(client, name):
    saved = [
        client.save(label, name, step=step) for label, step in [("a", 0), ("b", 200), ("c", 100), ("d", 200)]
    ]
    assert [version.version for version in saved] == [1, 2, 3, 4]
    client.save("e", name, step=np.int64(50))
    assert client.versions(name)[:4] == saved
    wanted = [{}, {"step": 0}, {"step": 200}, {"version": 2}]
    assert [client.load(name, **which) for which in wanted] == ["e", "a", "d", "b"]


def test_the_last_three_without_a_step_stay_and_displace_no_other(client, name):
    client.save(0, name, step=0)
    for value in range(5):
        client.save(value, name)
    client.save(0, name, step=1)
    assert numbers(client, name) == [1, 4, 5, 6, 7]


def test_delete_and_numbers_are_never_used_twice(client, name):
    for step in (1, 2, 2, 3):
        client.save(step, name, step=step)
    assert client.delete(name, version=4) == [4]
    assert client.load(name) == 2
    assert client.delete(name, step=2) == [2, 3]
    for unclear in ({}, {"all": True, "version": 1}):
        with pytest.raises(tensorhold.InvalidDataError, match="exactly one"):
            client.delete(name, **unclear)
    assert client.delete(name, all=True) == [1]
    assert name not in client.names()
    assert client.save(0, name).version == 5


def test_what_is_missing_is_named(client):
    client.save(1, "llama/run7", step=10)
    with pytest.raises(tensorhold.NotFoundError, match="'llama/run8'; did you mean 'llama/run7'") as missing:
        client.load("llama/run8")
    assert isinstance(missing.value, FileNotFoundError)
    assert str(pickle.loads(pickle.dumps(missing.value))) == str(missing.value)
    with pytest.raises(tensorhold.NotFoundError, match="step 11; its latest is version 1, with step 10"):
        client.load("llama/run7", step=11)
    for call in (client.versions, client.info, lambda name: client.delete(name, all=True)):
        with pytest.raises(tensorhold.NotFoundError):
            call("absent")


def test_metrics(client, name):
    client.save(
        0, name, metrics={"loss": torch.tensor(2.5, requires_grad=True), "n": 2**60 + 1, "x": math.nan}
    )
    assert_same(client.info(name).metrics, {"loss": 2.5, "n": 2**60 + 1, "x": math.nan})
    for wrong in ({"loss": "2"}, {"loss": np.ones(2)}, {1: 2}, {"z": 1j}, [1]):
        with pytest.raises(tensorhold.InvalidDataError, match="metric"):
            client.save(0, name, metrics=wrong)


def test_names_are_text(client):
    names = ["odd/100%2Fx", "odd/100%_x", "odd/A", "odd/a", "odd/a'; DROP TABLE x--", "odd/a/b", "odd/模型 7"]
    for each in reversed(names):
        client.save(each, each)
    assert client.names("odd/") == names
    assert client.names("odd/100%_") == names[1:2]
    assert [client.load(f"th://{each}") for each in names] == names


@pytest.mark.parametrize(
    "bad",
    ["", "..", "a/../b", "./a", "/a", "a/", "a//b", "a\n", "a\0", "a?step=1", "a ", "\udc80", "a" * 513, 7],
)
def test_bad_names(client, bad):
    for call in (lambda: client.save(0, bad), lambda: client.load(bad), lambda: client.versions(bad)):
        with pytest.raises(tensorhold.InvalidDataError, match="name"):
            call()


def test_listings_follow_pages(client, name, monkeypatch):
    monkeypatch.setattr("tensorhold.client.MAX_PAGE", 2)
    for step in range(5):
        client.save(0, name, step=step)
        client.save(0, f"{name}/{step}")
    assert numbers(client, name) == [1, 2, 3, 4, 5]
    assert len(client.names(f"{name}/")) == 5


def test_the_modules_functions_follow_the_environment(server, name, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_URL", f"{server.urls[server.transport]}/")
    monkeypatch.setenv("TENSORHOLD_TOKEN", f"{server.token}\r\n")
    assert tensorhold.save({"a": 1}, f"th://{name}", step=3).version == 1
    assert tensorhold.load(f"th://{name}", step=3) == {"a": 1}
    monkeypatch.setenv("TENSORHOLD_TOKEN", "another")
    with pytest.raises(tensorhold.DeniedError, match="wrong"):
        tensorhold.load(f"th://{name}")


@pytest.mark.parametrize(
    "path", ["th:/x", Path("th://x"), "TH://x", "s3://bucket/x", Path("s3://b/x"), b"th://x"]
)
def test_lookalikes_are_never_taken_for_local_paths(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tensorhold.InvalidDataError, match="th://NAME"):
        tensorhold.save(np.ones(1), path)
    with pytest.raises(tensorhold.InvalidDataError, match="th://NAME"):
        tensorhold.load(path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url", ["localhost:7470", "ftp://x", "http://", "http://x:port", "http://u:secret@x"]
)
def test_bad_urls(url):
    with pytest.raises(tensorhold.InvalidDataError, match="URL") as refusal:
        tensorhold.Client(url)
    assert "secret" not in str(refusal.value)


def test_small_saves_and_loads_are_one_request(proxy, name):
    proxy.client.save({"w": np.ones(1024, "float32")}, name)
    proxy.client.load(name)
    assert proxy.calls == {"put_small": 1, "open": 1}


def test_threads_share_a_client_and_readers_see_whole_versions(client, name):
    def save_and_load(value):
        saved = client.save([np.full(2**19, value), np.full(3, value)], name)
        assert len(np.unique(np.concatenate(client.load(name)))) == 1
        return saved.version

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(save_and_load, range(32))) == list(range(1, 33))


def test_a_forked_child_and_its_parent_use_the_client_at_once(server, name):
    client = server.client("http")

    def work(label):
        for seed in range(8):
            state = [label, noise(70 if seed == 0 else 0.01, seed), torch.arange(6).reshape(2, 3).T]
            client.save(state, f"{name}/{label}")
            loaded = client.load(f"{name}/{label}")
            assert (loaded[0], loaded[2].tolist()) == (label, state[2].tolist())
            assert np.array_equal(loaded[1], state[1])

    work("before")
    children = [multiprocessing.get_context("fork").Process(target=work, args=(label,)) for label in "ab"]
    for child in children:
        child.start()
    work("parent")
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]


def test_an_exit_handler_can_save(server, client, name):
    script = """if True:
        import atexit, sys, numpy, tensorhold
        atexit.register(tensorhold.save, numpy.arange(20_000_000), "th://" + sys.argv[1])
    """
    server.python(script, name).communicate()
    assert client.load(name)[-1] == 19_999_999


def test_the_client_imports_no_framework_and_no_server(server):
    script = (
        "import sys, tensorhold; tensorhold.Client; print(*{name.partition('.')[0] for name in sys.modules})"
    )
    imported = set(server.python(script).communicate()[0].split())
    assert not imported & {
        "torch",
        "paddle",
        "ml_dtypes",
        "tensorhold_server",
        "fastapi",
        "sqlalchemy",
        "typer",
    }
