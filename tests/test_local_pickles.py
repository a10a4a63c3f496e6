"""The allow-list, and pickles that are damaged or made to harm."""

import argparse
import codecs
import contextlib
import io
import os
import pickle
import struct
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorhold
from tests.checks import assert_same, paddle, random_array

RECONSTRUCT, EMPTY_ARRAY, _ = np.empty(0).__reduce__()
FROM_BUFFER = np.empty(1).__reduce_ex__(5)[0]


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def forged_array(shape, dtype, data):
    return Call(RECONSTRUCT, EMPTY_ARRAY, (1, shape, dtype, False, data))


def load(content, **options):
    return tensorhold.load(io.BytesIO(content), return_numpy=True, **options)


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text()
arrays = st.builds(
    lambda dtype, shape, order, byte_order: random_array(dtype, shape).astype(
        np.dtype(dtype).newbyteorder(byte_order), order=order
    ),
    st.sampled_from(["bool", "int8", "int64", "uint32", "float32"]),
    st.lists(st.sampled_from([0, 1, 2, 3]), max_size=5) | st.sampled_from([[300, 3], [70_000]]),
    st.sampled_from("CCF"),
    st.sampled_from("<<>"),
)
scalars = st.sampled_from([np.float32(1.5), np.int64(-3), np.str_("é"), np.dtype("i2"), Path("a/b")])
trees = st.recursive(
    plain | st.binary() | arrays | scalars | st.sets(st.integers()) | st.frozensets(st.text()),
    lambda below: (
        st.lists(below)
        | st.tuples(below, below, below)
        | st.dictionaries(st.text() | st.tuples(st.integers()), below)
        | st.dictionaries(st.integers(), below).map(OrderedDict)
    ),
    max_leaves=12,
)


@given(trees, st.integers(2, 5))
def test_reads_what_python_pickles(tree, protocol):
    assert_same(load(pickle.dumps(tree, protocol)), tree)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_many_arrays_and_long_values_cross_the_windows(protocol, tmp_path):
    tree = {f"k{at}": random_array("int16", (at * 37 % 900, 1 + at % 2), at) for at in range(600)}
    tree |= {"text": "é" * 300_000, "bytes": bytes(range(256)) * 900, "again": tree["k7"]}
    (tmp_path / "f").write_bytes(pickle.dumps(tree, protocol))
    loaded = tensorhold.load(tmp_path / "f", return_numpy=True)
    assert_same(loaded, tree)
    assert loaded["again"] is loaded["k7"]


@pytest.mark.parametrize("length", [4, 40_000])
@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_protocol_5_has_forms_of_its_own(dtype, length):
    array = random_array("int32", (2, 3, length)).astype(dtype)
    tree = {"permuted": array.transpose(1, 2, 0), "mutable": bytearray(length)}
    assert_same(load(pickle.dumps(tree, 5)), tree)


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_globals_are_refused_by_name_and_nothing_runs(protocol, tmp_path):
    made = str(tmp_path / "made")
    for name, call in {
        "posix.mkdir": Call(os.mkdir, (made,)),
        "builtins.eval": Call(eval, (f"__import__('os').mkdir({made!r})", {"data": 1})),
        "exec": Call(exec, (f"import os; os.mkdir({made!r})",)),
        "numpy.save": Call(np.save, (made, 1)),
        "_codecs.encode": Call(codecs.encode, ("a", "idna")),
        "numpy.ndarray": Call(np.ndarray, ((1,), np.dtype("i8"), bytes(8))),
    }.items():
        with pytest.raises(tensorhold.UnsupportedError, match=f"{name}.*allow_pickle"):
            load(pickle.dumps({"w": np.ones(2), "x": call}, protocol))
    assert not list(tmp_path.iterdir())


@pytest.mark.paddle
def test_allow_pickle_is_needed_at_save_and_again_at_load():
    state = {"w": paddle.ones([2]), "args": argparse.Namespace(lr=0.1), "labels": np.array(["a", "b"])}
    buffer = io.BytesIO()
    with pytest.raises(tensorhold.UnsupportedError, match=r"'args'.*allow_pickle"):
        tensorhold.save(state, buffer)
    tensorhold.save(state, buffer, allow_pickle=True)
    tensorhold.save([1], buffer)
    buffer.seek(0)
    with pytest.raises(tensorhold.UnsupportedError, match=r"argparse\.Namespace"):
        tensorhold.load(buffer)
    assert_same(tensorhold.load(buffer, allow_pickle=True), state)
    assert tensorhold.load(buffer) == [1]
    assert_same(paddle.load(io.BytesIO(buffer.getvalue())), state)


def test_a_save_refuses_what_a_load_would():
    with pytest.raises(tensorhold.UnsupportedError, match=r"builtins\.range.*allow_pickle"):
        tensorhold.save({"extra": {"steps": range(3)}}, io.BytesIO())


def doubling(times):
    value = (0,)
    for _ in range(times):
        value = (value, value)
    return value


def cyclic():
    (value := []).append(value)
    return value


SHARED = bytes(100_000)
FORGED_STATE = (3, "|", None, ("a",), {"a": (np.dtype("i8"), 1 << 30)}, 8, 8, 63)
NOTED = np.dtype("u1", metadata={"tensorhold": {"dtype": "uint8", "lod": [[0, 1]]}})
HARMFUL = {
    "shared LoD": (pickle.dumps([np.zeros((0, width), NOTED) for width in (1, 2)]), "share one LoD"),
    "object array": (pickle.dumps(np.array([1, None])), "dtype 'O8'"),
    "structured array": (pickle.dumps(np.zeros(1, "i4,f4")), "dtype 'V8'"),
    "dtype state": (pickle.dumps(Call(np.dtype, ("i8", False, True), FORGED_STATE)), "structure"),
    "huge shape": (
        pickle.dumps([np.ones(1), forged_array((1 << 30,), np.dtype("f8"), b"8 bytes.")]),
        "8 bytes",
    ),
    "negative shape": (pickle.dumps(forged_array((-1, -1), np.dtype("u1"), b"x")), "no count"),
    "repeated axis": (
        pickle.dumps(Call(FROM_BUFFER, (bytes(2), np.dtype("u1"), (1, 2), "K", (1, 1)))),
        "no permutation",
    ),
    "never filled": (pickle.dumps(Call(RECONSTRUCT, (np.ndarray, (1 << 40,), b"b"))), "never filled"),
    "shared bytes": (pickle.dumps([forged_array((100_000,), np.dtype("u1"), SHARED) for _ in "ab"]), "share"),
    "huge bytes": (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 62) + b".", "cut off"),
    "huge text": (b"\x80\x04X\xff\xff\xff\xffabc.", "cut off"),
    "bytes of a number": (pickle.dumps(Call(bytes, (1 << 40,))), "malformed"),
    "deep key": (b"\x80\x04})" + b"\x85" * 300_000 + b"Ns.", "nested"),
    "doubling": (pickle.dumps(doubling(60)), "repeats"),
    "doubling key": (b"\x80\x02}" + pickle.dumps(doubling(60), 2)[2:-1] + b"Ns.", "repeats"),
    "cycle": (pickle.dumps(cyclic()), "contains itself"),
    "build on a class": (b"\x80\x02ccollections\nOrderedDict\n}b.", "BUILD on collections.OrderedDict"),
    "build over a method": (pickle.dumps(Call(OrderedDict, (), {"values": 1})), "BUILD"),
    "class as a value": (pickle.dumps([OrderedDict]), "as a value"),
    "extension": (b"\x80\x02\x82\x01.", "opcode 0x82"),
    "instance": (b"\x80\x02(ios\ngetpid\n.", "os.getpid"),
}


@pytest.mark.parametrize("case", HARMFUL)
def test_harmful_pickles_are_refused(case):
    content, message = HARMFUL[case]
    with pytest.raises(tensorhold.InvalidDataError, match=message):
        load(content)


def test_a_memo_index_allocates_nothing():
    assert load(b"\x80\x02K\x07r\xff\xff\xff\x7f.") == 7


def sample(protocol):
    state = {"a": paddle.ones([2, 3]), "b": paddle.ones([4]), "c": {"x": (1.5, 2**70, np.float32(1))}}
    paddle.save(state, buffer := io.BytesIO(), protocol)
    return buffer.getvalue()


@pytest.mark.paddle
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_cut_off_anywhere_is_refused(protocol):
    content = sample(protocol)
    for length in range(len(content)):
        with pytest.raises(tensorhold.InvalidDataError):
            load(content[:length])


@pytest.mark.paddle
@pytest.mark.parametrize("protocol", [2, 4])
def test_damage_gives_only_our_errors(protocol):
    content, chance, loaded = sample(protocol), np.random.default_rng(0), 0
    for _ in range(4000):
        damaged = bytearray(content)
        damaged[chance.integers(len(content))] = content[chance.integers(len(content))]
        with contextlib.suppress(tensorhold.InvalidDataError):
            load(damaged)
            loaded += 1
    assert 0 < loaded < 4000
