"""What a kind of memory must do to be a place."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from tensorhold.model.places import Shared
from tensorhold.model.streams import Reader

_SPARE_SECONDS = 60


class Segment(ABC):
    """The memory of one pack. It is a `Blob`."""

    descriptor: int | None = None
    modified = 0.0

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.was_shared = False
        self.name = ""
        """It is reused for this name alone, since bytes that `sendfile` has queued change with it."""

    @abstractmethod
    def fill(self, size: int, data: Reader) -> None:
        """Take `size` bytes, and leave nothing of what was here before. `data` raises if it is short."""

    @abstractmethod
    def chunks(self, start: int, stop: int) -> Iterator[memoryview]: ...

    @abstractmethod
    def share(self) -> tuple[Shared, list[int]] | None:
        """What another process on this host needs to reach the memory, with any descriptor, if it can."""

    @abstractmethod
    def free(self) -> None: ...

    def read_at(self, offset: int, into: memoryview) -> int:
        done = 0
        for chunk in self.chunks(offset, max(offset, min(offset + len(into), self.size))):
            into[done : done + len(chunk)] = chunk
            done += len(chunk)
        return done


class Device(ABC):
    """It keeps freed segments a while, since memory that has been touched is filled twice as fast."""

    is_gpu: bool
    """A GPU's bytes are read back and checked when they are placed, and whoever shares them can write."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._spares: list[tuple[float, Segment]] = []

    @property
    @abstractmethod
    def budget(self) -> int: ...

    @abstractmethod
    def available(self) -> int:
        """How many more bytes it could give just now and still leave its other users some."""

    @abstractmethod
    def footprint(self, size: int) -> int:
        """The capacity of a segment for so many bytes."""

    def allowance(self, size: int) -> int:
        """What to reserve for a version of so many bytes, whose packs are not known yet."""
        return self.footprint(size)

    @abstractmethod
    def allocate(self, capacity: int) -> Segment:
        """Raises NoSpaceError."""

    @property
    def spare_bytes(self) -> int:
        with self._lock:
            return sum(segment.capacity for _, segment in self._spares)

    def take(self, capacity: int, name: str, room: int) -> Segment:
        """A segment. The spares that remain take at most `room` bytes."""
        with self._lock:
            found = next(
                (it for it in reversed(self._spares) if (it[1].capacity, it[1].name) == (capacity, name)),
                None,
            )
            if found:
                self._spares.remove(found)
        self.trim(room)
        segment = found[1] if found else self.allocate(capacity)
        segment.name = name
        return segment

    def give_back(self, segment: Segment) -> None:
        # Another process may have kept its way in, and must never see a later pack.
        if segment.was_shared:
            segment.free()
            return
        with self._lock:
            self._spares.append((time.monotonic(), segment))

    def trim(self, room: float = float("inf")) -> None:
        """Free the spares that are old, or beyond so many bytes."""
        stale, surplus = time.monotonic() - _SPARE_SECONDS, []
        with self._lock:
            total = sum(segment.capacity for _, segment in self._spares)
            while self._spares and (total > room or self._spares[0][0] < stale):
                surplus.append(self._spares.pop(0)[1])
                total -= surplus[-1].capacity
        for segment in surplus:
            segment.free()
