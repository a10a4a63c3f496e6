"""Statistics, histograms, histories and heat maps, against NumPy."""

import numpy as np
import pytest

import tensorhold
from tensorhold.model import dtypes
from tests.figures import NUMPY_DTYPES, any_values, assert_stats
from tests.ranks import save, shard

HUGE, TINY = np.finfo(np.float64).max, np.finfo(np.float64).smallest_subnormal
EDGES = {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.float32),
    "constant": np.full(1000, 0.1, np.float32),
    "zeros of both signs": np.array([0.0, -0.0]),
    "only NaN": np.full(3, np.nan, np.float16),
    "a mask": np.array([0, -np.inf, -np.inf], np.float32),
    "only infinities": np.array([np.inf, -np.inf]),
    "float32 whose squares overflow": np.full(1000, 3e38, np.float32) * np.tile(np.float32([1, -1]), 500),
    "float16 whose sum overflows": np.full(100_000, 65504, np.float16),
    "float64 whose squares overflow": np.array([1e300, -3e300, 2e299]),
    "float64 whose range overflows": np.array([HUGE, -HUGE, HUGE, 1]),
    "float64 whose squares vanish": np.array([1e-300, 3e-300, -2e-301]),
    "subnormal": np.array([0, 4 * TINY]),
    "a mean that dwarfs the spread": 1e15 + np.arange(300_000.0) % 7,
    "a constant but for one zero": np.float32([0, *[1000.1] * (2**18 - 1)]),
    "the same below zero": -1e6 - (np.arange(300_000) % 3).astype(np.float32),
    "int64 extremes": np.array([-(2**63), 2**63 - 1, 0]),
    "int64 neighbours": np.array([2**63 - 1, 2**63 - 2, 2**63 - 4]),
    "int64 least": np.array([-(2**63), -(2**63) + 1]),
    "uint64 extremes": np.array([2**64 - 1, 2**64 - 3], np.uint64),
    "complex with NaN beside infinity": np.array([complex(np.inf, np.nan), 3 + 4j, 0], np.complex64),
    "big-endian": np.arange(5, dtype=">f4"),
    "NaN for a whole block": np.concatenate([np.full(300_000, np.nan), [5, 7]]).astype(np.float32),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_all(client, name, state, **options):
    found = client.stats(name, **options)
    assert [(it.key, it.dtype, it.shape) for it in found] == [
        (key, array.dtype.name, array.shape) for key, array in state.items()
    ]
    for stats, array in zip(found, state.values(), strict=True):
        assert_stats(stats, array)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_with_any_bits(client, name, dtype):
    """Small tensors are measured together, and a large one in parts."""
    shapes = [(), (1,), (7, 3), (0,), (2500,), (270_001,), (2,)]
    state = {str(seed): any_values(dtype, shape, seed) for seed, shape in enumerate(shapes)}
    client.save(state, name)
    assert_all(client, name, state, bins=7)


def test_the_dtypes_that_numpy_lacks(server, client, name):
    halves = normal(50, 2).astype(np.float16)
    server.ask(f"/v1/data/{name}?dtype=complex32&shape=50", "-T", "-", input=halves.tobytes())
    assert_stats(*client.stats(name), halves.astype(np.float32).view(np.complex64))
    pairs = np.arange(200, dtype=np.uint8)
    server.ask(f"/v1/data/{name}?dtype=float4_e2m1fn_x2&shape=200", "-T", "-", input=pairs.tobytes())
    codes = np.concatenate([pairs & 15, pairs >> 4])
    assert_stats(*client.stats(name, bins=5), codes.view(dtypes.to_numpy("float4_e2m1fn")))


@pytest.mark.parametrize("case", EDGES)
def test_edge_values(client, name, case):
    client.save(EDGES[case], name)
    (found,) = client.stats(name, bins=4)
    assert_stats(found, EDGES[case])


def test_edge_values_do_not_disturb_their_neighbours(client, name):
    client.save(EDGES, name)
    assert_all(client, name, EDGES, bins=4)


def test_the_same_bytes_as_two_dtypes_and_under_two_keys(client, name):
    array = normal(400_000)
    state = {"float": array, "tied": array, "int": array.view(np.int32), "copy": array.copy()}
    client.save(state, name)
    assert_all(client, name, state)


@pytest.mark.parametrize("axis", [0, 1])
def test_sharded_tensors(client, name, axis):
    state = {"w": normal(701, 503) + np.arange(503, dtype=np.float32), "ids": any_values("int64", (2, 2))}
    state["w"][700, 502] = np.nan
    save(client, name, 3, lambda rank: {key: shard(it, rank, 3, axis) for key, it in state.items()})
    assert_all(client, name, state, bins=16)


def test_each_rank_has_its_own_where_they_differ(client, name):
    save(client, name, 3, lambda rank: {"same": np.ones(2), "own": np.full(2, float(rank))})
    found = [(it.key, it.rank, it.mean) for it in client.stats(name)]
    assert found == [("same", 0, 1), ("own", 0, 0), ("own", 1, 1), ("own", 2, 2)]


def test_a_tensor_larger_than_a_pack(client, name):
    row = normal(1 << 20)
    client.save(np.concatenate([row + at for at in range(17)]), name)
    (found,) = client.stats(name)
    client.delete(name, all=True)
    rows = [(row + at).astype(float) for at in range(17)]
    mean, square = np.mean([it.mean() for it in rows]), np.mean([np.square(it).mean() for it in rows])
    assert (found.count, found.min, found.max) == (17 << 20, rows[0].min(), rows[-1].max())
    expected = (mean, np.sqrt(square - mean**2), np.sqrt(square * found.count))
    assert (found.mean, found.std, found.norm) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
@pytest.mark.parametrize("durable", [True, pytest.param(False, marks=pytest.mark.one_machine)])
def test_every_place(client, name, place, durable):
    states = [{"w": normal(600, 1000, seed=seed), "b": normal(3, seed=seed)} for seed in (1, 2)]
    for state in states:
        client.save(state, name, place=place, durable=durable)
    assert_all(client, name, states[1], bins=9)
    (change,) = client.diff(name, keys="w").changes
    assert change.largest == np.abs(states[1]["w"].astype(float) - states[0]["w"]).max()
    client.delete(name, all=True)


def test_choosing_versions_and_keys(client, name):
    model = {"w[0]": np.ones(2), "w0": np.array([np.nan]), "b": np.zeros(1)}
    client.save({"model": model, "opt": [np.ones(1)], "epoch": 3}, name, step=5)
    client.save({"epoch": 4}, name, step=6)

    def keys(**options):
        return [it.key for it in client.stats(f"th://{name}", step=5, **options)]

    assert keys() == ["model/w[0]", "model/w0", "model/b", "opt/0"]
    assert keys(keys=["opt", "*/b"]) == ["model/b", "opt/0"]
    assert keys(keys="model/w[0]") == ["model/w[0]"]
    assert keys(nan=True) == ["model/w0"]
    assert keys(keys="epoch") == client.stats(name) == []
    with pytest.raises(tensorhold.NotFoundError, match="no key matches 'modle'"):
        keys(keys="modle")
    with pytest.raises(tensorhold.NotFoundError):
        client.stats(name, version=3)
    for bins in (-1, 4097, 1.5):
        with pytest.raises(tensorhold.InvalidDataError, match="bins must be"):
            keys(bins=bins)


def test_many_histograms_come_in_pages(client, name):
    state = {str(at): normal(9, seed=at) for at in range(40)}
    client.save(state, name)
    assert_all(client, name, state, bins=4096)


def test_the_history_of_a_tensor(client, name):
    for step in range(7):
        client.save({"w": np.full(4, float(step))} if step != 3 else {"w": "none"}, name, step=step * 10)
    client.delete(name, step=10)
    found = [(it.version, it.step, it.stats and it.stats.norm) for it in client.history(name, "w")]
    assert found == [(1, 0, 0), (3, 20, 4), (4, 30, None), (5, 40, 8), (6, 50, 10), (7, 60, 12)]
    assert [it.step for it in client.history(name, "w", sample=2)] == [0, 60]
    assert [it.step for it in client.history(name, "w", sample=1)] == [60]
    with pytest.raises(tensorhold.NoVersionError):
        client.history(f"{name}/not", "w")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("shape", "matrix"),
    [((), (1, 1)), ((100,), (1, 100)), ((1, 701, 3, 131), (701, 393)), ((2, 140_000), (2, 140_000))],
)
def test_a_heat_map_pools_its_cells(client, name, shape, matrix):
    array = normal(*shape)
    array.reshape(-1)[5::11], array.reshape(-1)[7::13] = np.nan, np.inf
    client.save({"w": array}, name)
    found = client.heat_map(name, "w", cells=6)
    assert (found.row_edges[-1], found.column_edges[-1]) == matrix
    assert np.shape(found.mean) == (min(matrix[0], 6), min(matrix[1], 6))
    for row, band in enumerate(np.split(array.reshape(matrix).astype(float), found.row_edges[1:-1])):
        for column, cell in enumerate(np.split(band, found.column_edges[1:-1], 1)):
            finite = cell[np.isfinite(cell)]
            expected = [finite.mean(), finite.min(), finite.max(), np.isnan(cell).sum(), np.isinf(cell).sum()]
            layers = (found.mean, found.min, found.max, found.nans, found.infinities)
            assert [layer[row][column] for layer in layers] == pytest.approx(expected)


def test_heat_maps_at_the_edges(client, name):
    client.save(
        {"huge": np.full((4, 4), HUGE), "nan": np.array([np.nan]), "none": np.zeros((3, 0)), "n": 1}, name
    )
    assert client.heat_map(name, "huge", cells=1).mean == [[HUGE]]
    assert client.heat_map(name, "nan").mean == [[None]]
    assert client.heat_map(name, "none").mean == []
    with pytest.raises(tensorhold.InvalidDataError, match="'n' is not a tensor"):
        client.heat_map(name, "n")
