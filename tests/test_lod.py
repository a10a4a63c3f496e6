"""LoD arithmetic, with Paddle as the oracle, and reading sequences."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorhold
from tensorhold import lod
from tensorhold.model.tensors import DenseTensor, SelectedRows, Shard
from tests.checks import CONVERTERS, assert_same, core, paddle, random_array


@st.composite
def lengths(draw):
    levels = [draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))]
    for _ in range(draw(st.integers(0, 2))):
        count = sum(levels[-1])
        levels.append([1, *draw(st.lists(st.integers(0, 3), min_size=count - 1, max_size=count - 1))])
    return levels


def paddle_tensor(height):
    tensor = core.DenseTensor()
    tensor.set(np.zeros((height, 1), "float32"), paddle.CPUPlace())
    return tensor


@pytest.mark.paddle
@given(st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=2), st.integers(0, 3))
def test_check_agrees_with_paddle(offsets, height):
    try:
        paddle_tensor(height).set_lod(offsets)
    except ValueError:
        assert lod.check(offsets, height) is False
    else:
        assert lod.check(offsets, height) is True


def test_check_never_raises():
    assert [lod.check(it) for it in ([], [[0, 4]], [0, 4], [[0, 1.5]], None)] == [
        True,
        True,
        False,
        False,
        False,
    ]


@pytest.mark.paddle
@given(lengths())
def test_lengths_and_offsets_agree_with_paddle(levels):
    tensor = paddle_tensor(sum(levels[-1]))
    tensor.set_recursive_sequence_lengths(levels)
    assert lod.to_offsets(levels) == tensor.lod()
    assert lod.to_lengths(tensor.lod()) == levels


def test_append():
    before = [[0, 2], [0, 1, 4]]
    assert lod.append(before, [[1], [5]]) == [[0, 2, 3], [0, 1, 4, 9]]
    assert before == [[0, 2], [0, 1, 4]]
    assert lod.append([], [[2, 3], []]) == [[0, 2, 5], [0]]
    for wrong in ([[1]], [[1], [-1]]):
        with pytest.raises(tensorhold.InvalidDataError):
            lod.append(before, wrong)


def nested(rows, levels):
    for level in reversed(levels):
        rows = [rows[start:stop] for start, stop in itertools.pairwise(level)]
    return rows


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(lengths(), st.data())
def test_sequences_give_their_rows_with_a_rebased_lod(round_trip, levels, data):
    stored = DenseTensor(np.arange(2 * sum(levels[-1])).reshape(-1, 2), lod=lod.to_offsets(levels))
    start = data.draw(st.integers(0, len(levels[0]) - 1))
    stop = data.draw(st.integers(start + 1, len(levels[0])))
    expected = nested(stored.data.tolist(), stored.lod)[start:stop]
    if any(len(level) < 2 for level in lod.to_offsets(_lengths_of(expected, len(levels)))):
        with pytest.raises(tensorhold.InvalidDataError, match="fewer than two offsets"):
            round_trip(stored, sequences=(start, stop))
        return
    taken = round_trip(stored, sequences=(start, stop))
    assert lod.check(taken.lod, len(taken.data))
    assert nested(taken.data.tolist(), taken.lod) == expected


def _lengths_of(sequences, depth):
    for _ in range(depth):
        yield list(map(len, sequences))
        sequences = [item for sequence in sequences for item in sequence]


def test_sequences_with_a_slice_and_their_refusals(round_trip):
    stored = DenseTensor(np.arange(10).reshape(5, 2), lod=[[0, 2, 3], [0, 2, 4, 5]])
    assert_same(
        round_trip(stored, sequences=-1, slice=np.s_[:, 1]), DenseTensor(np.array([9]), lod=[[0, 1], [0, 1]])
    )
    for options, cause in [
        ({"sequences": (1, 3)}, "it has 2 sequences"),
        ({"sequences": (1, 1)}, "at least one"),
        ({"sequences": "::2"}, "i:j"),
        ({"slice": np.s_[:2]}, "choose sequences="),
    ]:
        with pytest.raises(tensorhold.InvalidDataError, match=cause):
            round_trip(stored, **options)
    with pytest.raises(tensorhold.InvalidDataError, match="'w': it has no LoD"):
        round_trip({"w": stored.data}, sequences=0)


@pytest.mark.parametrize("framework", CONVERTERS)
def test_selected_rows_on_the_server(client, name, round_trip, framework):
    data = CONVERTERS[framework](random_array("float32", (3, 2)))
    stored = {"grad": SelectedRows(data, rows=np.array([7, 0, 7]), height=10)}
    assert_same(round_trip(stored), stored)
    assert client.info(name).tensors[0].height == 10
    target = {"grad": SelectedRows(CONVERTERS[framework](np.zeros((3, 2), "float32")), rows=[], height=0)}
    client.load(name, into=target)
    assert_same(target, stored)
    with pytest.raises(tensorhold.InvalidDataError, match="only into SelectedRows"):
        client.load(name, into={"grad": data})


@pytest.mark.paddle
def test_paddles_own_holders_are_taken(round_trip):
    array = random_array("float32", (3, 2))
    dense, rows = core.DenseTensor(), core.SelectedRows([4, 1, 4], 9)
    for tensor in (dense, rows.get_tensor()):
        tensor.set(array, paddle.CPUPlace())
    dense.set_lod([[0, 1, 3]])
    expected = [DenseTensor(array, lod=[[0, 1, 3]]), SelectedRows(array, rows=[4, 1, 4], height=9)]
    assert_same(round_trip([dense, rows], framework="numpy"), expected)


def test_a_partial_shard_is_not_saved_as_if_it_were_whole(round_trip):
    with pytest.raises(tensorhold.UnsupportedError, match=r"'w'.*only a shard"):
        round_trip({"w": Shard(np.ones(2), offset=[2], global_shape=[4])})
    with pytest.raises(tensorhold.InvalidDataError, match="outside"):
        Shard(np.ones(2), offset=[3], global_shape=[4])
