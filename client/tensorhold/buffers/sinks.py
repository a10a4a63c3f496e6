"""Sinks that change bytes on their way to another sink."""

import numpy as np

from tensorhold.buffers.boxed import boxes_in
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, cover, runs
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Sink


def cast(data: memoryview, stored: str, wanted: str) -> memoryview:
    """Elements of one float dtype as another, rounded to nearest."""
    values = np.frombuffer(data, dtypes.to_numpy(stored))
    with np.errstate(all="ignore"):
        # Not every pair of narrow floats has a cast, and float32 holds all of them exactly.
        if values.itemsize < 4:
            values = values.astype(np.float32)
        return values.astype(dtypes.to_numpy(wanted), copy=False).view(np.uint8).data


class CastSink:
    view = None

    def __init__(self, target: Sink, stored: str, wanted: str) -> None:
        self._target = target
        self._stored, self._wanted = stored, wanted

    def copy_in(self, offset: int, data: memoryview) -> None:
        for start in range(0, len(data), BLOCK_BYTES):
            place = (offset + start) // dtypes.WIDTHS[self._stored] * dtypes.WIDTHS[self._wanted]
            self._target.copy_in(place, cast(data[start : start + BLOCK_BYTES], self._stored, self._wanted))


class CropSink:
    """Takes the bytes of one box of a tensor, and passes on what lies in another box."""

    view = None

    def __init__(self, target: Sink, given: Box, wanted: Box, width: int) -> None:
        self._target = target
        self._shape = given.shape
        self._wanted = wanted.within(given)
        self._width = width

    def needs(self, start: int, stop: int) -> bool:
        boxes = cover(self._shape, start // self._width, stop // self._width)
        return any(box.overlap(self._wanted) for box in boxes)

    def copy_in(self, offset: int, data: memoryview) -> None:
        element = dtypes.opaque(self._width)
        for box, part in boxes_in(self._shape, self._width, offset, data):
            if (shared := box.overlap(self._wanted)) is None:
                continue
            values = np.ndarray(box.shape, element, part)[shared.within(box).index]
            placed = shared.within(self._wanted)
            if (view := self._target.view) is not None:
                np.ndarray(self._wanted.shape, element, view)[placed.index] = values
                continue
            flat, used = values.ravel().view(np.uint8).data, 0
            for start, length in runs(placed, self._wanted.shape):
                self._target.copy_in(start * self._width, flat[used : used + length * self._width])
                used += length * self._width
