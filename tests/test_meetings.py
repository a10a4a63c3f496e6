"""Ranks that are late, fail, die or restart. Processes stand for those that die."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorhold
from tests.checks import assert_same, noise, random_array
from tests.ranks import assert_all_failed, on_ranks, save, shard
from tests.servers import eventually


def seats_taken(server):
    return server.sql("SELECT count(*) FROM seats")[0][0]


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
