"""A copy of a source, in memory that the next copy uses again."""

import itertools

from tensorhold.buffers.host import HUGE_PAGE_BYTES, HostBuffer
from tensorhold.buffers.pages import PagePool
from tensorhold.buffers.source import BufferSource, Parts
from tensorhold.model.boxes import Box, split
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Source, Want
from tensorhold.transfer.staging import Window, gather

_ALIGNMENT = 64
_WINDOW_BYTES = 16 * BLOCK_BYTES

_pool = PagePool()


class Snapshot:
    """The trainer waits while one is made, so all but the copying is left to `source`."""

    def __init__(self, live: Source) -> None:
        self._tree, self._tensors, self._names = live.tree, live.tensors, live.names
        self._model_buffers, self._by_parameter = live.model_buffers, live.by_parameter
        self._shards = live.shards
        self._sizes = [spec.nbytes for spec in live.tensors]
        for tensor, boxes in live.shards.items():
            self._sizes[tensor] = sum(map(live.tensors[tensor].size_of, boxes))
        self._starts = [0, *itertools.accumulate([size + -size % _ALIGNMENT for size in self._sizes])]
        size = self._starts.pop()
        # The extra pages spare a state that grows a little a fresh start.
        self._pages = _pool.take(size, spare=size // 16 + HUGE_PAGE_BYTES)
        self._view = self._pages.view
        self._copy(live)

    def source(self) -> Source:
        buffers = [self._buffer(*place) for place in zip(self._starts, self._sizes, strict=True)]
        parts: dict[int, Parts] = {
            tensor: [*self._laid_out(tensor, boxes)] for tensor, boxes in self._shards.items()
        }
        source = BufferSource(self._tree, self._tensors, buffers, self._names, parts)
        source.model_buffers, source.by_parameter = self._model_buffers, self._by_parameter
        return source

    def release(self) -> None:
        """Hand the memory on to the next snapshot."""
        _pool.give_back(self._pages)

    def _buffer(self, start: int, size: int) -> HostBuffer:
        return HostBuffer(self._view[start : start + size])

    def _laid_out(self, tensor: int, boxes: list[Box]) -> list[tuple[Box, HostBuffer]]:
        sizes = list(map(self._tensors[tensor].size_of, boxes))
        starts = itertools.accumulate(sizes, initial=self._starts[tensor])
        return list(zip(boxes, map(self._buffer, starts, sizes), strict=True))

    def _copy(self, live: Source) -> None:
        memory, shards = self._view, self._shards
        wants: list[Want] = []
        windows: list[Window] = []
        for tensor, view, start, size in zip(itertools.count(), live.views(), self._starts, self._sizes):
            if tensor in shards:
                most = _WINDOW_BYTES // self._tensors[tensor].width
                boxes = [window for box in live.boxes(tensor) for window in split(box, most)]
                starts = itertools.accumulate(map(self._tensors[tensor].size_of, boxes), initial=start)
                windows += zip(itertools.repeat(tensor), boxes, starts)
            elif view is not None and size <= BLOCK_BYTES:
                memory[start : start + size] = view
            elif tensor in live.on_device:
                windows.append((tensor, None, start))
            else:
                wants.append(Want(tensor, None, self._buffer(start, size)))
        live.read(wants)
        gather(live, windows, self._pages)
