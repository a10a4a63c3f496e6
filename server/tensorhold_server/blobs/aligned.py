"""Page-aligned memory for direct I/O."""

import contextlib
import mmap
import threading
from collections.abc import Iterator

from tensorhold.model.limits import KIB, MIB

ALIGNMENT = 4 * KIB
BUFFER_BYTES = 4 * MIB
_SPARE_BUFFER_BYTES = 64 * KIB


def aligned(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages make for few, long segments in a disk request. A fork must not share pages under I/O.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return memoryview(memory)


class BufferPool:
    """Lends large buffers, whose pages stay touched. It never makes anyone wait.

    When all are out, perhaps to stalled clients, it lends small ones: slower, but memory stays bounded.
    """

    def __init__(self, count: int, size: int = BUFFER_BYTES) -> None:
        self._size = size
        self._free: list[memoryview] = []
        self._available = threading.Semaphore(count)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        if not self._available.acquire(blocking=False):
            yield aligned(_SPARE_BUFFER_BYTES)
            return
        try:
            try:
                buffer = self._free.pop()
            except IndexError:
                buffer = aligned(self._size)
            try:
                yield buffer
            finally:
                self._free.append(buffer)
        finally:
            self._available.release()
