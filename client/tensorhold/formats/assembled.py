"""A source whose tensors are put together from those of several files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.host import HostBuffer
from tensorhold.model import dtypes
from tensorhold.model.boxes import Box, runs, split
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import Chunk
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node, dict_node, is_mapping

_WINDOW_BYTES = 8 * BLOCK_BYTES


class Part(NamedTuple):
    """A file's tensor, which holds this box of the whole."""

    source: Source
    tensor: int
    box: Box
    flat_start: int | None = None
    """If the file's tensor is flat, where the box's elements start in it."""

    def elements(self, box: Box, width: int) -> NDArray[Any]:
        array = np.empty(box.shape, dtypes.opaque(width))
        memory, inner = array.ravel().view(np.uint8).data, box.within(self.box)
        if self.flat_start is None:
            self.source.read([Want(self.tensor, inner, HostBuffer(memory))])
            return array
        for first, length in runs(inner, self.box.shape):
            run = Box((self.flat_start + first,), (length,))
            self.source.read([Want(self.tensor, run, HostBuffer(memory[: length * width]))])
            memory = memory[length * width :]
        return array


class Assembled(Source):
    """The parts of each tensor must tile it."""

    def __init__(self, tree: Node, tensors: Sequence[TensorSpec], parts: Sequence[Sequence[Part]]) -> None:
        super().__init__(tree, tensors)
        self._parts = parts

    def _only_part(self, tensor: int) -> Part | None:
        parts = self._parts[tensor]
        return parts[0] if len(parts) == 1 and parts[0].flat_start is None else None

    def read(self, wants: Iterable[Want]) -> None:
        by_file: defaultdict[Source, list[Want]] = defaultdict(list)
        for want in wants:
            if part := self._only_part(want.tensor):
                by_file[part.source].append(Want(part.tensor, want.box, want.into))
            else:
                super().read([want])
        for source, its_wants in by_file.items():
            source.read(its_wants)

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        if only := self._only_part(tensor):
            yield from only.source.chunks(only.tensor, box)
            return
        spec = self.tensors[tensor]
        for window in split(box or Box.whole(spec.shape), _WINDOW_BYTES // spec.width):
            array = np.empty(window.shape, dtypes.opaque(spec.width))
            for part in self._parts[tensor]:
                if shared := window.overlap(part.box):
                    array[shared.within(window).index] = part.elements(shared, spec.width)
            yield array.ravel().view(np.uint8).data


def gathered(named: dict[str, tuple[Source, int]]) -> Assembled:
    """A flat dict of whole tensors from any files."""
    specs = [source.tensors[tensor] for source, tensor in named.values()]
    parts = [[Part(*found, Box.whole(spec.shape))] for found, spec in zip(named.values(), specs, strict=True)]
    return Assembled(dict_node(named, range(len(named))), specs, parts)


def tensors_by_name(source: Source) -> dict[str, int]:
    """The tensors at the top of a file that holds a dict."""
    if not is_mapping(source.tree):
        return {}
    entries = zip(source.tree[1], source.tree[2], strict=True)
    return {name: node for name, node in entries if type(name) is str and type(node) is int}
