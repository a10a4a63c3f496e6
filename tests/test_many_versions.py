"""What one version costs does not depend on how many others its name has."""

import tracemalloc

import numpy as np
import pytest
from sqlalchemy import Engine, event

from benchmarks.cases.versions import NAME, STATE, fill
from tensorhold.frameworks.live import live_source
from tensorhold.model.manifest import from_column
from tensorhold.model.versions import Draft, Keep, Ref
from tensorhold.transfer.packs import cut, hash_piece
from tensorhold.transfer.upload import upload
from tensorhold_server.store import policy, retention
from tests.retaining import collect, listed, save, scan, still_store


@pytest.fixture
def steps():
    """One entry for every hundred instructions that SQLite runs, which unlike a time is the same each run."""
    taken = []

    def count(connection, _):
        connection.set_progress_handler(lambda: taken.append(1), 100)

    event.listen(Engine, "connect", count)
    yield taken
    event.remove(Engine, "connect", count)


def test_a_save_a_load_and_the_chores_read_no_other_versions(tmp_path, steps):
    costs = []
    for count in (10, 1000):
        fill(tmp_path / str(count), count)
        with still_store(tmp_path / str(count)) as store:
            steps.clear()
            for options in ({"step": 0}, {}, {"durable": False}, {"step": 0, "place": "cpu"}):
                upload(live_source(STATE), store, Draft(NAME, **options), 1)
                store.offer(store.begin(Draft(NAME, **options)), [bytes(16)])
                store.open(Ref(NAME), False)
            store.open(Ref(NAME, step=5), False)
            store.versions(NAME, 0, 5)
            store.devices()
            scan(store)
            collect(store)
            costs.append(len(steps))
    assert 0 < costs[1] < costs[0] + 20


def test_one_choice_of_a_rule_serves_all_its_batches_unless_the_rule_changes(tmp_path, monkeypatch):
    choices, choose = [], policy.surplus_by_rule
    monkeypatch.setattr(retention, "_BATCH", 2)
    monkeypatch.setattr(policy, "surplus_by_rule", lambda *given: choices.append(1) or choose(*given))
    fill(tmp_path, 20)
    with still_store(tmp_path) as store:
        store.set_rule(NAME, Keep(last=1))
        store.hold(Ref(NAME, 3), 1000)
        for _ in range(4):
            assert retention.enforce_rules(store.parts, 0)
        assert (len(choices), listed(store)) == (1, [3, *range(9, 21)])
        store.set_rule(NAME, Keep(last=1, every=5))
        retention.enforce_rules(store.parts, 0)
        save(store, 21)
        scan(store)
        collect(store)
        retention.enforce_rules(store.parts, 0)
        assert listed(store) == [3, 10, 15, 20, 21]


def test_finding_unchanged_pieces_takes_no_object_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorhold.transfer.packs.PACK_BYTES", 1 << 17)
    source = live_source(list(np.arange(30_000.0).reshape(-1, 1)))
    offered = [hash_piece(source, piece) for piece in cut(source)]
    with still_store(tmp_path) as store:
        upload(source, store, Draft(NAME), 1)
        attempt = store.begin(Draft(NAME))
        tracemalloc.start()
        reuse = store.offer(attempt, offered)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert from_column(reuse.pack_column).min() == 0
    assert peak / len(offered) < 160
