"""A stream with a ring of pinned buffers: the bus works on one buffer while the host works on another."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator

from tensorhold.buffers.cuda.runtime import Runtime
from tensorhold.buffers.host import HostBuffer
from tensorhold.buffers.pages import Pages
from tensorhold.model.limits import MIB

SLOT_BYTES = 2 * MIB
_SLOTS = 3

Copy = tuple[int, int, int]
"""A target's address, a source's address and a size."""


class Lane:
    """For one thread at a time. What it starts is done only after `drain`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ring = Pages(_SLOTS * SLOT_BYTES)
        self._ring.pin(runtime)
        with runtime.current():
            self._stream = runtime.new_stream()
            self._events = [runtime.new_event() for _ in range(_SLOTS)]
        self._slot = self._used = 0

    def start(self, copies: Iterable[Copy]) -> None:
        """Copies that need no staging: between GPUs, or of memory that is pinned already."""
        with self._runtime.current():
            for target, source, size in copies:
                self._runtime.copy(target, source, size, self._stream)

    def reserve(self, size: int) -> memoryview:
        """Pinned room for up to `SLOT_BYTES`, to fill and then `send`. Small writes share a slot."""
        if self._used + size > SLOT_BYTES:
            self._record(self._slot)
            self._slot, self._used = (self._slot + 1) % _SLOTS, 0
            self._wait(self._slot)  # until the bus has taken what was there
        start = self._slot * SLOT_BYTES + self._used
        return self._ring.view[start : start + size]

    def send(self, address: int, size: int) -> None:
        source = self._ring.address + self._slot * SLOT_BYTES + self._used
        self._used += size
        self.start([(address, source, size)])

    def write(self, address: int, data: memoryview) -> None:
        """`data` may be used again at once."""
        for at in range(0, len(data), SLOT_BYTES):
            room = self.reserve(min(SLOT_BYTES, len(data) - at))
            HostBuffer(data).copy_out(at, room)
            self.send(address + at, len(room))

    def read(self, ranges: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        """The bytes between each pair of addresses, back to back. The lane must be drained."""
        ahead: deque[tuple[int, int]] = deque()
        for number, parts in enumerate(_slotfuls(ranges)):
            slot = number % _SLOTS
            start = self._ring.address + slot * SLOT_BYTES
            self.start((start + at, source, size) for at, source, size in parts)
            self._record(slot)
            ahead.append((slot, sum(size for _, _, size in parts)))
            if len(ahead) == _SLOTS:
                yield self._arrived(*ahead.popleft())
        while ahead:
            yield self._arrived(*ahead.popleft())

    def drain(self) -> None:
        self._record(self._slot)
        self._wait(self._slot)  # for all that this lane has started
        self._used = 0

    def _arrived(self, slot: int, size: int) -> memoryview:
        self._wait(slot)  # until the bus has filled it
        return self._ring.view[slot * SLOT_BYTES :][:size]

    def _record(self, slot: int) -> None:
        with self._runtime.current():
            self._runtime.record(self._events[slot], self._stream)

    def _wait(self, slot: int) -> None:
        with self._runtime.current():
            self._runtime.wait(self._events[slot])


def _slotfuls(ranges: Iterable[tuple[int, int]]) -> Iterator[list[Copy]]:
    """The copies that fill one slot after another, with targets that count from the slot's start."""
    parts: list[Copy] = []
    used = 0
    for start, stop in ranges:
        while size := min(stop - start, SLOT_BYTES - used):
            parts.append((used, start, size))
            start, used = start + size, used + size
            if used == SLOT_BYTES:
                yield parts
                parts, used = [], 0
    if parts:
        yield parts


class Lanes:
    """The lanes of one GPU. They are made as threads need them, and kept."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._idle: list[Lane] = []

    @contextlib.contextmanager
    def one(self) -> Iterator[Lane]:
        """However the block ends, no copy is still running after it."""
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self.runtime)
        try:
            yield lane
        finally:
            lane.drain()
            self._idle.append(lane)

    def read(self, ranges: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        with self.one() as lane:
            yield from lane.read(ranges)
