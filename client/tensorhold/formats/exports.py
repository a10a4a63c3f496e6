"""What a format's writer makes, and the refusal of an export that would lose something."""

import bisect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

from tensorhold.buffers.derived import DerivedSource
from tensorhold.buffers.host import HostBuffer
from tensorhold.model import dtypes
from tensorhold.model.boxes import cover
from tensorhold.model.errors import UnsupportedError, some
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import Chunk, scratch
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import SKIPPED, children
from tensorhold.model.tree.walk import leaves

_WINDOW_BYTES = 8 * BLOCK_BYTES

Part = bytes | int
"""Bytes as they are, or the elements of the tensor with this index."""


class Export:
    """A file of known size, any range of which can be made without the rest."""

    def __init__(self, source: Source, parts: Sequence[Part]) -> None:
        self._source = source
        self._parts = parts
        sizes = (source.tensors[part].nbytes if isinstance(part, int) else len(part) for part in parts)
        self._bounds = [0, *itertools.accumulate(sizes)]
        self.size = self._bounds[-1]

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[Chunk, None, None]:
        stop, bounds = self.size if stop is None else stop, self._bounds
        window = scratch(min(stop - start, _WINDOW_BYTES))
        while start < stop:
            first = bisect.bisect_right(bounds, start) - 1
            last = bisect.bisect_right(bounds, min(stop, start + _WINDOW_BYTES)) - 1
            if start == bounds[first] and last - first > 2:
                yield self._gathered(first, last, window)
                start = bounds[last]
            else:
                end = min(stop, bounds[first + 1])
                yield from self._range_of(self._parts[first], start - bounds[first], end - bounds[first])
                start = end

    def _gathered(self, first: int, last: int, window: memoryview) -> memoryview:
        """Several whole parts with one read, which costs far less than a read each."""
        wants, base = [], self._bounds[first]
        for at in range(first, last):
            part, place = self._parts[at], window[self._bounds[at] - base : self._bounds[at + 1] - base]
            if isinstance(part, int):
                wants.append(Want(part, None, HostBuffer(place)))
            else:
                place[:] = part
        self._source.read(wants)
        return window[: self._bounds[last] - base]

    def _range_of(self, part: Part, start: int, stop: int) -> Iterator[Chunk]:
        if not isinstance(part, int):
            yield part[start:stop]
            return
        spec = self._source.tensors[part]
        if stop - start == spec.nbytes:
            yield from self._source.chunks(part)
            return
        position = start - start % spec.width
        for box in cover(spec.shape, start // spec.width, -(-stop // spec.width)):
            for chunk in self._source.chunks(part, box):
                yield chunk[max(start - position, 0) : stop - position]
                position += len(chunk)


def refuse_losses(format_name: str, losses: dict[str, list[str]], lossy: bool) -> None:
    """`losses` has the keys at which each kind of thing would be lost."""
    found = [what if keys == [""] else f"{what} at {some(keys)}" for what, keys in losses.items() if keys]
    if found and not lossy:
        raise UnsupportedError(
            f"{format_name} cannot hold {'; '.join(found)}. Choose another format, or set lossy to go without"
        )


def exportable(
    source: Source, format_name: str, holds: Callable[[TensorSpec], bool], lossy: bool, *, lod: bool = False
) -> tuple[Source, list[tuple[str, int]]]:
    """The tensors that go into a format that has only tensors, by key.

    If `lossy`, floats that it lacks become float32, and all else that it lacks is left out.
    """
    keyed: list[tuple[str, int]] = []
    losses: dict[str, list[str]] = {}

    def widened(spec: TensorSpec) -> TensorSpec:
        return spec.replace(dtype="float32") if spec.dtype in dtypes.FLOATS and not holds(spec) else spec

    for key, leaf in leaves(source.tree):
        if type(leaf) is not int:
            # An empty dict at the top is an empty file, and nothing is lost.
            if leaf is not SKIPPED and not (leaf is source.tree and children(leaf) == []):
                losses.setdefault("a plain value", []).append(key)
            continue
        spec = source.tensors[leaf]
        if not lod and (spec.lod or spec.rows is not None):
            losses.setdefault("a LoD" if spec.lod else "the row numbers of SelectedRows", []).append(key)
        if not holds(spec):
            losses.setdefault(str(spec), []).append(key)
        if holds(widened(spec)):
            keyed.append((key, leaf))
    refuse_losses(format_name, dict(itertools.islice(losses.items(), 6)), lossy)
    return DerivedSource(source, source.tree, lambda spec: (widened(spec), None)) if losses else source, keyed


def lone_tensor(keyed: list[tuple[str, int]], source: Source, format_name: str, lossy: bool) -> int:
    """The tensor for a format that has one and no keys."""
    if len(keyed) != 1:
        found = (
            f"there are {some([key for key, _ in keyed])}; choose one by its key"
            if keyed
            else "there is none"
        )
        raise UnsupportedError(f"{format_name} holds one tensor, and {found}")
    refuse_losses(format_name, {"the key": [] if type(source.tree) is int else [keyed[0][0]]}, lossy)
    return keyed[0][1]
