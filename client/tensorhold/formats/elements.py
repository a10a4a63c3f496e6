"""A tensor's elements as numbers that Python can format."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.host import HostBuffer
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import Chunk, scratch


def numbers(data: Chunk, dtype: str) -> NDArray[Any]:
    """Stored bytes as a flat array of one of NumPy's own dtypes, with the same values."""
    if dtype == "float4_e2m1fn_x2":  # two numbers in an element: show the byte
        return np.frombuffer(data, np.uint8)
    if dtype == "complex32":
        return numbers(data, "float16").view(np.complex128)
    values = np.frombuffer(data, dtypes.to_numpy(dtype))
    if "float" in dtype:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(np.float64)
    return values.astype(np.int8) if dtype in ("int4", "uint4") else values


def gather(source: Source, tensor: int, picks: Sequence[Sequence[range]]) -> NDArray[Any]:
    """The elements at these ranges of each axis, in one read of nothing else."""
    spec = source.tensors[tensor]
    shape = [sum(map(len, ranges)) for ranges in picks]
    if 0 in shape:
        return numbers(b"", spec.dtype)
    # Each range of an axis, with the place where it starts in the result.
    axes = [zip(ranges, itertools.accumulate(map(len, ranges), initial=0), strict=False) for ranges in picks]
    wants, targets = [], []
    for corner in itertools.product(*axes):
        box = Box(tuple(span.start for span, _ in corner), tuple(len(span) for span, _ in corner))
        part = scratch(box.size * spec.width)
        wants.append(Want(tensor, box, HostBuffer(part)))
        targets.append((Box(tuple(start for _, start in corner), box.shape), part))
    source.read(wants)
    gathered = np.empty(shape, dtypes.opaque(spec.width))
    for box, part in targets:
        gathered[box.index] = np.ndarray(box.shape, gathered.dtype, part)
    return numbers(gathered.tobytes(), spec.dtype)
