"""The print forms, with Paddle's own printing as the oracle."""

import contextlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhold
from tensorhold import (
    DenseTensor,
    InvalidDataError,
    SelectedRows,
    Shard,
    UnsupportedError,
    to_dense_string,
    to_print_var_string,
    to_string,
)
from tensorhold.formats import text
from tensorhold.frameworks.live import live_source
from tensorhold.model import dtypes
from tensorhold.model.source import Source
from tests.checks import CONVERTERS, PADDLE_DTYPES, paddle, random_array, to_paddle

DEFAULTS = {"precision": 8, "threshold": 1000, "edgeitems": 3, "sci_mode": False, "linewidth": 80}
SPECIAL = [
    0.0,
    -0.0,
    1,
    -2,
    0.5,
    -0.125,
    1e-5,
    99.75,
    123456.7,
    2**31,
    math.inf,
    -math.inf,
    math.nan,
    -math.nan,
]

options = st.fixed_dictionaries(
    {},
    optional={
        "precision": st.integers(0, 12),
        "threshold": st.integers(0, 30),
        "edgeitems": st.integers(0, 3),
        "sci_mode": st.booleans(),
        "linewidth": st.integers(0, 120),
    },
)


@st.composite
def arrays(draw, dtype):
    shape = draw(st.lists(st.sampled_from([2, 7, 1, 3, 9, 0]), max_size=3))
    seed = draw(st.integers(0, 1000))
    if draw(st.booleans()) or not dtype.startswith(("float", "bfloat", "complex")):
        return random_array(dtype, shape, seed)
    pool = draw(st.lists(st.sampled_from(SPECIAL), min_size=1))
    parts = np.random.default_rng(seed).choice(np.array(pool, float), (math.prod(shape), 2))
    values = parts.view(complex) if dtype.startswith("complex") else parts[:, 0]
    with np.errstate(all="ignore"):
        return values.reshape(shape).astype(dtypes.to_numpy(dtype))


@contextlib.contextmanager
def printing_with(module, **chosen):
    module.set_printoptions(**chosen)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        module.set_printoptions(**DEFAULTS)


def body(printed):
    return printed.partition("\n")[2].strip()


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
@settings(max_examples=60)
@given(data=st.data(), chosen=options)
def test_the_python_form_is_paddles(dtype, data, chosen):
    array = data.draw(arrays(dtype))
    with printing_with(paddle, **chosen):
        expected = str(to_paddle(array))
    assert to_string(array, **chosen) == expected


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", PADDLE_DTYPES)
@settings(max_examples=25)
@given(data=st.data())
def test_the_dense_form_is_paddles(dtype, data):
    tensor = to_paddle(array := data.draw(arrays(dtype)))
    assert to_dense_string(array) == str(tensor.get_tensor())


@pytest.mark.paddle
@pytest.mark.parametrize("framework", CONVERTERS)
def test_every_framework_and_layout_prints_alike(framework):
    array = random_array("bfloat16", (40, 50))
    transposed, plain = CONVERTERS[framework](array).T, to_paddle(array.T.copy())
    assert to_string(transposed) == str(plain)
    assert to_dense_string(transposed) == str(plain.get_tensor())


@pytest.mark.paddle
def test_a_lod_shows_in_the_dense_form():
    array, lod = np.arange(5.0).reshape(5, 1), [[0, 2, 3], [0, 2, 4, 5]]
    tensor = to_paddle(array)
    tensor.get_tensor().set_lod(lod)
    for ours in (DenseTensor(array, lod), tensor, tensor.get_tensor()):
        assert to_dense_string(ours) == str(tensor.get_tensor())
        assert to_string(ours) == str(tensor)


@pytest.mark.paddle
def test_parameters_say_so():
    parameter = paddle.create_parameter([2, 3], "float32")
    assert to_string(parameter) == str(parameter)
    assert to_string(torch.nn.Parameter(torch.from_numpy(parameter.numpy()))) == str(parameter)


@pytest.mark.paddle
def test_tensors_without_storage():
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 3).weight
    assert to_string(lazy) == str(lazy)
    assert to_string(torch.empty(2, device="meta")) == "Tensor(Not initialized)"
    assert to_dense_string(lazy) == "  - shape: [2, 3]\n  - layout: NCHW\nuninited\n"
    assert to_dense_string(bare := paddle.base.core.DenseTensor()) == str(bare)
    assert to_print_var_string(lazy, "w") == to_print_var_string(None, "w") == ""


@pytest.mark.paddle
def test_selected_rows_print_as_paddles_sparse_gradient():
    embedding = paddle.nn.Embedding(10, 2, sparse=True)
    embedding(paddle.to_tensor([7, 1, 7])).sum().backward()
    ours = SelectedRows(np.ones((3, 2), np.float32), rows=[7, 1, 7], height=10)
    assert to_string(ours) == str(embedding.weight.grad).replace("gradient=False", "gradient=True")


def test_many_selected_rows_are_summarised():
    many = SelectedRows(np.zeros((2000, 1)), rows=range(2000), height=2000)
    assert "rows=[0, 1, 2, ..., 1997, 1998, 1999],\n" in to_string(many)


def test_a_shard_shows_its_place_in_the_whole():
    shard = Shard(torch.tensor([[1, -2]]), offset=(3, 2), global_shape=(8, 4))
    assert to_string(shard) == (
        "Tensor(shape=[1, 2], dtype=int64, place=Place(cpu), stop_gradient=True, "
        "offset=[3, 2], global_shape=[8, 4],\n       [[ 1, -2]])"
    )
    assert to_dense_string(shard).startswith(
        "  - shape: [1, 2]\n  - offset: [3, 2]\n  - global_shape: [8, 4]\n"
    )


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([[0.2], [1234567]], "float32", "info[2]:[0.2 1.23457e+06]"),
        ([], "float64", "info[0]:[]"),
        (1.5, "bfloat16", "info[1]:[1.5]"),
        ([True, False], "bool", "info[2]:[1 0]"),
        ([2**62], "int64", "info[1]:[4611686018427387904]"),
        ([1.5 - 2j], "complex64", "info[1]:[real:1.5 imag:-2]"),
        ([72, -23], "int8", "info[2]:[H \xe9]"),
        ([105], "uint8", "info[1]:[i]"),
    ],
)
def test_print_var(values, dtype, expected):
    assert to_print_var_string(np.array(values, dtypes.to_numpy(dtype)), "info") == expected


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        (torch.complex32, [0, 0x3C, 0, 0xC0], "[(1.0-2.0j)])"),
        (torch.float8_e8m0fnu, [126, 128], "[0.5, 2. ])"),
        (torch.float4_e2m1fn_x2, [0x21], "[33])"),
    ],
)
def test_dtypes_that_paddle_lacks(dtype, data, expected):
    assert body(to_string(torch.tensor(data, dtype=torch.uint8).view(dtype), precision=1)) == expected


def test_four_bit_integers():
    assert body(to_string(np.array([-8, 7], dtypes.to_numpy("int4")))) == "[-8,  7])"


def test_options_hold_until_changed_and_a_call_overrides_them():
    third = np.array(1 / 3)
    with printing_with(tensorhold, precision=2):
        tensorhold.set_printoptions(linewidth=40)
        assert body(to_string(third, precision=4)) == "0.3333)"
        assert body(to_string(third)) == "0.33)"


@pytest.mark.parametrize(
    "bad",
    [{"precision": -1}, {"precision": 10**9}, {"edgeitems": 1.5}, {"sci_mode": 1}, {"width": 3}],
    ids=str,
)
def test_bad_options_are_refused(bad):
    with pytest.raises(InvalidDataError):
        to_string(np.zeros(1), **bad)


@pytest.mark.parametrize("value", [[np.zeros(1)], 3, np.array(["a"])], ids=["list", "int", "text"])
def test_only_tensors_are_printed(value):
    with pytest.raises(UnsupportedError, match="print"):
        to_string(value)


def test_a_summary_reads_only_the_edges_and_at_once():
    huge = live_source(np.broadcast_to(np.arange(10**4), (10**6, 10**6, 10**4)))
    reads = []

    class Watched(Source):
        chunks = None

        def read(self, wants):
            reads.append([want.box.size for want in wants])
            huge.read(wants)

    assert "[0   , 1   , 2   , ..., 9997, 9998, 9999]" in text.python_form(Watched(0, huge.tensors), 0)
    assert reads == [[27] * 8]


@pytest.mark.parametrize(
    "shape", [(10**9, 0), (2,) * 30, (7,) * 6 + (1,) * 26], ids=["empty", "wide", "deep"]
)
def test_too_many_items_are_refused(shape):
    with pytest.raises(InvalidDataError, match="too many items to print"):
        to_string(np.broadcast_to(np.uint8(0), shape))


def test_long_axes_that_show_nothing_cost_nothing():
    assert body(to_string(np.empty((0, 10**15)))) == "[])"
    assert to_dense_string(np.empty((10**15, 0))).endswith("data: []")


def test_the_highest_rank_prints():
    assert body(to_string(np.ones((1,) * 64))) == "[" * 64 + "1." + "]" * 64 + ")"


def test_too_many_characters_are_refused():
    with pytest.raises(InvalidDataError, match="too many characters to print"):
        to_string(np.broadcast_to(1e308, (6,) * 7))


@pytest.mark.paddle
def test_complex_and_real_dtypes_pair_as_in_paddle():
    for real in ("float32", "float64"):
        paired = paddle.complex(paddle.ones([1], real), paddle.ones([1], real)).dtype
        assert tensorhold.to_complex_dtype(np.dtype(real)) == dtypes.parse(paired)
        assert tensorhold.to_real_dtype(paired) == real
    for dtype in dtypes.WIDTHS:
        assert (tensorhold.to_complex_dtype(dtype) == dtype) == (dtype not in ("float32", "float64"))
        assert (tensorhold.to_real_dtype(dtype) == dtype) == (dtype not in ("complex64", "complex128"))
