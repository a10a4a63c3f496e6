"""The difference of two versions, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tensorhold
from tensorhold import DenseTensor
from tests.figures import NUMPY_DTYPES, any_values, assert_change
from tests.ranks import save, shard
from tests.test_stats import HUGE, normal


@pytest.fixture
def diff(client, name):
    def save_and_compare(old, new, **options):
        client.save(old, name)
        client.save(new, name)
        return client.diff(name, **options)

    return save_and_compare


def statuses(found):
    return {change.key: change.status for change in found.changes}


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_with_any_bits(diff, dtype):
    shapes = [(30,), (7, 3), (140_001,), (2500,)]
    old, new = ([any_values(dtype, shape, seed + at) for at, shape in enumerate(shapes)] for seed in (0, 9))
    for change, before, after in zip(diff(old, new, order="tree").changes, old, new, strict=True):
        assert change.status == "changed"
        assert_change(change, before, after)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.array(1.0), np.array(3.0)),
        (np.zeros(3), np.ones(3)),
        (np.array([0.0]), np.array([-0.0])),
        (np.array([HUGE, HUGE, 1]), np.array([-HUGE, HUGE, 1])),
        (np.array([1e-300, 0]), np.array([2e-300, 1e-310])),
        (np.float32([3e38, 1]), np.float32([-3e38, 1])),
        (np.array([2**63 - 1, 5]), np.array([2**63 - 2, 5])),
        (np.array([-(2**63)]), np.array([2**63 - 1])),
        (np.int8([-128]), np.int8([127])),
        (np.array([np.nan, np.inf, np.inf, 1, 2]), np.array([np.nan, np.inf, -np.inf, np.nan, 4])),
        (np.array([HUGE + HUGE * 1j, 1]), np.array([HUGE + HUGE / 2 * 1j, 1])),
        (normal(99), normal(99).astype(ml_dtypes.bfloat16)),
        (np.arange(4), np.arange(4.0)),
        (np.int8([-1, 2]), np.uint8([255, 2])),
        (np.array([2**63 - 1, -5]), np.array([2**63, 5], np.uint64)),
        (np.array([3.0]), np.array([3 + 4j])),
    ],
)
def test_edge_values(diff, old, new):
    (change,) = diff(old, new).changes
    assert change.status == ("changed" if old.dtype == new.dtype else "retyped")
    assert_change(change, old, new)


def test_every_status(diff):
    same = {"same": normal(5), "nan": np.array([np.nan]), "none": np.zeros(0), "nothing": {}}
    old = {**same, "w": np.ones(4), "shape": np.ones(6), "half": np.ones(2), "gone": np.ones(1), "kind": 1}
    new = {**same, "w": np.zeros(4), "shape": np.ones((2, 3)), "half": np.ones(2, "f2"), "new": {"a": 1}}
    old["lod"], new["lod"] = (DenseTensor(np.ones(3), lod=[[0, cut, 3]]) for cut in (1, 2))
    found = diff(old, new | {"kind": np.ones(1)})
    assert statuses(found) == {
        "w": "changed",
        "kind": "changed",
        "half": "retyped",
        "shape": "reshaped",
        "lod": "reshaped",
        "new/a": "added",
        "gone": "removed",
    }
    assert list(found.counts.values()) == [2, 1, 2, 1, 1, 4]
    by_key = {change.key: change for change in found.changes}
    assert (by_key["shape"].old.shape, by_key["shape"].new.shape) == ((6,), (2, 3))
    assert (by_key["gone"].new, by_key["new/a"].old, by_key["half"].differing) == (None, None, 0)


def test_plain_values(diff):
    same = {"nan": float("nan"), "set": {3, 1, "a"}, "big": 2**80, "none": None, "scalar": np.float32(2)}
    old = {**same, "lr": 0.1, "flag": True, "text": "x" * 999, "list": [1, 2], "zero": 0}
    new = {**same, "lr": 0.2, "flag": 1, "text": "x" * 998 + "y", "list": [1, 3, 4], "zero": 0.0}
    found = {it.key: (it.old and it.old.value, it.new.value) for it in diff(old, new).changes}
    assert len(found.pop("text")[0]) == 203
    assert found == {
        "lr": ("0.1", "0.2"),
        "flag": ("True", "1"),
        "list/1": ("2", "3"),
        "list/2": (None, "4"),
        "zero": ("0", "0.0"),
    }


def test_versions_without_tensors(diff):
    assert diff({}, {}).counts["unchanged"] == 1
    assert statuses(diff(1, 2)) == {"": "changed"}


def test_the_order(diff, client, name):
    old = {"step": 1, "small": np.ones(1), "same": np.ones(1), "large": np.array([100.0]), "nan": np.ones(1)}
    new = old | {"step": 2, "small": np.array([3.0]), "large": np.array([110.0]), "nan": np.array([np.nan])}
    assert list(statuses(diff(old, new))) == ["nan", "small", "large", "step"]
    assert list(statuses(client.diff(name, order="absolute"))) == ["nan", "large", "small", "step"]
    assert list(statuses(client.diff(name, order="tree", unchanged=True))) == list(old)
    assert list(statuses(client.diff(name, keys="s*"))) == ["small", "step"]
    with pytest.raises(tensorhold.InvalidDataError, match="the order is"):
        client.diff(name, order="size")


def test_choosing_the_versions(client, name):
    for step in (1, 2, 3, 4):
        client.save(np.array(step), name, step=step)
    client.delete(name, step=3)
    client.save(np.array(9), other := f"{name}/other", step=9)

    def steps(*names, **options):
        found = client.diff(*names, **options)
        assert found.changes[0].largest == abs(found.new.step - found.old.step)
        return found.old.step, found.new.step

    assert steps(name) == (2, 4)
    assert steps(name, step=2) == (1, 2)
    assert steps(name, old_version=1) == (1, 4)
    assert steps(name, old_step=4, version=1) == (4, 1)
    assert steps(name, other) == (4, 9)
    assert steps(f"th://{other}", name, step=1) == (9, 1)
    assert client.diff(name, old_step=4).changes == []
    with pytest.raises(tensorhold.NotFoundError, match="no version before"):
        client.diff(other)


def test_different_shardings(client, name):
    old = {"same": normal(601, 500), "w": normal(601, 500, seed=1)}
    new = {"same": old["same"], "w": old["w"] * np.linspace(1, 2, 500, dtype=np.float32)}
    save(client, name, 3, lambda rank: {key: shard(it, rank, 3, 0) for key, it in old.items()})
    save(client, name, 2, lambda rank: {key: shard(it, rank, 2, 1) for key, it in new.items()})
    client.save(new, name)
    found = client.diff(name, version=2)
    assert (statuses(found), found.counts["unchanged"]) == ({"w": "changed"}, 1)
    assert_change(found.changes[0], old["w"], new["w"])
    assert client.diff(name).changes == []


def test_shards_that_change_places_are_a_change(client, name):
    for array in (np.array([1.0, 2.0]), np.array([2.0, 1.0])):
        save(client, name, 2, lambda rank, array=array: shard(array, rank, 2))
    assert client.diff(name).changes[0].differing == 2


def test_values_that_differ_by_rank(client, name):
    save(client, name, 3, lambda rank: {"cursor": 0, "own": np.array([rank])})
    save(client, name, 3, lambda rank: {"cursor": rank // 2, "own": np.array([rank * rank])})
    found = [(it.key, it.rank, it.status, it.largest) for it in client.diff(name).changes]
    assert found == [("own", 2, "changed", 2), ("cursor", 2, "changed", None)]
