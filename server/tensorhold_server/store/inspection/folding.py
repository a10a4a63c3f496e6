"""A pass over the elements of some tensors, or of pairs of them, that any server can carry on with."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorhold.buffers.host import HostBuffer
from tensorhold.model.boxes import cover
from tensorhold.model.checksums import Integers, digest
from tensorhold.model.dtypes import WIDTHS
from tensorhold.model.limits import MIB
from tensorhold.model.manifest import to_column
from tensorhold.model.source import Want
from tensorhold.model.streams import scratch
from tensorhold_server.analysis.elements import CHUNK_ELEMENTS, DTYPES, Array
from tensorhold_server.catalog import analyses, clock
from tensorhold_server.store.inspection.turns import Turn
from tensorhold_server.store.inspection.views import View

_WINDOW_BYTES = 16 * MIB
_WINDOW_TENSORS = 4096
_WORTH_KEEPING_SECONDS = 0.02
_WIDTHS = np.array([WIDTHS[dtype] for dtype in DTYPES])


class Chunk(NamedTuple):
    """A run of elements from each of some tensors."""

    items: Integers
    """The tensors, as positions in the list that was given."""
    counts: Integers
    """How many elements each has in all."""
    starts: Integers
    offset: int
    """Where in its tensor the first run starts. The others start with theirs."""
    sides: list[tuple[str, memoryview]]
    """The dtype and the bytes in each version."""


class Fold:
    """The tensors lie end to end, sorted by dtype, so that one number says how far the pass has come."""

    def __init__(self, job: str, sides: Sequence[tuple[View, Integers]]) -> None:
        """The lists of tensors must agree in their shapes."""
        self._parts = sides[0][0].parts
        told = (view.record.id.encode() + to_column(tensors) for view, tensors in sides)
        self._id = digest(job.encode() + b"".join(told)).hex()
        view, tensors = sides[0]
        counts = view.manifest.tensor_sizes[tensors] // _WIDTHS[view.codes[tensors]]
        kinds = np.ravel_multi_index([view.codes[it] for view, it in sides], [len(DTYPES)] * len(sides))
        order = np.argsort(kinds, kind="stable")
        self._items = order[counts[order] > 0]
        self._kinds, self._counts = kinds[self._items], counts[self._items]
        self._bounds = np.concatenate([[0], self._counts.cumsum()])
        self._sides = [(view, tensors[self._items]) for view, tensors in sides]

    def run(self, totals: Array, add: Callable[[Chunk], None], turn: Turn) -> float | None:
        """Have `add` build up the totals. Returns the share that is done, if the turn ends first."""
        position, end = self._restore(totals), int(self._bounds[-1])
        if position < end and turn.take():
            # Whoever had the turn before may have been at the same work.
            position, began = self._restore(totals), time.monotonic()
            while position < end:
                turn.pace()
                stop = self._window_stop(position)
                for chunk in self._chunks(position, stop):
                    add(chunk)
                position = stop
                if not turn.take():
                    break
            if position < end or time.monotonic() - began > _WORTH_KEEPING_SECONDS:
                with self._parts.catalog.writing() as db:
                    analyses.advance(db, self._id, position, totals.tobytes(), clock.now())
        return position / end if position < end else None

    def _restore(self, totals: Array) -> int:
        with self._parts.catalog.reading() as db:
            if (kept := analyses.progress(db, self._id)) is None:
                return 0
        totals[...] = np.frombuffer(kept[1], totals.dtype).reshape(totals.shape)
        return kept[0]

    def _touched(self, start: int, stop: int) -> slice:
        return slice(
            int(np.searchsorted(self._bounds, start, "right")) - 1, int(np.searchsorted(self._bounds, stop))
        )

    def _window_stop(self, start: int) -> int:
        first = self._touched(start, start).start
        last = min(int(np.searchsorted(self._kinds, self._kinds[first], "right")), first + _WINDOW_TENSORS)
        width = max(_WIDTHS[view.codes[tensors[first]]] for view, tensors in self._sides)
        return int(min(start + _WINDOW_BYTES // width, self._bounds[last]))

    def _chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        window = [self._read(view, tensors, start, stop) for view, tensors in self._sides]
        for low in range(start, stop, CHUNK_ELEMENTS):
            high = min(low + CHUNK_ELEMENTS, stop)
            touched = self._touched(low, high)
            starts = self._bounds[touched] - low
            sides = [
                (it, data[(low - start) * WIDTHS[it] : (high - start) * WIDTHS[it]]) for it, data in window
            ]
            yield Chunk(
                self._items[touched], self._counts[touched], np.maximum(starts, 0), -int(starts[0]), sides
            )

    def _read(self, view: View, tensors: Integers, start: int, stop: int) -> tuple[str, memoryview]:
        touched = self._touched(start, stop)
        dtype = DTYPES[view.codes[tensors[touched.start]]]
        data = rest = scratch((stop - start) * WIDTHS[dtype])
        wants = []
        columns = (tensors[touched], self._bounds[touched], self._counts[touched])
        for tensor, first, count in zip(*(column.tolist() for column in columns), strict=True):
            spec, low, high = view.manifest.tensors[tensor], max(start - first, 0), min(stop - first, count)
            for box in [None] if high - low == count else cover(spec.shape, low, high):
                size = spec.size_of(box)
                wants.append(Want(tensor, box, HostBuffer(rest[:size])))
                rest = rest[size:]
        view.source.read(wants)
        return dtype, data
