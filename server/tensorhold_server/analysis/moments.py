"""Summaries of runs of numbers, which can be merged, and neither overflow nor cancel.

The mean is kept as its distance from a pivot: the number nearest to zero between the least and the greatest.
Subtracting that cannot overflow, is exact for integers, and removes a mean that dwarfs the spread. The spread
is kept as the standard deviation, which is finite whenever the numbers are.
"""

import functools
import math
from typing import Any

import numpy as np

from tensorhold.model.checksums import Integers
from tensorhold_server.analysis.elements import (
    Array,
    count_runs,
    over_runs,
    per_element,
    reals,
    reals_in_any_order,
    scale_for,
    sum_runs,
)

_COUNTS = ("finite", "nans", "infinities", "zeros")


@functools.cache
def row_type(dtype: str) -> np.dtype[Any]:
    """All have one size, so an array of rows for several dtypes can be viewed as each. Zeros mean no data."""
    extreme = "<u8" if dtype == "uint64" else "<i8" if "int" in dtype or dtype == "bool" else "<f8"
    counts = [(name, "<i8") for name in _COUNTS]
    return np.dtype([*counts, ("min", extreme), ("max", extreme), ("lean", "<f8"), ("std", "<f8")])


def _pivots(rows: Array) -> Array:
    pivots: Array = np.minimum(np.maximum(rows["min"], 0), rows["max"])
    return pivots


@np.errstate(all="ignore")
def measure(dtype: str, data: memoryview, starts: Integers) -> Array:
    """A row for each run of stored elements."""
    values = (reals_in_any_order if len(starts) == 1 else reals)(dtype, data)
    starts = starts * per_element(dtype)
    rows, length = np.zeros(len(starts), row_type(dtype)), len(values)
    finite = sizes = np.concatenate([starts[1:], [length]]) - starts
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    rows["zeros"], usable = count_runs(values == 0, starts), None
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        usable = np.isfinite(values)
        finite, rows["nans"] = count_runs(usable, starts), count_runs(np.isnan(values), starts)
        rows["infinities"] = sizes - finite - rows["nans"]
        values = np.where(usable, values, np.nan)
        low, high = (np.nan_to_num(it.reduceat(values, starts)) for it in (np.fmin, np.fmax))
    rows["finite"], rows["min"], rows["max"] = finite, low, high
    pivots = _pivots(rows)
    scales: Any = 1.0
    if values.itemsize == 8:
        scales = scale_for(np.maximum(*(np.abs((it - pivots).astype(float)) for it in (low, high))))
        gaps = (values - over_runs(pivots, starts, length)).astype(float, copy=False)
        gaps /= over_runs(scales, starts, length)
    else:  # float64 has room to spare for their squares
        gaps = values.astype(float)
        if pivots.any():
            gaps -= over_runs(pivots, starts, length)
    if usable is not None:
        gaps[~usable] = 0
    divisors = np.maximum(finite, 1)
    means = sum_runs(gaps, starts) / divisors
    squares = sum_runs(gaps, starts, squared=True) / divisors
    rows["lean"], rows["std"] = means * scales, np.sqrt(np.maximum(squares - means**2, 0)) * scales
    return rows


@np.errstate(all="ignore")
def merge(groups: Integers, rows: Array) -> tuple[Integers, Array]:
    """The distinct groups in order, and for each one row that stands for all of its rows."""
    order = np.argsort(groups, kind="stable")
    groups, rows = groups[order], rows[order]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    if len(starts) == len(rows):
        return groups, rows

    def each(values: Array) -> Array:
        return over_runs(values, starts, len(rows))

    merged, counted = np.zeros(len(starts), rows.dtype), rows["finite"] > 0
    for name in _COUNTS:
        merged[name] = np.add.reduceat(rows[name], starts)
    for name, pick, neutral in (
        ("min", np.minimum, rows["min"].max()),
        ("max", np.maximum, rows["max"].min()),
    ):
        extremes = pick.reduceat(np.where(counted, rows[name], neutral), starts)
        merged[name] = np.where(merged["finite"], extremes, 0)
    leans = np.where(counted, (_pivots(rows) - each(_pivots(merged))).astype(float) + rows["lean"], 0)
    scales = scale_for(np.maximum.reduceat(np.maximum(np.abs(leans), rows["std"]), starts))
    leans, stds = leans / each(scales), rows["std"] / each(scales)
    weights = rows["finite"] / each(np.maximum(merged["finite"], 1))
    means = np.add.reduceat(weights * leans, starts)
    variances = np.add.reduceat(weights * (stds**2 + (leans - each(means)) ** 2), starts)
    merged["lean"], merged["std"] = means * scales, np.sqrt(variances) * scales
    return groups[starts], merged


def figures(row: tuple[Any, ...]) -> dict[str, Any]:
    """A row as the numbers that users see."""
    finite, nans, infinities, zeros, low, high, lean, std = row
    mean = min(max(low, 0), high) + lean
    found = {
        "min": low,
        "max": high,
        "mean": mean,
        "std": std,
        "norm": math.sqrt(finite) * math.hypot(mean, std),
    }
    counts = {"count": finite + nans + infinities, "nans": nans, "infinities": infinities, "zeros": zeros}
    return counts | (found if finite else dict.fromkeys(found))
