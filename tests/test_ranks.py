"""Many ranks, one version: their shards, their own values, and loads in another layout."""

import numpy as np
import pytest
import torch

import tensorhold
from tensorhold import Shard, Shards
from tensorhold.frameworks.world import find_world
from tests.checks import assert_same, dense_bytes, noise, random_array
from tests.ranks import assert_all_failed, on_ranks, save, shard

MIB = 2**20


@pytest.mark.parametrize(("saved_axis", "loaded_axis"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_any_layout_loads_into_any_other(server, client, name, saved_axis, loaded_axis):
    state = {
        "w": random_array("bfloat16", (1001, 703)),
        "tiny": random_array("int64", (1, 2)),
        "none": np.zeros((0, 5)),
    }
    save(client, name, 4, lambda rank: {key: shard(it, rank, 4, saved_axis) for key, it in state.items()})
    assert_same(client.load(name), state)
    same = server.curl(f"/v1/data/{name}?key=w", "-f").stdout == dense_bytes(state["w"])
    assert same

    def load(rank, world):
        target = {key: shard(np.zeros_like(array), rank, 3, loaded_axis) for key, array in state.items()}
        client.load(name, into=target, **world)
        assert_same(
            [it.data for it in target.values()],
            [shard(it, rank, 3, loaded_axis).data for it in state.values()],
        )

    assert on_ranks(3, load) == [None] * 3


@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_receives_little_more_than_it_needs(proxy, client, name, axis):
    array = random_array("float32", (5000, 4000))
    save(client, name, 2, lambda rank: shard(array, rank, 2))
    target = shard(np.zeros_like(array), 3, 7, axis)
    proxy.faults = {"crop": [("garble response", 5000), ("cut response", 5000)]}
    proxy.client.load(name, into=target)
    proxy.sent.clear()
    proxy.client.load(name, into=target)
    assert_same(target.data, shard(array, 3, 7, axis).data)
    assert proxy.sent["response"] <= 1.1 * target.data.nbytes + 2 * MIB


def test_replicas_go_up_once_spread_over_the_ranks_and_not_again(start_server):
    server, state = start_server(), {f"w{seed}": noise(2, seed) for seed in range(8)}
    for step in (1, 2):
        assert save(server.client(), "run", 4, lambda rank: state, step=step).nbytes == 16 * MIB
        assert [path.stat().st_size // MIB for path in server.files("packs")] == [4] * 4
    assert_same(server.client().load("run"), state)


def test_ties_and_several_shards_in_a_process(client, name):
    array = random_array("float32", (6, 4))

    def state_of(rank):
        return {"a": (mine := Shards([shard(array, at, 6) for at in range(rank, 6, 2)])), "b": mine}

    save(client, name, 2, state_of)
    loaded = client.load(name)
    assert loaded["a"] is loaded["b"]
    assert_same(loaded["a"], array)
    client.save(Shards([shard(array, at, 3, 1) for at in range(3)]), name)
    assert_same(client.load(name), array)


@pytest.mark.parametrize("suffix", [".pdparams", ".safetensors", ".npz"])
def test_shards_that_make_a_whole_go_into_a_local_file(tmp_path, suffix):
    array = random_array("float32", (6, 4))
    tensorhold.save({"w": Shards([shard(array, at, 3, 1) for at in range(3)])}, tmp_path / f"w{suffix}")
    assert_same(tensorhold.load(tmp_path / f"w{suffix}", framework="numpy"), {"w": array})


def test_pipeline_stages_hold_different_keys(client, name):
    layers = {f"layer{at}": np.full(2, at) for at in range(4)}
    stage = [dict(list(layers.items())[:2]), dict(list(layers.items())[2:])]
    save(client, name, 2, lambda rank: {"model": stage[rank], "tags": {"a", "b", "c"}})
    assert_same(client.load(name)["model"], layers)
    assert_same(on_ranks(2, lambda rank, world: client.load(name, **world)["model"]), stage)

    def resume(rank, world, layer_of=lambda rank: rank):
        target = {"model": {f"layer{layer_of(rank)}": np.zeros(2, int)}, "tags": None}
        return client.resume(name, into=target, **world).skipped, target["model"][f"layer{rank}"].tolist()

    assert on_ranks(4, resume) == [({}, [rank, rank]) for rank in range(4)]
    assert_all_failed(
        on_ranks(3, resume), tensorhold.InvalidDataError, "'model/layer3': it is stored, but no rank"
    )


def own_state(rank):
    return {
        "rng": np.random.RandomState(rank).get_state(),
        "at": {"cursor": 10 * rank, "epoch": 1},
        "ragged": [np.ones(rank)] * rank,
    }


def test_values_that_differ_by_rank_are_all_kept(client, name):
    save(client, name, 3, own_state)
    assert_same(on_ranks(3, lambda rank, world: client.load(name, **world)), list(map(own_state, range(3))))
    assert_same(client.load(name), own_state(0))
    assert_same(client.load(name, version=1, rank=2, world_size=3), own_state(2))
    for size in (1, 2):
        refusals = on_ranks(size, lambda rank, world: client.load(name, **world))
        assert_all_failed(
            refusals, tensorhold.InvalidDataError, "'rng/1', 'at/cursor', 'ragged' differed among the 3"
        )

    def resume(rank, world):
        target = own_state(5)
        client.resume(name, into=target, per_rank={"rng": "skip", "at/*": "first"}, exclude="ragged", **world)
        return target

    assert_same(on_ranks(2, resume), [own_state(5) | {"at": own_state(0)["at"]}] * 2)


def test_selected_rows_that_differ_only_in_height_are_all_kept(client, name):
    states = [tensorhold.SelectedRows(np.ones((1, 2)), rows=[0], height=height) for height in (5, 6)]
    save(client, name, 2, states.__getitem__)
    assert_same(on_ranks(2, lambda rank, world: client.load(name, **world)), states)


def test_a_lone_value_may_differ_by_rank(client, name):
    save(client, name, 2, lambda rank: torch.full([2], rank))
    assert on_ranks(2, lambda rank, world: client.load(name, **world).tolist()) == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (Shard(np.ones(1), [3], [4]), "the shards of 'w' leave a gap"),
        (Shard(np.zeros(3), [1], [4]), "the shards of 'w' overlap"),
        (Shard(np.zeros(2), [0], [4]), "ranks 0 and 1 have different values for one shard of 'w'"),
        (Shard(np.ones(2), [2], [5]), "'w' is float64 [4] on rank 0, but float64 [5] on rank 1"),
        (None, "the shards of 'w' leave a gap"),
    ],
)
def test_gaps_and_conflicts_are_refused(client, name, second, cause):
    states = [{"w": Shard(np.ones(2), [0], [4])}, {"w": second}]
    assert_all_failed(
        on_ranks(2, lambda rank, world: client.save(states[rank], name, **world)),
        tensorhold.InvalidDataError,
        cause,
    )
    assert client.names(name) == []


def test_a_mismatch_on_one_rank_changes_no_rank(client, name):
    client.save(np.ones(2), name)
    targets = [np.zeros(2), np.zeros(3)]
    assert_all_failed(
        on_ranks(2, lambda rank, world: client.load(name, into=targets[rank], **world)),
        tensorhold.InvalidDataError,
        "float64 [3]",
    )
    assert not targets[0].any()


def test_a_dict_of_plain_values_with_each_ranks_own_keys_is_not_united(client, name):
    states = [{"loader": {"offsets": {f"file{rank}": 100 + rank}}, "w": np.ones(1)} for rank in range(2)]
    save(client, name, 2, states.__getitem__)

    def resume(rank, world):
        client.resume(name, into=(target := {"loader": None, "w": np.zeros(1)}), **world)
        return target

    assert_same(on_ranks(2, resume), states)
    assert_all_failed(on_ranks(3, resume), tensorhold.InvalidDataError, "'loader/offsets' differed")


def test_the_world_comes_from_the_environment(monkeypatch):
    assert find_world(False, None, None) is None
    assert (find_world(True, None, None).rank, find_world(True, None, None).size) == (0, 1)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(tensorhold.InvalidDataError, match="pass rank="):
        find_world(True, None, None)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (find_world(True, None, None).rank, find_world(True, None, None).size) == (2, 4)
    for rank, size in [(4, 4), (1, None), (None, 2), (-1, 2)]:
        with pytest.raises(tensorhold.InvalidDataError, match="rank"):
            find_world(False, rank, size)
