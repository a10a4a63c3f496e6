"""What statistics and diffs cost: bytes that are read once, in short turns and in bounded memory."""

import math
import threading
import tracemalloc
from collections import deque

import numpy as np
import pytest

import tensorhold
from tensorhold.model import inspection
from tensorhold.model.inspection import DiffAsk, HeatMapAsk, Pending, StatsAsk
from tensorhold.model.limits import MIB
from tensorhold.model.versions import Ref
from tensorhold_server.store import blocks, examination, scanning
from tensorhold_server.store.activity import Activity
from tensorhold_server.store.inspection import folding, turns
from tests.figures import assert_change, assert_stats
from tests.retaining import flip_last_byte, listed, pack_of, save, scan, still_store
from tests.test_stats import normal

RUN = Ref("run")


@pytest.fixture
def store(tmp_path):
    with still_store(tmp_path / "data") as opened:
        yield opened


@pytest.fixture
def read(monkeypatch):
    """Gives how many bytes the scan and the statistics have read since it was last called."""
    sizes, digest = [], blocks.digest
    monkeypatch.setattr(blocks, "digest", lambda block: sizes.append(len(block)) or digest(block))
    monkeypatch.setattr(examination, "_MEASURING_SECONDS", math.inf)
    return lambda: sum(sizes.pop() for _ in list(sizes))


def stats(store, **options):
    return inspection.finished(store.stats, [RUN], StatsAsk(**options)).tensors


def diff(store):
    return inspection.finished(store.diff, [RUN, RUN], DiffAsk())


def mebibytes(count, seed=0):
    return normal(count * MIB // 4, seed=seed)


def test_the_scan_takes_the_statistics_and_reads_unchanged_bytes_once(store, read):
    state = {"frozen": mebibytes(6), "head": mebibytes(2, 1)}
    save(store, 1, state)
    scan(store)
    assert read() == 8 * MIB
    save(store, 2, state := state | {"head": mebibytes(2, 2)})
    scan(store)
    assert read() == 2 * MIB
    for found, array in zip(stats(store), state.values(), strict=True):
        assert_stats(found, array)
    assert (read(), listed(store, "health")) == (0, ["healthy"] * 2)


def test_statistics_read_only_what_is_asked_and_outlast_a_restart(tmp_path, read):
    with still_store(tmp_path) as store:
        save(store, 1, {"a": mebibytes(3), "b": mebibytes(2, 1)})
        first = stats(store, keys=("b",))
        assert read() == 2 * MIB
    with still_store(tmp_path) as store:
        assert stats(store)[1:] == first
        assert read() == 3 * MIB


def test_a_scan_that_is_behind_gives_its_verdict_first(store, read, monkeypatch):
    monkeypatch.setattr(examination, "_MEASURING_SECONDS", -1)
    save(store, 1, array := mebibytes(2))
    scanning.scan_next(store.parts, lambda _: None, unmeasured := deque())
    assert (read(), listed(store, "health")) == (2 * MIB, ["healthy"])
    list(scanning.measure_backlog(store.parts, lambda _: None, unmeasured))
    assert read() == 2 * MIB
    assert_stats(*stats(store), array)
    assert read() == 0


def test_unchanged_tensors_are_told_by_their_checksums(store, monkeypatch):
    save(store, 1, {"w": mebibytes(2)})
    save(store, 1, {"w": mebibytes(2)}, name="other")
    monkeypatch.delattr(folding.Fold, "_read")
    assert store.diff(Ref("other"), RUN, DiffAsk()).counts["unchanged"] == 1


def test_work_goes_on_where_the_last_turn_ended_even_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    monkeypatch.setattr(folding, "_WINDOW_BYTES", MIB)
    old, new = mebibytes(4), mebibytes(4, 1)
    with still_store(tmp_path) as store:
        save(store, 1, old)
        save(store, 2, new)
        first = store.diff(RUN, RUN, DiffAsk())
        save(store, 3, old)
    with still_store(tmp_path) as store:
        *pending, last = (store.diff(*first.refs, DiffAsk()) for _ in range(3))
        assert [it.done for it in (first, *pending)] == [0.25, 0.5, 0.75]
        assert_change(*last.changes, old, new)
        assert isinstance(store.stats(RUN, StatsAsk(bins=5)), Pending)
        assert_stats(*stats(store, bins=5), old)


def test_a_turn_rests_beside_a_transfer_and_not_otherwise(monkeypatch):
    rests, activity = [], Activity()
    monkeypatch.setattr(turns.time, "sleep", rests.append)
    turn = turns.Turn(threading.Lock(), activity)
    turn.pace()
    assert not rests
    with activity.on("a save"):
        turn.pace()
    assert len(rests) == 1


def test_every_reading_of_elements_gives_way(store, monkeypatch):
    save(store, 1, mebibytes(2))
    save(store, 2, mebibytes(2, 1))
    paces = []
    monkeypatch.setattr(turns.Turn, "pace", lambda _: paces.append(store.parts.activity._busy.total()))
    for work in (stats, diff, lambda it: stats(it, bins=2), lambda it: it.heat_map(RUN, HeatMapAsk(""))):
        work(store)
        assert set(paces) == {0}  # or it would give way to itself
        paces.clear()


def test_memory_does_not_grow_with_the_tensor(store):
    array = np.zeros(100 * MIB // 4, np.float32)
    for step in (1, 2):
        array[:: 1 << 16] = step
        save(store, step, array)
    tracemalloc.start()
    try:
        found, (change,) = stats(store, bins=2), diff(store).changes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found[0].histogram.counts, change.differing) == ([array.size - 400, 400], 400)
    assert peak < 80 * MIB


def test_damage_is_an_error_and_never_a_figure(store):
    save(store, 1, {"w": mebibytes(2)})
    flip_last_byte(store.parts.blobs, pack_of(store, save(store, 2, {"w": mebibytes(2, 1)})))
    for work in (stats, diff):
        with pytest.raises(tensorhold.CorruptError, match="'w'"):
            work(store)
    points = inspection.history_points(store, RUN, inspection.HistoryAsk(key="w"))
    assert [point.stats is None for point in points] == [False, True]
