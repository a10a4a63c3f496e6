"""Host memory that is kept for reuse, and that a GPU can be given to copy to and from."""

import contextlib
import ctypes
import mmap
import os
import warnings
import weakref

from tensorhold.buffers.cuda.runtime import Runtime
from tensorhold.buffers.host import HUGE_PAGE_BYTES
from tensorhold.model.errors import Error

_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _forget_in_child() -> None:
    # The child has no such mappings. Closing one would unmap whatever came to lie at its address.
    for memory in _mapped:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    _mapped.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def _unpin(runtime: Runtime, address: int, process: int, _still_mapped: mmap.mmap) -> None:
    if os.getpid() == process:
        with contextlib.suppress(Error), runtime.current():
            runtime.unpin(address)


class Pages:
    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size + -size % HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        _mapped.add(self._memory)
        # A fork would share the pages, and their next use would fault on every one.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                self._memory.madvise(getattr(mmap, advice))
        self.view = memoryview(self._memory)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        self._pinning_tried = False

    def pin(self, runtime: Runtime) -> None:
        """Only copies of pinned memory overlap with other work. Pinning is slow, so it lasts."""
        if self._pinning_tried:
            return
        self._pinning_tried = True
        try:
            with runtime.current():
                runtime.pin(self.address, len(self.view))
        except Error as error:
            warnings.warn(f"GPU copies will be slow, since memory cannot be pinned: {error}", stacklevel=2)
        else:
            weakref.finalize(self, _unpin, runtime, self.address, os.getpid(), self._memory).atexit = False


class PagePool:
    def __init__(self) -> None:
        self._idle: list[Pages] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def take(self, size: int, spare: int = 0) -> Pages:
        """At least `size` bytes. If they must be mapped, `spare` more are."""
        with contextlib.suppress(IndexError):
            if len((pages := self._idle.pop()).view) >= size:
                return pages
            del pages  # before its successor is mapped
        return Pages(size + spare)

    def give_back(self, pages: Pages) -> None:
        self._idle.append(pages)
