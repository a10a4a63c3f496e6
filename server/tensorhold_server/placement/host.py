"""The CPU's memory as a place."""

import contextlib
import fcntl
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tensorhold.model.errors import NoSpaceError
from tensorhold.model.limits import MIB, SMALL_BYTES
from tensorhold.model.places import CPU, Shared
from tensorhold.model.streams import Reader, fill, scratch
from tensorhold_server.placement.devices import Device, Segment

_OWN_BYTES = 512 * MIB
"""Left to the server's own work."""
_SEAL_FUTURE_WRITE = 0x10
_SEALS = _SEAL_FUTURE_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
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


class _Sealed(_Private):
    """A file in memory. It lies in no file system, so the size of /dev/shm does not matter."""

    def __init__(self, capacity: int) -> None:
        with contextlib.ExitStack() as undo:
            self._file = os.memfd_create("tensorhold", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            undo.callback(os.close, self._file)
            os.ftruncate(self._file, capacity)
            super().__init__(memoryview(mmap.mmap(self._file, capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE)))
            undo.pop_all()

    def share(self) -> tuple[Shared, list[int]] | None:
        with contextlib.suppress(OSError):  # it is sealed already, or the kernel is older than 5.1
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, _SEALS)
        is_sealed = fcntl.fcntl(self._file, fcntl.F_GET_SEALS) & _SEALS == _SEALS
        return (Shared(self.size), [self._file]) if is_sealed else None

    def free(self) -> None:
        super().free()
        os.close(self._file)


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
