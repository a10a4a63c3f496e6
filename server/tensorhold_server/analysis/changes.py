"""How far runs of numbers are from their counterparts."""

from typing import Any

import numpy as np

from tensorhold.model import dtypes
from tensorhold.model.checksums import Integers
from tensorhold_server.analysis.elements import (
    Array,
    count_runs,
    decode,
    over_runs,
    per_element,
    scale_for,
    sum_runs,
)

CHANGE = np.dtype(
    [("bits", "<i8"), ("differing", "<i8"), ("nonfinite", "<i8")]
    + [(name, "<f8") for name in ("largest", "gap_size", "old_size")]
)
"""`bits` is zero only for the same bytes. A size is half a root mean square, which cannot overflow."""

Side = tuple[str, memoryview]
"""A dtype, and stored elements."""


def _peaks(values: Array, starts: Integers) -> Array:
    peaks: Array = np.maximum.reduceat(np.abs(values), starts)
    return peaks


def _sizes(values: Array, starts: Integers, counts: Integers, needs_scale: bool) -> Array:
    """It spoils the values."""
    if values.dtype.kind == "c":  # a magnitude may overflow where the parts do not
        values, starts = values.view(values.real.dtype), starts * 2
    scales: Any = 1.0
    if needs_scale:
        scales = scale_for(_peaks(values, starts))
        values /= over_runs(scales, starts, len(values))
    sizes: Array = np.sqrt(sum_runs(values, starts, squared=True) / counts) / 2 * scales
    return sizes


@np.errstate(all="ignore")
def add_changes(totals: Array, before: Side, after: Side, starts: Integers, counts: Integers) -> Array:
    """Add to each row the change of one run, which is part of a tensor of so many elements."""
    if before[0] == after[0]:
        unit = dtypes.opaque(dtypes.WIDTHS[before[0]])
        totals["bits"] += count_runs(np.frombuffer(before[1], unit) != np.frombuffer(after[1], unit), starts)
    old, new, starts = decode(*before), decode(*after), starts * per_element(before[0])
    common = np.result_type(old, new)
    # Float64 has room to spare for the squares of anything else.
    needs_scale = common in (np.float64, np.complex128)
    if common.kind in "iu":  # exactly, since float64 cannot tell large neighbours apart
        differing = old != new
        gaps = (np.maximum(old, new) - np.minimum(old, new)).view(f"u{common.itemsize}").astype(float)
        old = old.astype(float)
    else:
        usable = np.isfinite(old) & np.isfinite(new)
        has_long_integers = any(it.dtype in (np.int64, np.uint64) for it in (old, new))
        wide = np.result_type(common, np.longdouble if has_long_integers else float)
        old, new = old.astype(wide), new.astype(wide)
        differing = old != new
        if not usable.all():
            differing &= ~(np.isnan(old) & np.isnan(new))
            totals["nonfinite"] += count_runs(differing & ~usable, starts)
            old[~usable] = new[~usable] = 0
        gaps = new - old
    if np.isinf(peaks := _peaks(gaps, starts)).any():
        gap_sizes = 2 * _sizes(new / 2 - old / 2, starts, counts, needs_scale)
    else:
        gap_sizes = _sizes(gaps, starts, counts, needs_scale)
    totals["differing"] += count_runs(differing, starts)
    totals["largest"] = np.maximum(totals["largest"], peaks)
    totals["gap_size"] = np.hypot(totals["gap_size"], gap_sizes)
    totals["old_size"] = np.hypot(totals["old_size"], _sizes(old, starts, counts, needs_scale))
    return totals


@np.errstate(all="ignore")
def relative_changes(totals: Array) -> Array:
    """The norm of each change over that of the old tensor. A change from all zeros is infinite."""
    changes: Array = np.where(totals["gap_size"] > 0, totals["gap_size"] / totals["old_size"], 0.0)
    return changes
