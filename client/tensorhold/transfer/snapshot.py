"""A copy of a source, in memory that the next copy uses again."""

import contextlib
import ctypes
import itertools
import mmap
import os
import weakref

from tensorhold.buffers.host import HUGE_PAGE_BYTES, HostBuffer
from tensorhold.buffers.source import BufferSource, Parts
from tensorhold.model.boxes import Box, split
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.parallel import run_all
from tensorhold.model.source import Source, Want

_ALIGNMENT = 64
_WINDOW_BYTES = 16 * BLOCK_BYTES
_THREADS = 4

_idle: list[mmap.mmap] = []
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _take_memory(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if len(memory := _idle.pop()) >= size:
            return memory
        del memory  # before its successor is mapped
    # Pages that are never touched cost nothing, and spare a state that grows a little a fresh start.
    memory = mmap.mmap(-1, size + size // 16 + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    _mapped.add(memory)
    # A fork would share the pages, and the next snapshot would fault on every one.
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return memory


def _forget_in_child() -> None:
    # The child has no such mappings. Closing one would unmap whatever came to lie at its address.
    for memory in _mapped:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    _mapped.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_in_child)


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
        self._memory = _take_memory(self._starts.pop())
        self._view = memoryview(self._memory)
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
        _idle.append(self._memory)

    def _buffer(self, start: int, size: int) -> HostBuffer:
        return HostBuffer(self._view[start : start + size])

    def _laid_out(self, tensor: int, boxes: list[Box]) -> list[tuple[Box, HostBuffer]]:
        sizes = list(map(self._tensors[tensor].size_of, boxes))
        starts = itertools.accumulate(sizes, initial=self._starts[tensor])
        return list(zip(boxes, map(self._buffer, starts, sizes), strict=True))

    def _copy(self, live: Source) -> None:
        memory, shards = self._view, self._shards
        wants, windows = [], []
        for tensor, view, start, size in zip(itertools.count(), live.views(), self._starts, self._sizes):
            if tensor in shards:
                most = _WINDOW_BYTES // self._tensors[tensor].width
                boxes = [window for box in live.boxes(tensor) for window in split(box, most)]
                windows += [(tensor, box, buffer.view) for box, buffer in self._laid_out(tensor, boxes)]
            elif view is not None and size <= BLOCK_BYTES:
                memory[start : start + size] = view
            else:
                wants.append(Want(tensor, None, self._buffer(start, size)))
        live.read(wants)

        def copy_window(window: tuple[int, Box, memoryview]) -> None:
            tensor, box, rest = window
            for chunk in live.chunks(tensor, box):
                HostBuffer(memoryview(chunk)).copy_out(0, rest[: len(chunk)])  # which lets other threads run
                rest = rest[len(chunk) :]

        run_all(copy_window, windows, _THREADS)
