"""Turn a column-major file into a row-major one, in memory that does not depend on its size."""

import itertools
import os
from collections.abc import Iterator
from math import prod
from typing import IO

import numpy as np

from tensorhold.buffers.host import StridedBuffer
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, Shape, runs
from tensorhold.model.limits import MIB
from tensorhold.model.streams import scratch
from tensorhold.model.tensors import TensorSpec

TILE_BYTES = 8 * MIB


def _tile_shape(shape: Shape, most: int) -> list[int]:
    """It grows from the first axis and the last in turn, so that its runs are long in both files."""
    tile = [1] * len(shape)
    for axes in itertools.cycle((range(len(shape)), range(len(shape))[::-1])):
        axis = next((axis for axis in axes if tile[axis] < shape[axis]), None)
        if axis is None or 2 * prod(tile) > most:
            break
        tile[axis] = min(2 * tile[axis], shape[axis])
    return tile


def _runs_in(box: Box, shape: Shape, width: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
    for number, (first, length) in enumerate(runs(box, shape)):
        yield first * width, data[number * length * width : (number + 1) * length * width]


def transpose(source: IO[bytes], target: IO[bytes], spec: TensorSpec) -> None:
    """`source` has all the elements, and nothing else."""
    shape, width = spec.shape, spec.width
    tile = _tile_shape(shape, TILE_BYTES // width)
    columns, rows = scratch(prod(tile) * width), scratch(prod(tile) * width)
    for corner in itertools.product(*map(range, [0] * len(shape), shape, tile)):
        box = Box(corner, tuple(min(tile[axis], shape[axis] - at) for axis, at in enumerate(corner)))
        for position, run in _runs_in(Box(corner[::-1], box.shape[::-1]), shape[::-1], width, columns):
            os.preadv(source.fileno(), [run], position)
        elements = np.ndarray(box.shape, dtypes.opaque(width), columns, order="F")
        StridedBuffer(elements).read_box(Box.whole(box.shape), rows)
        for position, run in _runs_in(box, shape, width, rows):
            target.seek(position)
            target.write(run)
    target.flush()
