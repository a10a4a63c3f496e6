"""Rules and holds: what stays, what goes, and that nothing goes by surprise."""

import math
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import tensorhold
from tensorhold.model.versions import Draft, Keep, Ref
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Entry
from tensorhold_server.settings import Settings
from tensorhold_server.store import policy, retention
from tensorhold_server.store.fsck import fsck
from tensorhold_server.store.scanning import scan_next
from tests.retaining import BAD, collect, flip_last_byte, listed, pack_of, save, scan, settled, still_store
from tests.servers import eventually


@pytest.fixture
def store(tmp_path):
    with still_store(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("keep", "steps", "kept"),
    [
        (Keep(last=2), [1, 2, 3, 4], [3, 4]),
        (Keep(last=2), [100, 200, 300, 150], [300, 150]),
        (Keep(last=2), [1, 2, *[3] * 8], [2, *[3] * 8]),
        (Keep(last=1, every=4), range(11), [0, 4, 8, 10]),
        (Keep(every=1000), [1, 2, 3], [3]),
    ],
    ids=["last", "rollback", "copies", "every", "the latest stays"],
)
def test_rules_on_steps(store, keep, steps, kept):
    store.set_rule("run", keep)
    for step in steps:
        save(store, step)
        settled(store)
    assert listed(store) == kept


@pytest.mark.parametrize(("mode", "kept"), [("min", [2, 6, 9]), ("max", [1, 7, 9])])
def test_best_takes_neither_missing_nor_nan_nor_a_step_twice(store, mode, kept):
    store.set_rule("run", Keep(best=("loss", mode, 2)))
    for step, loss in [(1, 9), (2, 1), (2, 1.5), (3, math.nan), (6, 2), (7, 8), (8, 2)]:
        save(store, step, loss=loss)
    save(store, 4)
    save(store, 5, BAD, loss=0 if mode == "min" else 99)
    save(store, 9)
    assert settled(store) == kept


def test_a_metric_that_no_version_has_deletes_nothing(store):
    for step in range(4):
        save(store, step, keep=Keep(last=1, best=("los", "min", 1)), loss=step)
    assert settled(store) == [0, 1, 2, 3]


def test_unscanned_and_unfinished_saves_displace_nothing(store):
    save(store, 1, keep=Keep(last=1))
    scan(store)
    save(store, 2)
    store.begin(Draft("run", 3, keep=Keep(every=7)))
    collect(store)
    assert (listed(store), store.rule("run")) == ([1, 2], Keep(last=1))
    assert settled(store) == [2]


def test_the_newest_without_nan_is_never_rotated_out(store):
    for step in range(6):
        save(store, step, *[BAD] * (step > 1), keep=Keep(last=2))
        settled(store)
    assert listed(store) == [1, 4, 5]
    save(store, 6)
    assert settled(store) == [5, 6]


def test_a_damaged_version_takes_no_place(store):
    saved = [save(store, step, np.full(2, step), Keep(last=2)) for step in range(4)]
    flip_last_byte(store.parts.blobs, pack_of(store, saved[3]))
    assert settled(store) == [1, 2, 3]


def test_versions_without_a_step_have_their_own_rule(store):
    for step in range(3):
        save(store, step, keep=Keep(last=1))
    for _ in range(4):
        save(store)
    assert settled(store, "version") == [3, 5, 6, 7]
    for _ in range(5):
        save(store, state=BAD)
        scan(store)
    assert settled(store, "version") == [3, 7, 10, 11, 12]


@pytest.mark.parametrize("size", [2, 2**18], ids=["small", "large"])
def test_quick_saves_without_a_step_never_displace_the_newest_without_nan(store, size):
    for value in (1, 2, *[np.nan] * 4):
        save(store, state=np.full(size, value, float))
    assert 2 in listed(store, "version")
    assert settled(store, "version") == [2, 4, 5, 6]


def test_one_scan_clears_a_pile_of_versions_without_a_step(store):
    for value in range(8):
        save(store, state=np.full(2**18, value, float))
    assert scan_next(store.parts, lambda _: None)
    assert listed(store, "version") == [6, 7, 8]


@pytest.mark.parametrize("step", [None, 1], ids=["without a step", "with one"])
def test_holds_last_until_each_has_ended(store, step):
    store.set_rule("run", Keep(last=3))
    save(store, step)
    first, _ = store.hold(Ref("run"), 900), store.hold(Ref("run"), 30)
    for later in range(2, 6):
        save(store, step and later)
    store.release("run", first.id)
    assert settled(store, "version") == [1, 3, 4, 5]
    assert settled(store, "version", later=31) == [3, 4, 5]
    with pytest.raises(tensorhold.NotFoundError):
        store.hold(Ref("run", 1), 5)


@pytest.mark.parametrize("change", ["clear", "delete", "hold"])
def test_what_happens_while_the_rule_is_applied_counts(store, monkeypatch, change):
    for step in (1, 2):
        save(store, step, keep=Keep(last=1))
    choose = policy.surplus_by_rule
    pending = [
        {
            "clear": lambda: store.set_rule("run", None),
            "delete": lambda: store.delete(Ref("run", 2), False),
            "hold": lambda: store.hold(Ref("run", 1), 60),
        }[change]
    ]

    def choose_and_change(*arguments):
        surplus = choose(*arguments)
        while pending:
            pending.pop()()
        return surplus

    monkeypatch.setattr(policy, "surplus_by_rule", choose_and_change)
    assert 1 in settled(store)


def test_much_is_deleted_in_batches(store, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH", 2)
    for step in range(8):
        save(store, step, keep=Keep(last=1))
    assert settled(store) == [7]


def test_the_choice_among_100_000_versions():
    entries = [
        Entry(str(step), step, step, Health.HEALTHY, msgspec.msgpack.encode({"loss": abs(step - 500.1)}))
        for step in range(100_000, 0, -1)
    ]
    surplus = policy.surplus_by_rule(entries, Keep(2, 40_000, ("loss", "min", 2)))
    assert {entry.step for entry in set(entries) - set(surplus)} == {
        500,
        501,
        40_000,
        80_000,
        99_999,
        100_000,
    }


def test_rules_and_holds_survive_a_rebuild(tmp_path):
    with still_store(tmp_path) as store:
        save(store, 1, keep=Keep(last=1))
        store.hold(Ref("run"), 600)
        for step in (2, 3, 4):
            save(store, step, keep=Keep(last=2))
        save(store, 1, keep=Keep(last=1), name="cleared")
        store.set_rule("cleared", None)
        assert settled(store) == [1, 3, 4]
    assert len(list((tmp_path / "terms").iterdir())) == 3
    (tmp_path / "catalog.db").unlink()
    assert list(fsck(Settings(tmp_path), rebuild=True)) == []
    with still_store(tmp_path) as store:
        assert (store.rule("run"), store.rule("cleared")) == (Keep(last=2), None)
        save(store, 5)
        assert settled(store) == [1, 4, 5]


def test_a_catalog_with_an_older_rule_is_noticed(tmp_path):
    with still_store(tmp_path) as store:
        save(store, 1, keep=Keep(last=1))
    old = (tmp_path / "catalog.db").read_bytes()
    with still_store(tmp_path) as store:
        store.set_rule("run", Keep(last=100))
    (tmp_path / "catalog.db").write_bytes(old)
    with (
        still_store(tmp_path) as store,
        pytest.raises(tensorhold.ConflictError, match="has a rule for 'run'"),
    ):
        save(store, 2)


@pytest.mark.parametrize(
    "wrong",
    [{}, {"last": 0}, {"last": 1.5}, {"every": True}, {"best": "loss"}, {"best": ("loss", "low", 1)}],
    ids=str,
)
def test_bad_rules(wrong):
    with pytest.raises(tensorhold.InvalidDataError):
        Keep(**wrong)


def test_the_server_enforces_a_rule_that_stays_on_the_name(client, name):
    rule = Keep(last=np.int64(2), best=["loss", "min", 1])
    client.save(0, name, step=0, metrics={"loss": 1}, keep=rule)
    client.save(0, name, step=1)
    hold = client.hold(name, 600)
    for step in (2, 3, 4):
        client.save(0, name, step=step)
    eventually(lambda: [version.step for version in client.versions(name)] == [0, 1, 3, 4])
    client.release(hold)
    eventually(lambda: [version.step for version in client.versions(name)] == [0, 3, 4])
    assert client.keep(name) == rule == Keep(2, None, ("loss", "min", 1))
    assert client.keep(name, None) is client.keep(name) is None
    client.keep(name, rule)
    client.delete(name, all=True)
    assert client.keep(name) is None
    for call in (
        lambda: client.save(0, name, keep=rule),
        lambda: client.save(0, name, step=1, keep=3),
        lambda: client.keep(name, 3),
        lambda: client.hold(name, math.nan),
    ):
        with pytest.raises(tensorhold.InvalidDataError):
            call()


def test_ranks_carry_one_rule(client, name):
    def together(step, *keeps):
        with ThreadPoolExecutor(2) as pool:
            saves = [
                pool.submit(client.save, 0, name, step=step, keep=keep, rank=rank, world_size=2)
                for rank, keep in enumerate(keeps)
            ]
        return [each.exception() for each in saves]

    assert together(1, None, Keep(last=5)) == [None, None]
    assert all("different rules" in str(error) for error in together(2, Keep(last=1), Keep(last=2)))
    assert client.keep(name) == Keep(last=5)


def test_rules_and_holds_by_curl(server, client, name):
    client.save(0, name, step=1)
    rule = {"last": 1, "best": ["val,loss", "min", 2]}
    assert server.ask(f"/v1/keep/{name}?last=1&best=val,loss,min,2", "-X", "PUT") == (200, {"keep": rule})
    assert server.ask(f"/v1/keep/{name}")[1]["keep"] == server.ask(f"/v1/versions/{name}")[1]["keep"] == rule
    assert server.ask(f"/v1/names?prefix={name}")[1]["keep"][name] == rule
    for query in ("", "last=0", "best=loss", "newest=1"):
        assert server.ask(f"/v1/keep/{name}?{query}", "-X", "PUT")[0] == 400
    assert server.ask(f"/v1/keep/{name}", "-X", "DELETE") == (200, {"keep": None})
    status, hold = server.ask(f"/v1/holds/{name}?step=1&seconds=60", "-X", "POST")
    assert (status, hold["version"]) == (201, 1)
    client.keep(name, Keep(last=1))
    for step in (2, 3):
        client.save(0, name, step=step)
    eventually(lambda: [version.step for version in client.versions(name)] == [1, 3])
    assert server.ask(f"/v1/holds/{name}?id={hold['id']}", "-X", "DELETE")[0] == 200
    eventually(lambda: len(client.versions(name)) == 1)
