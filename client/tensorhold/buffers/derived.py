"""A source that gives part of another, or its floats in another dtype. Nothing is read until it is."""

from collections.abc import Callable, Iterable, Iterator
from math import prod

import numpy as np

from tensorhold.buffers.host import HostBuffer
from tensorhold.buffers.sinks import CastSink, cast
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.slices import Index, Region, sliced
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import Chunk
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import key_of, tensor_indexes

Change = Callable[[TensorSpec], tuple[TensorSpec, Region | None]]
"""Gives the description of what a tensor becomes, and which part of it that is."""

_WINDOW_BYTES = 8 * BLOCK_BYTES


def narrowed(
    source: Source,
    tree: Node,
    dtype: str | None = None,
    index: Index | None = None,
    sequences: slice | None = None,
) -> Source:
    """The tensors of `tree`, a part of the source's, with each sliced and its floats cast."""
    whole = index is None and sequences is None
    if whole and dtype is None and tree is source.tree:
        return source

    def change(spec: TensorSpec) -> tuple[TensorSpec, Region | None]:
        spec, region = (spec, None) if whole else sliced(spec, index, sequences)
        return spec.replace(dtype=dtype) if dtype and spec.dtype in dtypes.FLOATS else spec, region

    return DerivedSource(source, tree, change)


def _bounds(positions: tuple[range, ...]) -> Box:
    corner = tuple(min(axis[0], axis[-1]) for axis in positions)
    return Box(corner, tuple(abs(axis[-1] - axis[0]) + 1 for axis in positions))


def _has_steps(positions: tuple[range, ...]) -> bool:
    return any(axis.step != 1 and len(axis) > 1 for axis in positions)


class DerivedSource(Source):
    """Tensors keep their indexes, so some may be in no part of the tree."""

    def __init__(self, base: Source, tree: Node, change: Change) -> None:
        tensors = list(base.tensors)
        super().__init__(tree, tensors, base.names)
        self._base = base
        self._regions: dict[int, Region | None] = {}
        changed: dict[int, tuple[TensorSpec, Region | None]] = {}
        for tensor in tensor_indexes(tree):
            alike = id(base.tensors[tensor])
            try:
                found = changed.get(alike) or changed.setdefault(alike, change(base.tensors[tensor]))
            except InvalidDataError as error:
                key = key_of(tree, tensor)
                raise type(error)(
                    f"cannot take that from {repr(key) if key else 'the tensor'}: {error}"
                ) from None
            tensors[tensor], self._regions[tensor] = found

    def read(self, wants: Iterable[Want]) -> None:
        direct, stepped = [], []
        for want in wants:
            stored, wanted = self._base.tensors[want.tensor].dtype, self.tensors[want.tensor].dtype
            sink = want.into if stored == wanted else CastSink(want.into, stored, wanted)
            if (region := self._regions[want.tensor]) is None:
                direct.append(Want(want.tensor, want.box, sink))
            elif _has_steps(positions := region.part(want.box)):
                stepped.append(want)
            elif all(positions):
                direct.append(Want(want.tensor, _bounds(positions), sink))
        self._base.read(direct)
        super().read(stepped)

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        stored, wanted = self._base.tensors[tensor].dtype, self.tensors[tensor].dtype
        region = self._regions[tensor]
        chunks = self._base.chunks(tensor, box) if region is None else self._taken(tensor, region.part(box))
        if stored == wanted:
            yield from chunks
            return
        for chunk in chunks:
            for start in range(0, len(chunk), BLOCK_BYTES):
                yield cast(memoryview(chunk)[start : start + BLOCK_BYTES], stored, wanted)

    def _taken(self, tensor: int, positions: tuple[range, ...]) -> Iterator[Chunk]:
        if not all(positions):
            return
        bounds, width = _bounds(positions), self._base.tensors[tensor].width
        if not _has_steps(positions):
            yield from self._base.chunks(tensor, bounds)
            return
        axis = next(axis for axis, taken in enumerate(positions) if len(taken) > 1)
        skipped = (abs(positions[axis].step) - 1) * prod(self._base.tensors[tensor].shape[axis + 1 :]) * width
        if bounds.size * width > _WINDOW_BYTES or skipped > BLOCK_BYTES:
            middle = len(positions[axis]) // 2
            for half in (positions[axis][:middle], positions[axis][middle:]):
                yield from self._taken(tensor, (*positions[:axis], half, *positions[axis + 1 :]))
            return
        window = np.empty(bounds.shape, dtypes.opaque(width))
        self._base.read([Want(tensor, bounds, HostBuffer(window.ravel().view(np.uint8).data))])
        yield window[tuple(slice(None, None, taken.step) for taken in positions)].tobytes()
