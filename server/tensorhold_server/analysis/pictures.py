"""Histograms and heat maps, built up a part of a tensor at a time."""

import itertools
from math import prod

import numpy as np

from tensorhold.model.boxes import Shape, cover
from tensorhold_server.analysis.elements import Array

_CELL = np.dtype([(name, "<f8") for name in ("sum", "min", "max")] + [("nans", "<i8"), ("infinities", "<i8")])


def bin_edges(low: float, high: float, bins: int) -> Array:
    """Equal bins, or a single one for a constant."""
    # In halves, because the range itself may overflow.
    edges: Array = np.clip(np.linspace(low / 2, high / 2, (bins if low < high else 1) + 1) * 2, low, high)
    edges[0], edges[-1] = low, high
    return edges


@np.errstate(all="ignore")
def bin_counts(values: Array, edges: Array) -> Array:
    return np.histogram(values.astype(float), edges)[0]


class Grid:
    """A tensor as a matrix, cut into cells. Rows are its first axis longer than 1; a vector is one row."""

    def __init__(self, shape: Shape, numbers_per_element: int, most: int) -> None:
        first, *rest = [length for length in shape if length != 1] or [1]
        height, width = (first, prod(rest)) if rest else (1, first)
        self.shape = (height, width * numbers_per_element) if height * width else (0, 0)
        self.row_edges, self.column_edges = (
            np.array([length * at // max(min(length, most), 1) for at in range(min(length, most) + 1)])
            for length in self.shape
        )
        self._sizes = np.outer(np.diff(self.row_edges), np.diff(self.column_edges))
        self._scale = 2.0 ** int(self._sizes.max(initial=0)).bit_length()
        """Sums are of values divided by this, so that none overflows."""
        self.cells = np.zeros(self._sizes.shape, _CELL)
        self.cells["min"] = self.cells["max"] = np.nan

    @np.errstate(all="ignore")
    def add(self, offset: int, values: Array) -> None:
        """Take numbers that follow each other in row-major order."""
        for box in cover(self.shape, offset, offset + len(values)):
            block, values = values[: box.size].reshape(box.shape).astype(float), values[box.size :]
            (top, bottom), (left, right) = box.spans
            (row, row_starts), (column, starts) = (
                _cut(self.row_edges, top, bottom),
                _cut(self.column_edges, left, right),
            )
            for at, (start, stop) in enumerate(itertools.pairwise([*row_starts, bottom - top]), row):
                self._add_band(self.cells[at, column : column + len(starts)], block[start:stop], starts)

    def _add_band(self, cells: Array, band: Array, starts: Array) -> None:
        summed = band / self._scale
        if not (usable := np.isfinite(band)).all():
            cells["nans"] += np.add.reduceat(np.isnan(band).sum(0), starts)
            cells["infinities"] += np.add.reduceat(np.isinf(band).sum(0), starts)
            band[~usable], summed[~usable] = np.nan, 0
        cells["sum"] += np.add.reduceat(summed.sum(0), starts)
        for name, pick in (("min", np.fmin), ("max", np.fmax)):
            cells[name] = pick(cells[name], pick.reduceat(pick.reduce(band), starts))

    @np.errstate(all="ignore")
    def layers(self) -> dict[str, Array]:
        """Each figure for all cells, with None where a cell has no finite number."""
        cells = self.cells
        finite = self._sizes - cells["nans"] - cells["infinities"]
        found = {"mean": cells["sum"] / finite * self._scale, "min": cells["min"], "max": cells["max"]}
        nothing = np.array(None)
        return {name: np.where(finite > 0, layer, nothing) for name, layer in found.items()} | {
            name: cells[name] for name in ("nans", "infinities")
        }


def _cut(edges: Array, start: int, stop: int) -> tuple[int, Array]:
    """The first cell that a span touches, and where in the span each of its cells starts."""
    first = int(np.searchsorted(edges, start, "right")) - 1
    return first, np.maximum(edges[first : np.searchsorted(edges, stop)] - start, 0)
