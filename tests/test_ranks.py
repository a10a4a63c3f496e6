"""Many ranks, one version. Threads stand for the ranks, and processes for those that die."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorhold
from tensorhold import Shard, Shards
from tensorhold.frameworks.world import find_world
from tests.checks import assert_same, dense_bytes, noise, random_array
from tests.servers import eventually

MIB = 2**20


def on_ranks(size, work, ranks=None):
    """What each rank returned or raised."""
    with ThreadPoolExecutor(size) as pool:
        futures = [
            pool.submit(work, rank, {"rank": rank, "world_size": size}) for rank in ranks or range(size)
        ]
    return [future.exception() or future.result() for future in futures]


def save(client, name, size, state_of, **options):
    outcomes = on_ranks(size, lambda rank, world: client.save(state_of(rank), name, **world, **options))
    assert isinstance(outcomes[0], tensorhold.Version), outcomes[0]
    assert outcomes == [outcomes[0]] * size
    return outcomes[0]


def shard(array, rank, size, axis=0):
    parts = np.array_split(array, size, axis)
    offset = [sum(part.shape[axis] for part in parts[:rank]) if at == axis else 0 for at in range(array.ndim)]
    return Shard(parts[rank].copy(), offset, array.shape)


def assert_all_failed(outcomes, kind, text):
    assert [(type(outcome), text in str(outcome)) for outcome in outcomes] == [(kind, True)] * len(
        outcomes
    ), outcomes


def seats_taken(server):
    return server.sql("SELECT count(*) FROM seats")[0][0]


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


def test_a_missing_rank_is_named_and_a_later_try_succeeds(client, name):
    outcomes = on_ranks(
        4, lambda rank, world: client.save(1, name, step=7, timeout=0.5, **world), ranks=[0, 1, 3]
    )
    assert_all_failed(
        outcomes, tensorhold.DeadlineError, "waiting for rank 2 to arrive in a save of step 7 by 4 ranks"
    )
    assert client.names(name) == []
    assert save(client, name, 4, lambda rank: 1, step=7).version == 1


def test_ranks_that_disagree_on_the_step_are_told(client, name):
    outcomes = on_ranks(
        2, lambda rank, world: client.save(1, name, step=rank, timeout=0.5 + 2 * rank, **world)
    )
    assert "also waiting on this name: 1 at a save of step 1" in str(outcomes[0])


def test_a_late_rank_is_not_mixed_into_the_next_save_without_a_step(client, name):
    with pytest.raises(tensorhold.DeadlineError):
        client.save("first", name, rank=0, world_size=2, timeout=0.2)
    outcomes = on_ranks(
        2, lambda rank, world: client.save(["second", "first"][rank], name, timeout=0.2, **world)
    )
    assert_all_failed(outcomes, tensorhold.DeadlineError, "without a step")


@pytest.mark.parametrize("early", [0, 1], ids=["the healthy rank first", "the failing rank first"])
def test_one_ranks_failure_fails_all_at_once(server, client, name, early):
    before = seats_taken(server)

    def work(rank, world):
        if rank != early:
            eventually(lambda: seats_taken(server) > before)
        client.save({"x": [1, object()][rank]}, name, step=1, **world)

    healthy, failing = on_ranks(2, work)
    assert str(healthy) == f"rank 1 failed: {failing}"
    assert save(client, name, 2, lambda rank: 1, step=1).version == 1


def test_a_mismatch_on_one_rank_changes_no_rank(client, name):
    client.save(np.ones(2), name)
    targets = [np.zeros(2), np.zeros(3)]
    assert_all_failed(
        on_ranks(2, lambda rank, world: client.load(name, into=targets[rank], **world)),
        tensorhold.InvalidDataError,
        "float64 [3]",
    )
    assert not targets[0].any()


DOOMED = """if True:
    import sys, numpy, tensorhold
    name, rank, what = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    client, world = tensorhold.Client(), {"rank": rank, "world_size": 3}
    state = {"w": tensorhold.Shard(numpy.full(2, -1.0), [2 * rank], [6 if what == "save" else 7]), "own": -1}
    client.load(name, **world) if what == "load" else client.save(state, name, step=5, **world)
"""


def leave_dead_seats(server, name, ranks, what):
    before = seats_taken(server)
    for process in [server.python(DOOMED, name, rank, what) for rank in ranks]:
        eventually(lambda: seats_taken(server) == before + len(ranks))
        process.kill()
        process.communicate()


def staggered(server, work):
    """Rank 2 comes first, and completes the dead job's meeting."""
    before = seats_taken(server)

    def arrive(rank, world):
        eventually(lambda: seats_taken(server) >= before + 2 - rank)
        return work(rank, world)

    return on_ranks(3, arrive)


@pytest.mark.parametrize("what", ["save", "save of another shape"])
def test_a_restart_saves_the_same_step_and_never_mixes_with_the_dead(server, client, name, what):
    leave_dead_seats(server, name, [0, 1], what)
    array = np.arange(6.0)
    saved = staggered(
        server,
        lambda rank, world: client.save({"w": shard(array, rank, 3), "own": rank}, name, step=5, **world),
    )
    assert saved == client.versions(name) * 3
    assert_same(
        on_ranks(3, lambda rank, world: client.load(name, **world)),
        [{"w": array, "own": rank} for rank in range(3)],
    )


def test_a_restart_resumes_from_nothing_or_from_the_latest(server, client, name):
    def resume(rank, world):
        return client.resume(name, into=np.zeros(1), **world)

    leave_dead_seats(server, name, [0, 1], "load")
    assert staggered(server, resume) == [None] * 3
    leave_dead_seats(server, name, [0, 1], "load")
    client.save(np.ones(1), name, step=9)
    assert [loaded.step for loaded in staggered(server, resume)] == [9] * 3
    with pytest.raises(tensorhold.NotFoundError):
        client.resume(name, into=np.zeros(1), step=10)


def test_a_survivor_of_an_older_start_is_not_mixed_into_the_restart(server, client, name):
    script = """if True:
        import sys, threading, numpy, tensorhold
        name, client = "th://" + sys.argv[1], tensorhold.Client()
        resume = lambda rank: client.resume(name, into={}, rank=rank, world_size=2)
        threading.Thread(target=resume, args=(1,)).start()
        resume(0)
        client.save(tensorhold.Shard(-numpy.ones(2), [0], [4]), name, step=5, rank=0, world_size=2)
    """
    before, array = seats_taken(server), np.arange(4.0)
    with server.python(script, name) as survivor:
        try:
            eventually(lambda: seats_taken(server) == before + 3)
            assert on_ranks(2, lambda rank, world: client.resume(name, into={}, **world)) == [None, None]

            def restart(rank, world):
                eventually(lambda: rank or seats_taken(server) == before + 6)
                return client.save(shard(array, rank, 2), name, step=5, timeout=10, **world).version

            assert on_ranks(2, restart) == [1, 1]
        finally:
            survivor.kill()
    assert_same(client.load(name), array)


def test_a_refused_option_on_one_rank_leaves_the_ranks_in_step(client, name):
    def train(rank, world):
        with pytest.raises(tensorhold.InvalidDataError, match="metric"):
            client.save(1, name, metrics={"loss": [0.5, None][rank]}, **world)
        return client.save(shard(np.full(4, 2), rank, 2), name, timeout=10, **world).version

    assert on_ranks(2, train) == [1, 1]


def test_a_dict_of_plain_values_with_each_ranks_own_keys_is_not_united(client, name):
    states = [{"loader": {"offsets": {f"file{rank}": 100 + rank}}, "w": np.ones(1)} for rank in range(2)]
    save(client, name, 2, states.__getitem__)

    def resume(rank, world):
        client.resume(name, into=(target := {"loader": None, "w": np.zeros(1)}), **world)
        return target

    assert_same(on_ranks(2, resume), states)
    assert_all_failed(on_ranks(3, resume), tensorhold.InvalidDataError, "'loader/offsets' differed")


def test_a_load_sees_the_threads_own_background_save(client, name):
    client.async_save(state := noise(8), name)
    assert_same(client.load(name), state)


def test_a_lone_background_save_holds_up_no_other_rank(client, name):
    first = client.async_save(1, name, step=1, rank=0, world_size=2, timeout=10)
    late = threading.Timer(0.3, lambda: client.async_save(1, name, step=1, rank=1, world_size=2, timeout=10))
    late.start()
    client.async_save(2, f"{name}/lone").result()
    late.join()
    assert first.result().version == 1


def test_a_process_that_was_replaced_gives_way(server, client, name):
    before = seats_taken(server)
    with ThreadPoolExecutor(1) as pool:
        old = pool.submit(client.save, "old", name, step=1, rank=0, world_size=2)
        eventually(lambda: seats_taken(server) > before)

        def restart(rank, world):
            eventually(lambda: not rank or old.done())
            return client.save("new", name, step=1, **world).version

        assert on_ranks(2, restart) == [1, 1]
    assert "a newer process" in str(old.exception())
    assert client.load(name) == "new"


def test_all_ranks_get_one_version_while_new_ones_commit(client, name):
    stop = threading.Event()

    def keep_saving():
        while not stop.is_set():
            client.save(np.random.rand(1), name)

    client.save(np.zeros(1), name)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_saving)
        try:
            rounds = [on_ranks(4, lambda rank, world: client.load(name, **world).item()) for _ in range(10)]
        finally:
            stop.set()
    assert [len(set(values)) for values in rounds] == [1] * 10
    assert len({values[0] for values in rounds}) > 1


def test_a_meeting_outlives_a_restart_of_the_server(start_server):
    server = start_server()
    client, array = server.client(timeout=60), noise(4)

    def work(rank, world):
        if rank:
            eventually(functools.partial(seats_taken, server))
            server.kill()
            server.start()
        return client.save(shard(array, rank, 2), "run", step=1, **world).version

    assert on_ranks(2, work) == [1, 1]
    assert_same(client.load("run"), array)


def test_a_dead_jobs_meeting_is_reclaimed(start_server):
    server = start_server(upload_expiry=2)
    leave_dead_seats(server, "run", [0], "save")
    eventually(lambda: seats_taken(server) == 0)


def test_256_ranks_commit_one_version_and_wait_without_threads(start_server):
    server, array = start_server(), random_array("float32", (1000, 64))
    client, threads = server.client(), []

    def state_of(rank):
        if rank == 255:
            eventually(lambda: seats_taken(server) == 255, 100)
            threads.append(len(list(Path(f"/proc/{server.process.pid}/task").iterdir())))
        return {**{f"w{at}": shard(array, rank, 256) for at in range(10)}, "shared": array[0], "rank": rank}

    assert save(client, "run", 256, state_of, step=1).version == 1
    assert_same(client.load("run", keys=["w9", "shared"]), {"w9": array, "shared": array[0]})
    assert client.load("run", keys="rank", version=1, rank=200, world_size=256) == {"rank": 200}
    assert threads[0] < 64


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
