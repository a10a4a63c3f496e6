"""Statistics and differences as plain NumPy works them out: in float64, or wider for 64-bit elements."""

import numpy as np
import pytest

from tensorhold.model import dtypes
from tests.checks import random_array

NUMPY_DTYPES = [name for name in dtypes.WIDTHS if name not in ("complex32", "float4_e2m1fn_x2")]


def any_values(dtype, shape, seed=0):
    array = random_array(dtype, shape, seed)
    if dtype.endswith(("int4", "e2m1fn")):
        array.view(np.uint8)[...] &= 15
    return array


def _widened(array):
    is_complex = array.dtype.kind == "c"
    if array.itemsize == 8 * (1 + is_complex):
        return array.astype(np.clongdouble if is_complex else np.longdouble).ravel()
    return array.astype(np.complex128 if is_complex else np.float64).ravel()


def _near(value, scale=0):
    return pytest.approx(float(value), rel=1e-9, abs=float(scale * 1e-12))


@np.errstate(all="ignore")
def assert_stats(found, array):
    values = _widened(array)
    nans = np.isnan(values)
    values = np.abs(values) if array.dtype.kind == "c" else values
    finite = values[np.isfinite(values.astype(float))]
    assert (found.count, found.nans, found.zeros) == (array.size, nans.sum(), (values == 0).sum())
    assert found.infinities == array.size - finite.size - nans.sum()
    figures = (found.min, found.max, found.mean, found.std, found.norm)
    if not finite.size:
        assert figures == (None,) * 5
        return
    low, high = finite.min(), finite.max()
    if array.dtype.kind == "c":
        assert figures[:2] == (_near(low), _near(high))
    else:
        assert figures[:2] == (low, high)
    # From the least, so that the reference itself loses nothing to a large mean.
    std = (finite - low).std() if high - low < abs(low) else finite.std()
    assert figures[2:] == (_near(finite.mean(), std), _near(std), _near(np.sqrt(np.square(finite).sum())))
    if found.histogram:
        edges = found.histogram.edges
        assert (edges[0], edges[-1]) == (float(found.min), float(found.max))
        assert sum(found.histogram.counts) == finite.size
        if array.dtype.kind != "c":
            assert found.histogram.counts == np.histogram(finite.astype(float), edges)[0].tolist()


@np.errstate(all="ignore")
def assert_change(found, before, after):
    old, new = _widened(before), _widened(after)
    differing = (old != new) & ~(np.isnan(old) & np.isnan(new))
    usable = np.isfinite(old) & np.isfinite(new)
    assert (found.differing, found.nonfinite) == (differing.sum(), (differing & ~usable).sum())
    gaps = np.abs(new[usable] - old[usable])
    assert found.largest == _near(gaps.max(initial=0))
    relative = np.sqrt(np.square(gaps).sum() / np.square(np.abs(old[usable])).sum()) if gaps.any() else 0
    assert found.relative == _near(relative)
