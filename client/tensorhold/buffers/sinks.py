"""Sinks that change bytes on their way to another sink."""

import numpy as np

from tensorhold.buffers.boxed import boxes_in
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, cover, runs
from tensorhold.model.source import Sink


class CastSink:
    """Takes elements of one float dtype and passes them on as another, rounded to nearest."""

    view = None

    def __init__(self, target: Sink, stored: str, wanted: str) -> None:
        self._target = target
        self._stored, self._wanted = dtypes.to_numpy(stored), dtypes.to_numpy(wanted)

    def copy_in(self, offset: int, data: memoryview) -> None:
        values = np.frombuffer(data, self._stored)
        with np.errstate(all="ignore"):
            # Not every pair of narrow floats has a cast, and float32 holds all of them exactly.
            if self._stored.itemsize < 4:
                values = values.astype(np.float32)
            cast = values.astype(self._wanted, copy=False)
        self._target.copy_in(offset // self._stored.itemsize * cast.itemsize, cast.view(np.uint8).data)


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
