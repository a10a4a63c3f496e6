"""How far runs of numbers are from their counterparts."""

import numpy as np

from tensorhold.model import dtypes
from tensorhold.model.checksums import Integers
from tensorhold_server.analysis.elements import Array, count_runs, decode, over_runs, per_element, scale_for

CHANGE = np.dtype(
    [("bits", "<i8"), ("differing", "<i8"), ("nonfinite", "<i8")]
    + [(name, "<f8") for name in ("largest", "gap_size", "old_size")]
)
"""`bits` is zero only for the same bytes. A size is half a root mean square, which cannot overflow."""

Side = tuple[str, memoryview]
"""A dtype, and stored elements."""


def _peaks_and_sizes(values: Array, starts: Integers, counts: Integers) -> tuple[Array, Array]:
    magnitudes = np.abs(values)
    peaks = np.maximum.reduceat(magnitudes, starts)
    scales = scale_for(peaks)
    magnitudes /= over_runs(scales, starts, len(values))
    squares = np.add.reduceat(np.square(magnitudes, out=magnitudes), starts)
    return peaks, np.sqrt(squares / counts) / 2 * scales


@np.errstate(all="ignore")
def add_changes(totals: Array, before: Side, after: Side, starts: Integers, counts: Integers) -> Array:
    """Add to each row the change of one run, which is part of a tensor of so many elements."""
    if before[0] == after[0]:
        unit = dtypes.opaque(dtypes.WIDTHS[before[0]])
        totals["bits"] += count_runs(np.frombuffer(before[1], unit) != np.frombuffer(after[1], unit), starts)
    old, new, starts = decode(*before), decode(*after), starts * per_element(before[0])
    common, differing = np.result_type(old, new), old != new
    if common.kind in "iu":  # exactly, since float64 cannot tell large neighbours apart
        gaps = (np.maximum(old, new) - np.minimum(old, new)).view(f"u{common.itemsize}").astype(float)
        old = old.astype(float)
    else:
        usable = np.isfinite(old) & np.isfinite(new)
        old, new = (it.astype(np.result_type(common, float)) for it in (old, new))
        if not usable.all():
            differing &= ~(np.isnan(old) & np.isnan(new))
            totals["nonfinite"] += count_runs(differing & ~usable, starts)
            old[~usable] = new[~usable] = 0
        gaps = new - old
    peaks, gap_sizes = _peaks_and_sizes(gaps, starts, counts)
    if np.isinf(peaks).any():
        gap_sizes = 2 * _peaks_and_sizes(new / 2 - old / 2, starts, counts)[1]
    totals["differing"] += count_runs(differing, starts)
    totals["largest"] = np.maximum(totals["largest"], peaks)
    totals["gap_size"] = np.hypot(totals["gap_size"], gap_sizes)
    totals["old_size"] = np.hypot(totals["old_size"], _peaks_and_sizes(old, starts, counts)[1])
    return totals


@np.errstate(all="ignore")
def relative_changes(totals: Array) -> Array:
    """The norm of each change over that of the old tensor. A change from all zeros is infinite."""
    return np.where(totals["gap_size"] > 0, totals["gap_size"] / totals["old_size"], 0.0)
