"""The CPU's memory as a place."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tensorhold.buffers.host import HUGE_PAGE_BYTES
from tensorhold.model.errors import NoSpaceError
from tensorhold.model.limits import MIB, SMALL_BYTES
from tensorhold.model.places import CPU, Shared
from tensorhold.model.streams import Reader, fill, scratch
from tensorhold_server.placement.devices import Device, Segment

_OWN_BYTES = 512 * MIB
"""Left to the server's own work."""
_libc = ctypes.CDLL(None, use_errno=True)
_mmap = _libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
# conda's Python is built against a C library so old that it has neither memfd_create nor these.
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _GET_SEALS = 0x1 | 0x2, 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW, _SEAL_FUTURE_WRITE = 0x1, 0x2, 0x4, 0x10
_SEALS = _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW | _SEAL_FUTURE_WRITE
"""The server's own mapping stays writable, and no other way to write can ever be made."""


def _meminfo(field: str, root: Path = Path("/")) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", (root / "proc/meminfo").read_text())[0]) * 1024


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit on this process's control groups."""
    limits = [_meminfo("MemTotal", root)]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int((root / "sys/fs/cgroup" / mount / group / file).read_text()))
    return min(limits)


class _Private(Segment):
    def __init__(self, view: memoryview) -> None:
        super().__init__(len(view))
        self._view = view

    def fill(self, size: int, data: Reader) -> None:
        self.size = fill(data, self._view[:size])
        self._view[size:] = bytes(self.capacity - size)

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self._view[start:stop]

    def share(self) -> tuple[Shared, list[int]] | None:
        return None

    def free(self) -> None:
        del self._view


def _mapped_in_huge_pages(file: int, size: int) -> memoryview:
    """Huge pages are made seven times as fast, and read twice as fast, but a file in memory has to ask.

    That takes an address which is a multiple of their size, and which Python's own mmap cannot be given.
    """
    area = mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(area))
    start, access = -address % HUGE_PAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE
    if _mmap(address + start, size, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address + start:
        raise MemoryError(os.strerror(ctypes.get_errno()))
    view = memoryview(area)[start : start + size]
    view[::HUGE_PAGE_BYTES] = bytes(-(-size // HUGE_PAGE_BYTES))  # the kernel passes over empty ones
    with contextlib.suppress(OSError):  # none are free, or it is older than 6.1
        area.madvise(_MADV_COLLAPSE, start, size)
    return view


class _Sealed(_Private):
    """A file in memory. It lies in no file system, so the size of /dev/shm does not matter."""

    descriptor: int

    def __init__(self, capacity: int) -> None:
        with contextlib.ExitStack() as undo:
            self.descriptor = _libc.memfd_create(b"tensorhold", _CLOEXEC_AND_SEALABLE)
            if self.descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            undo.callback(os.close, self.descriptor)
            os.ftruncate(self.descriptor, capacity)
            super().__init__(_mapped_in_huge_pages(self.descriptor, capacity))
            undo.pop_all()

    def share(self) -> tuple[Shared, list[int]] | None:
        with contextlib.suppress(OSError):  # it is sealed already, or the kernel is older than 5.1
            fcntl.fcntl(self.descriptor, _ADD_SEALS, _SEALS)
        is_sealed = fcntl.fcntl(self.descriptor, _GET_SEALS) & _SEALS == _SEALS
        return (Shared(self.size), [self.descriptor]) if is_sealed else None

    def free(self) -> None:
        super().free()
        os.close(self.descriptor)


class HostDevice(Device):
    is_gpu = False

    def __init__(self, budget: int | None) -> None:
        super().__init__(CPU)
        self._budget = max(memory_limit() - _OWN_BYTES, 0) // 2 if budget is None else budget

    @property
    def budget(self) -> int:
        return self._budget

    def available(self) -> int:
        return _meminfo("MemAvailable") - _OWN_BYTES

    def footprint(self, size: int) -> int:
        # Rounded, so that the packs of a later version fit the same segments.
        return size + -size % (64 if size <= SMALL_BYTES else 1 << size.bit_length() - 8)

    def allocate(self, capacity: int) -> Segment:
        try:
            # Descriptors would run out long before memory if each small pack had one.
            return _Private(scratch(capacity)) if capacity <= SMALL_BYTES else _Sealed(capacity)
        except (OSError, MemoryError) as error:
            raise NoSpaceError(f"the server could get no more memory: {error}") from None
