"""The store's own bookkeeping: reuse, collection, recovery and the stored format."""

import os
import sqlite3
import time

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tensorhold
from tensorhold import DenseTensor
from tensorhold.frameworks.live import live_source
from tensorhold.model.manifest import Layout, to_column
from tensorhold.model.meetings import Seat, Stage, World
from tensorhold.model.streams import fill, scratch
from tensorhold.model.versions import Draft, Ref, fresh_id
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.restore import LoadOptions, restore
from tensorhold.transfer.upload import upload
from tensorhold_server.catalog.schema import metadata
from tensorhold_server.settings import Settings
from tensorhold_server.store import Store, collection, open_store, reuse
from tensorhold_server.store.folder import open_parts
from tensorhold_server.store.recovery import recover
from tests.checks import assert_same, flip_byte, noise, paddle, random_array
from tests.retaining import load

pytestmark = pytest.mark.one_machine

GRACE, EXPIRY, DAY = 60, 900, 86400


@pytest.fixture
def store(tmp_path):
    """A store without its collector, so that a test says when collection runs, and at what time."""
    with open_parts(Settings(tmp_path, read_grace=GRACE, upload_expiry=EXPIRY)) as parts:
        yield Store(parts)


def save(store, state, name="run", step=None):
    return upload(live_source(state), store, Draft(name, step), 2)


def collect_after(store, seconds, monkeypatch):
    later = time.time() + seconds
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        while collection.collect(store.parts, later):
            pass


def files(store, folder):
    return sorted((store.parts.settings.data / folder).iterdir())


def pack_bytes(store):
    return sum(path.stat().st_size for path in files(store, "packs"))


@pytest.mark.paddle
def test_a_pack_is_a_combined_file_that_paddle_reads(store):
    arrays = [random_array("float32", (3, 5)), random_array("int64", (7,)), random_array("int8", ())]
    odd = random_array("int16", (1,) * 10)
    save(store, [arrays[0], DenseTensor(arrays[1], lod=[[0, 3, 7]]), arrays[2], odd])
    read = [paddle.base.core.DenseTensor() for _ in range(4)]
    for tensor in read:
        tensor.set(np.zeros(1), paddle.CPUPlace())
    paddle.base.core.load_combine_func(
        str(files(store, "packs")[0]), list("abcd"), read, False, paddle.CPUPlace()
    )
    assert_same([np.array(tensor) for tensor in read], [*arrays, odd.ravel().view("uint8")])
    assert read[1].lod() == [[0, 3, 7]]
    assert not (store.open(Ref("run"), False).manifest().packs[0].index.layout.starts % 64).any()


def test_100_000_tensors_cost_no_file_each(store):
    state = {f"t{index}": np.full(4, index, "int32") for index in range(100_000)}
    save(store, state)
    assert (len(files(store, "packs")), len(files(store, "manifests"))) == (1, 1)
    assert np.array_equal(list(load(store).values()), list(state.values()))


def test_unchanged_bytes_are_stored_once_and_outlive_their_first_version(store, monkeypatch):
    frozen = {f"w{seed}": noise(4, seed) for seed in range(4)}
    for step in range(3):
        save(store, {**frozen, "adapter": noise(0.1, 10 + step)}, step=step)
    assert pack_bytes(store) < 16.4 * 2**20
    store.delete(Ref("run", step=0), False)
    collect_after(store, 2 * GRACE, monkeypatch)
    assert_same(load(store), {**frozen, "adapter": noise(0.1, 12)})
    store.delete(Ref("run"), True)
    collect_after(store, 2 * GRACE, monkeypatch)
    assert files(store, "packs") == files(store, "manifests") == []


def test_a_mostly_unwanted_pack_is_let_go(store, monkeypatch):
    for step in range(3):
        before = pack_bytes(store)
        save(store, state := {"frozen": noise(2), "moving": noise(6, 1 + step)}, step=step)
    assert pack_bytes(store) - before < 6.1 * 2**20
    for step in (0, 1):
        store.delete(Ref("run", step=step), False)
    collect_after(store, 2 * GRACE, monkeypatch)
    assert pack_bytes(store) < 8.1 * 2**20
    assert_same(load(store), state)


def test_equal_bytes_under_other_keys_and_shapes_stay_apart(store):
    save(store, [np.zeros(2**18)])
    save(store, state := {"a": np.zeros((2, 2**17)), "b": np.zeros(2**19, "int32")})
    assert len(files(store, "packs")) == 1
    assert_same(load(store), state)


@pytest.mark.parametrize("cause", ["rot in an old pack", "a stray write"])
def test_a_damaged_pack_is_not_reused(store, monkeypatch, cause):
    save(store, state := noise(3))
    save(store, state)
    (pack,) = files(store, "packs")
    time.sleep(0.02)  # file times are coarse
    flip_byte(pack, 5000)
    if cause != "a stray write":
        os.utime(pack, (0, 0))
        monkeypatch.setattr(reuse, "_TRUST_SECONDS", 0)
    save(store, state)
    assert_same(load(store), state)


def test_packs_offered_to_an_upload_are_not_collected_under_it(store, monkeypatch):
    save(store, state := noise(3))
    finish = store.finish

    def delete_and_collect_first(*arguments):
        store.delete(Ref("run"), True)
        collect_after(store, 2 * GRACE, monkeypatch)
        return finish(*arguments)

    monkeypatch.setattr(store, "finish", delete_and_collect_first)
    save(store, state)
    assert len(files(store, "packs")) == 1
    assert_same(load(store), state)


def test_a_running_read_keeps_a_deleted_version(store, monkeypatch):
    version = save(store, state := [noise(40, 1), noise(40, 2)])
    source = StoredSource(store, store.open(Ref("run"), False))
    with store.read(version.id, source.manifest.packs[0].index.id, [(0, 8)]) as reader:
        store.delete(Ref("run"), True)
        collect_after(store, 10 * GRACE, monkeypatch)
        assert fill(reader, scratch(8)) == 8
    assert_same(restore(source, LoadOptions()), state)
    collect_after(store, 12 * GRACE, monkeypatch)
    assert files(store, "packs") == []
    with pytest.raises(tensorhold.NotFoundError, match="was deleted"):
        restore(source, LoadOptions())


def test_a_read_writes_nothing_to_the_catalog(store, monkeypatch):
    save(store, state := noise(2))
    monkeypatch.setattr(store.parts.catalog, "writing", None)
    assert_same(load(store), state)


def test_an_upload_expires_only_when_silent(store, monkeypatch):
    opened = store.begin(Draft("run"))

    def slowly():
        yield b"ab"
        collect_after(store, 2 * EXPIRY, monkeypatch)
        yield b"cd"

    store.put_pack(opened, Layout(4, to_column([0]), to_column([4])), slowly())
    assert len(files(store, "packs")) == 1
    collect_after(store, 4 * EXPIRY, monkeypatch)
    assert files(store, "packs") == []


def test_a_meeting_does_not_expire_under_a_rank_that_has_just_joined(store, monkeypatch):
    dead, alive = (Seat(fresh_id(), World(rank, 3), ref=Ref("run")) for rank in range(2))
    store.join(dead, b"")
    later, after = time.time() + 2 * EXPIRY, store._after
    monkeypatch.setattr(time, "time", lambda: later)

    def collect_first(*arguments):
        collection.collect(store.parts, later)
        return after(*arguments)

    monkeypatch.setattr(store, "_after", collect_first)
    assert store.join(alive, b"").stage == Stage.GATHERING


def test_a_pack_that_lands_after_its_upload_was_aborted_is_reclaimed(store, monkeypatch):
    opened = store.begin(Draft("run"))

    def late():
        yield b"ab"
        store.abort(opened)
        collect_after(store, 0, monkeypatch)
        yield b"cd"

    with pytest.raises(tensorhold.ConflictError):
        store.put_pack(opened, Layout(4, to_column([0]), to_column([4])), late())
    collect_after(store, 0, monkeypatch)
    assert files(store, "packs") == []


def test_nothing_piles_up_and_unknown_blobs_are_left_alone(store, monkeypatch):
    (stranger := store.parts.settings.data / "packs" / ("f" * 32)).write_bytes(b"not ours")
    for value in range(10):
        save(store, np.full(2, value))
    store.delete(Ref("run"), True)
    for days in (1, 2):
        collect_after(store, days * DAY, monkeypatch)
    assert files(store, "packs") == [stranger]
    assert [len(files(store, folder)) for folder in ("manifests", "commits", "tombstones")] == [0, 1, 1]
    with store.parts.catalog.reading() as db:
        counts = {name: len(db.execute(table.select()).all()) for name, table in metadata.tables.items()}
    assert {name: count for name, count in counts.items() if count} == {
        "names": 1,
        "versions": 1,
        "events": 10,
    }
    assert save(store, 0).version == 11


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_fsync_is_never_acknowledged(store, monkeypatch, failing):
    save(store, before := np.ones(3))
    outcomes, fsync = iter(range(100)), os.fsync

    def faulty(descriptor):
        if next(outcomes) == failing:
            raise OSError(5, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", faulty)
    with pytest.raises(tensorhold.UnavailableError, match="Input/output error"):
        save(store, np.zeros(3))
    collect_after(store, 0, monkeypatch)
    assert_same(load(store), before)
    assert [len(files(store, folder)) for folder in ("packs", "manifests", "unfinished")] == [1, 1, 0]


def test_recovery_writes_the_marks_that_a_crash_left_out(store):
    for step in (1, 2):
        save(store, step, step=step)
    store.delete(Ref("run", 1), False)
    marks = {path: path.read_bytes() for path in files(store, "commits") + files(store, "tombstones")}
    for path in marks:
        path.unlink()
    recover(store.parts)
    assert {path: path.read_bytes() for path in marks} == marks
    assert load(store) == 2


def test_a_store_that_disagrees_with_its_catalog_collects_nothing(store, monkeypatch):
    save(store, noise(2))
    store.delete(Ref("run"), True)
    (store.parts.settings.data / "commits" / ("a" * 32)).touch()
    recover(store.parts)
    collect_after(store, DAY, monkeypatch)
    assert len(files(store, "packs")) == 1


def test_the_migrations_make_the_schema(store):
    with store.parts.catalog.reading() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_catalog_from_a_later_release_is_refused(tmp_path):
    with open_store(Settings(tmp_path)):
        pass
    connection = sqlite3.connect(tmp_path / "catalog.db", isolation_level=None)
    connection.execute("UPDATE alembic_version SET version_num = '9999'")
    connection.close()
    with pytest.raises(tensorhold.ConflictError, match="newer Tensorhold"), open_store(Settings(tmp_path)):
        pass
