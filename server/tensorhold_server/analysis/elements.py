"""Stored bytes as numbers that NumPy can work on, and runs of them that are treated at once.

Many small tensors lie back to back in one array, and `starts` says where each run begins. No run is empty.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhold.model import dtypes
from tensorhold.model.checksums import Integers

Array = NDArray[Any]

CHUNK_ELEMENTS = 1 << 17
"""As float64 so many stay in the cache, and still outweigh the cost of NumPy's calls."""
DTYPES = list(dtypes.WIDTHS)
_PAIRED = "float4_e2m1fn_x2"
_ONES = np.ones(1024)
"""Dot products are several times faster than sums. So short, they round little and BLAS uses one thread."""


def per_element(dtype: str) -> int:
    """How many numbers one stored element holds."""
    return 2 if dtype == _PAIRED else 1


@functools.cache
@np.errstate(all="ignore")
def _byte_values(dtype: str) -> Array:
    codes = np.arange(256, dtype=np.uint8).view(dtypes.to_numpy(dtype))
    return codes.astype(np.int8 if "int" in dtype else np.float32)


def decode(dtype: str, data: memoryview) -> Array:
    """The exact values, as integers, or floats or complex numbers with at least 32 bits a part."""
    values: Array
    if dtype == "bfloat16":  # thrice as fast as a cast
        values = np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32).view(np.float32)
    elif dtype == "complex32":
        values = np.frombuffer(data, "<f2").astype(np.float32).view(np.complex64)
    elif dtype == "bool":
        values = (np.frombuffer(data, np.uint8) != 0).view(np.uint8)
    elif dtype == _PAIRED:
        codes = np.frombuffer(data, np.uint8)
        values = decode("float4_e2m1fn", np.stack([codes & 15, codes >> 4], 1).ravel().data)
    elif dtype not in dtypes.NUMPY_OWN:  # all have one byte, and a table is many times faster than a cast
        values = _byte_values(dtype).take(np.frombuffer(data, np.uint8))
    elif dtype == "float16":
        values = np.frombuffer(data, "<f2").astype(np.float32)
    else:
        values = np.frombuffer(data, dtypes.to_numpy(dtype))
    return values


def reals(dtype: str, data: memoryview) -> Array:
    """As `decode`, with magnitudes for complex numbers."""
    with np.errstate(all="ignore"):
        values = decode(dtype, data)
        if values.dtype.kind != "c":
            return values
        # The magnitude of NaN beside infinity would be infinity.
        return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128, copy=False)))


def reals_in_any_order(dtype: str, data: memoryview) -> Array:
    """Bfloat16 is widened twice as fast in pairs, with the even elements before the odd ones."""
    if dtype != "bfloat16" or len(data) % 4:
        return reals(dtype, data)
    pairs = np.frombuffer(data, "<u4")
    halves = np.empty((2, len(pairs)), np.uint32)
    np.left_shift(pairs, 16, out=halves[0])
    np.bitwise_and(pairs, 0xFFFF_0000, out=halves[1])
    return halves.ravel().view(np.float32)


def count_runs(mask: Array, starts: Integers) -> Array:
    total = np.count_nonzero(mask)
    if len(starts) == 1 or not total:
        return np.full(len(starts), total)
    return np.add.reduceat(mask, starts, dtype=np.int64)


def sum_runs(values: Array, starts: Integers, *, squared: bool = False) -> Array:
    """The sum of each run, or of its squares. Squaring may spoil the values."""
    if len(starts) > 1 or len(values) % len(_ONES):
        return np.add.reduceat(np.square(values, out=values) if squared else values, starts)
    rows = values.reshape(-1, 1, len(_ONES))
    products = rows @ (rows.transpose(0, 2, 1) if squared else _ONES[:, None])
    total: Array = products.ravel().sum(keepdims=True)
    return total


def over_runs(values: Array, starts: Integers, length: int) -> Array:
    """A value for each run, spread so that it broadcasts against the runs' elements."""
    return values if len(starts) == 1 else np.repeat(values, np.diff(starts, append=length))


def scale_for(peaks: Array) -> Array:
    """Powers of two, by which division is exact, that bring these magnitudes to between 1 and 2."""
    scales: Array = np.ldexp(0.5, np.frexp(peaks)[1])
    return scales
