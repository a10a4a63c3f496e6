"""A source whose tensors lie in buffers."""

from collections.abc import Iterator, Sequence

from tensorhold.model.boxes import Box, runs
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Buffer, Source
from tensorhold.model.streams import Chunk, scratch
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node

_STAGING_BYTES = 4 * BLOCK_BYTES


class BufferSource(Source):
    def __init__(
        self,
        tree: Node,
        tensors: Sequence[TensorSpec],
        buffers: Sequence[Buffer],
        names: dict[int, str] | None = None,
    ) -> None:
        super().__init__(tree, tensors, names)
        self._buffers = buffers

    def views(self) -> Sequence[memoryview | None]:
        return [buffer.view for buffer in self._buffers]

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        spec, buffer = self.tensors[tensor], self._buffers[tensor]
        view = buffer.view
        staging = scratch(0 if view is not None else min(spec.nbytes, _STAGING_BYTES))
        for first, length in runs(box or Box.whole(spec.shape), spec.shape):
            start, stop = first * spec.width, (first + length) * spec.width
            if view is not None:
                yield view[start:stop]
                continue
            for offset in range(start, stop, len(staging)):
                chunk = staging[: stop - offset]
                buffer.copy_out(offset, chunk)
                yield chunk
