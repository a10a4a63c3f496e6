"""`tensorhold copy` between two real servers."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold
from tests.checks import assert_same, flip_byte, noise
from tests.proxy import Proxy
from tests.servers import Server, eventually


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("other"), token="the-other-token") as running:
        yield running


@pytest.fixture
def target(other):
    with other.client() as connected:
        yield connected


@pytest.fixture
def copy(cli, other, monkeypatch):
    """Gives the outcome for each version."""
    monkeypatch.setenv("TENSORHOLD_TO_TOKEN", other.token)

    def run(*arguments, to=other.url, code=0):
        ran = cli("copy", *arguments, "--to", to, "--json", code=code)
        return list(map(json.loads, ran.out.splitlines()))

    return run


def results(outcomes):
    return [it["result"] for it in outcomes]


def history(client, name):
    return [(it.id, it.step, it.metrics) for it in client.versions(name)]


def test_everything_comes_along_once(copy, server, client, target, name):
    frozen = noise(3)
    states = [{"frozen": frozen, "head": noise(0.1, step), "step": step} for step in (10, 30, 20)]
    for state in states:
        client.save(state, name, step=state["step"], metrics={"loss": 1 / state["step"]})
    client.save("no tensors", name)
    client.keep(name, rule := tensorhold.Keep(last=5))
    expected = history(client, name)
    if not server.is_cluster:
        client.save(1, name, place="cpu", durable=False)

    outcomes = copy(f"th://{name}")
    assert results(outcomes) == ["copied"] * 4
    assert 3 * 2**20 < sum(it["sent_bytes"] for it in outcomes) < 4 * 2**20
    assert (history(target, name), target.keep(name)) == (expected, rule)
    assert_same([target.load(name, version=number) for number in (1, 2, 3, 4)], [*states, "no tensors"])

    assert results(copy(name)) == ["present"] * 4
    client.save(states[-1], name, step=40)
    assert results(copy(name)) == ["present"] * 4 + ["copied"]
    target.delete(name, all=True)
    assert results(copy(name) + copy(name)) == ["copied"] * 5 + ["present"] * 5


def test_shards_and_each_ranks_values_stay(copy, client, target, name):
    def save(rank):
        state = {"w": tensorhold.Shard(np.full(2, rank), [2 * rank], [4]), "cursor": rank}
        client.save(state, name, rank=rank, world_size=2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
        list(pool.map(save, range(2)))
    assert [it["sent_bytes"] > 0 for it in copy(name)] == [True, False]
    assert_same(
        target.load(name, version=2, rank=1, world_size=2), {"w": np.array([0, 0, 1, 1]), "cursor": 1}
    )


def test_a_file_cannot_drop_the_other_ranks_silently(cli, client, name):
    def save(rank):
        client.save({"w": np.ones(2), "cursor": rank}, name, rank=rank, world_size=2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    assert "'cursor'" in cli("pull", name, "all.pdparams", code=2).err
    cli("pull", name, "w.pdparams", "--only", "w")


def test_the_targets_retention_loses_nothing_that_the_source_has(copy, client, target, name):
    for step in (None, 1):
        client.hold(name, 600, version=client.save(np.ones(2), name, step=step).version)
    for step in (None, None, None, 2, 3):
        client.save(np.ones(2), name, step=step, keep=step and tensorhold.Keep(last=1))
    eventually(lambda: len(client.versions(name)) == 6)
    copy(name)
    for each in (client, target):  # step 3 goes once the target has applied its rule
        each.save(np.ones(2), name, step=4)
    for each in (client, target):
        eventually(
            lambda each=each: [it.step for it in each.versions(name)] == [None, 1, None, None, None, 4]
        )


def test_a_broken_copy_carries_on(copy, other, client, target, name):
    for step in range(3):
        client.save(noise(2, step), name, step=step)
    with contextlib.closing(Proxy(other)) as proxy:
        proxy.faults["put_pack"] = [("cut request", 2**20), (None, 0), *[("garble request", 2**20)] * 3]
        assert results(copy(name, to=proxy.url, code=5)) == ["copied"]
    assert results(copy(name)) == ["present", "copied", "copied"]
    assert history(target, name) == history(client, name)
    assert_same(target.load(name, step=1), noise(2, 1))


def test_a_damaged_version_is_named_and_the_rest_are_copied(cli, start_server, client, tmp_path, name):
    source = start_server(token="a-third-token")
    source.client().save({"w": noise(2)}, name, step=1)
    flip_byte(source.files("packs")[0], -10)
    source.client().save({"w": noise(2, 1)}, name, step=2)
    assert "TENSORHOLD_FROM_TOKEN" in cli("copy", "--all", "--from", source.url, code=4).err
    (tmp_path / "token").write_text(f"{source.token}\r\n", "utf-8-sig")
    ran = cli("copy", "--all", "--from", source.url, "--from-token-file", tmp_path / "token", code=6)
    assert "version 1 (step 1), which is damaged: 'w'" in ran.err
    assert [it.step for it in client.versions(name)] == [2]


def test_a_name_with_versions_of_its_own_is_left_alone(copy, client, target, name):
    for each, below in ((client, "a"), (client, "b"), (target, "a")):
        each.save(repr(each), f"{name}/{below}")
    assert [it["version"]["name"] for it in copy(f"{name}/", "--prefix", code=1)] == [f"{name}/b"]
    assert target.load(f"{name}/a") == repr(target)
    copy(f"{name}/a", "--append")
    assert target.load(f"{name}/a") == repr(client)


def test_a_backup_follows_its_source_and_restores_it(cli, copy, other, client, target, name, monkeypatch):
    client.save(0, name)
    copy(name)
    for value in range(1, 5):
        client.save(value, name)
    assert results(copy(name)) == ["copied"] * 3
    client.delete(name, all=True)
    monkeypatch.delenv("TENSORHOLD_TO_TOKEN")
    monkeypatch.setenv("TENSORHOLD_FROM_TOKEN", other.token)
    eventually(lambda: len(target.versions(name)) == 3)
    assert "Copied 3 versions" in cli("copy", name, "--from", other.url).out
    assert [client.load(name, version=it.version) for it in client.versions(name)] == [2, 3, 4]
    assert "3 already there" in cli("copy", name, "--from", other.url).out


def test_what_to_copy_must_be_clear(cli, copy, name):
    copy(code=2)
    copy(name, "--all", code=2)
    copy(f"{name}/absent", code=3)
    assert "one server" in cli("copy", "--all", code=2).err


def test_the_usual_token_goes_to_the_usual_server_alone(cli, server, other, name, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_FROM_TOKEN", server.token)
    monkeypatch.setenv("TENSORHOLD_TOKEN", other.token)
    assert "TENSORHOLD_TO_TOKEN" in cli("copy", name, "--to", other.url, code=4).err
