"""Containers, keys and plain values come back as saved, and the rest is refused by name."""

import argparse
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorhold
from tests.checks import assert_same, paddle, random_array


def test_keys_that_look_alike(client, name, round_trip):
    a, b, x, y, z, u, v, w = (np.full(2, value) for value in range(8))
    state = {0: a, "0": b, "a.b": x, "a/b": y, "a": {"b": z}, "": u, "..": v, "a~1b": w}
    assert_same(round_trip(state), state)
    keys = [tensor.key for tensor in client.info(name).tensors]
    assert keys == ["~:0", "0", "a.b", "a~1b", "a/b", "", "..", "a~01b"]
    assert_same(client.load(name, keys="~:0"), {0: a})
    assert_same(client.load(name, keys="a/b"), {"a": {"b": z}})


@pytest.mark.parametrize(
    "value",
    [
        *({}, [], (), set(), frozenset(), OrderedDict(), Counter(), {"a": {}, "b": [[], ()]}),
        *(None, True, 0, -1, 2**63, -(2**63), 2**100, -(2**100), 1 - 2j, -0.0, float("inf"), float("nan")),
        struct.unpack("d", b"\x01\x02\x03\x04\x05\x06\xf9\xff")[0],
        *("", "né\0\U0001f600", b"", b"\0\xff", bytearray(b"ab"), range(1, 9, 2), Path("/a/b")),
        *((1, [2, (3,)]), frozenset({b"x"}), Counter({30: 1, 80: 2}), deque([1, 2], 5)),
        {None: 1, True: 2, 2.5: 3, b"k": 4, (1, "a"): 5, 2**80: 6, np.int64(7): 7, np.str_("s"): 8},
        *(np.float32(1.5), np.float64("nan"), np.bool_(True), np.uint64(2**64 - 1), np.complex64(1j)),
        *(ml_dtypes.bfloat16(1.5), np.dtype(">f4"), np.dtype("int8"), ["int", 3], ("object", "pickle", b"")),
        *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")),
        pytest.param({1, "a", (2, 3)}, id="set"),  # its order differs between processes
        pytest.param(paddle and paddle.float16, id="paddle.float16"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_plain_values(round_trip, value):
    assert_same(round_trip(value), value)
    assert_same(round_trip({"in": [value]}), {"in": [value]})


def test_containers_keep_their_behaviour(round_trip):
    history, window = round_trip([defaultdict(list, a=[np.ones(1)]), deque([1], maxlen=2)])
    assert (history["new"], window.maxlen) == ([], 2)


def test_a_state_dict_keeps_its_metadata(round_trip):
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded._metadata["1"] == {"version": 2}


def test_random_states_carry_on(round_trip):
    generator = np.random.default_rng(1)

    def draw():
        return [random.gauss(), np.random.randn(), generator.random(), torch.rand(1).item()]

    draw()
    states = [random.getstate(), np.random.get_state(), generator.bit_generator.state]
    python, legacy, modern, of_torch = round_trip([*states, torch.get_rng_state()])
    expected = draw()
    random.setstate(python)
    np.random.set_state(legacy)
    generator.bit_generator.state = modern
    torch.set_rng_state(of_torch)
    assert draw() == expected


@pytest.mark.paddle
def test_paddles_random_state_carries_on(round_trip):
    paddle.rand([1])
    state = round_trip(paddle.get_rng_state())
    expected = paddle.rand([1]).item()
    paddle.set_rng_state(state)
    assert paddle.rand([1]).item() == expected


def test_training_with_adam_and_a_scheduler_resumes_exactly(round_trip):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])

    def train(model, optimizer, scheduler):
        for _ in range(4):
            optimizer.zero_grad()
            (loss := model(torch.ones(4)).square().sum()).backward()
            optimizer.step()
            scheduler.step()
            yield loss.item()

    unbroken, resumed = make(0), make(1)
    list(train(*unbroken))
    states = [part.state_dict() for part in unbroken]
    loaded = round_trip(states)
    assert_same(loaded, states)
    for part, state in zip(resumed, loaded, strict=True):
        part.load_state_dict(state)
    assert list(train(*resumed)) == list(train(*unbroken))


scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.binary(max_size=3)
keys = scalars | st.sampled_from(["0", "1", "None", "~:0", "a/b", "~1", 0, 1]) | st.tuples(scalars)
arrays = st.builds(
    random_array, st.sampled_from(["float16", "bool"]), st.lists(st.integers(0, 3), max_size=3)
)
trees = st.recursive(
    scalars | arrays | st.floats() | st.complex_numbers() | st.sets(keys, max_size=3),
    lambda below: (
        st.lists(below, max_size=4)
        | st.tuples(below, below)
        | st.dictionaries(keys, below, max_size=4)
        | st.dictionaries(keys, below, max_size=2).map(OrderedDict)
    ),
    max_leaves=12,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(trees)
def test_any_tree_comes_back_and_its_keys_are_distinct(client, name, round_trip, tree):
    assert_same(round_trip(tree), tree)
    found = [tensor.key for tensor in client.info(name).tensors]
    assert len(set(found)) == len(found)


def looped():
    loop = []
    loop.append(loop)
    return loop


def freed(offset):
    tensor = torch.ones(8)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


def lazy_paddle_weight():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 2).weight


REFUSED = {
    "object": (object, "allow_pickle"),
    "function": (lambda: print, "allow_pickle"),
    "generator": (np.random.default_rng, "bit_generator.state"),
    "odd factory": (lambda: defaultdict(lambda: 1), "allow_pickle"),
    "object as a key": (lambda: {torch.float32: 1}, "allow_pickle"),
    "strings": (lambda: np.array(["a"]), "a numeric dtype or a list"),
    "objects": (lambda: np.array([None]), "a numeric dtype or a list"),
    "date": (lambda: np.datetime64("2020"), "allow_pickle"),
    "masked": (lambda: np.ma.array([1], mask=[True]), "asarray"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "dequantize"),
    "meta": (lambda: torch.ones(2, device="meta"), "meta tensor"),
    "lazy": (lambda: torch.nn.LazyLinear(2).weight, "no memory"),
    "freed": (lambda: freed(0), "freed"),
    "freed view": (lambda: freed(4), "freed"),
    "paddle sparse": (lambda: paddle.eye(2).to_sparse_coo(2), "to_dense"),
    "paddle lazy": (lazy_paddle_weight, "no memory"),
    "tensor in a set": (lambda: {torch.ones(1)}, "use a list"),
    "surrogate": (lambda: "\udc80", "bytes"),
    "surrogate key": (lambda: {"\udc80": 1}, "bytes"),
    "cycle": (looped, "contains itself"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_stored_is_refused_before_anything_is_sent(proxy, case):
    make, way_out = REFUSED[case]
    state = {"fine": np.ones(2**20), "deep": [0, {"bad": make()}]}
    with pytest.raises(tensorhold.UnsupportedError, match=f"'deep/1/bad.*{way_out}") as refusal:
        proxy.client.save(state, "refused")
    assert isinstance(refusal.value, TypeError)
    assert not proxy.calls


def test_nesting_up_to_the_limit(round_trip):
    tree = np.ones(1)
    for _ in range(100):
        tree = {"k": tree}
    assert_same(round_trip(tree, keys="k/k"), tree)
    with pytest.raises(tensorhold.InvalidDataError, match="nested more than 100"):
        round_trip([tree])


def test_bulk_plain_values_are_refused_with_advice(client, name):
    with pytest.raises(tensorhold.InvalidDataError, match="keep bulk data in tensors"):
        client.save(bytes(65 * 2**20), name)


def test_pickles_need_leave_at_save_and_again_at_load(client, name):
    state = {"args": argparse.Namespace(rate=1), "words": np.array(["a"]), "w": np.ones(2)}
    client.save(state, name, allow_pickle=True)
    with pytest.raises(tensorhold.UnsupportedError, match=r"'args'.*allow_pickle"):
        client.load(name)
    assert list(client.load(name, exclude=["args", "words"])) == ["w"]
    assert_same(client.load(name, allow_pickle=True), state)
