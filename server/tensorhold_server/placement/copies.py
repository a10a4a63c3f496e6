"""The copies of versions that lie on a device, and how much of its budget they take."""

import time
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

from tensorhold_server.placement.devices import Device, Segment

_ABANDONED_SECONDS = 10
"""An unfinished copy that is silent for so long gives way, since its writer has probably died."""


class Force(IntEnum):
    """How far a newcomer may go for room."""

    NONE = 0
    REPLACE = 1
    """It may take the place of a durable version of its own name."""
    EVICT = 2


@dataclass(eq=False)
class Resident:
    """A pack in memory. Versions share it, and it stays while any of them, or any request, uses it."""

    pack_id: str
    segment: Segment
    users: int = 1


@dataclass(eq=False)
class Copy:
    holder: str
    """The id of the upload, which its version inherits."""
    name: str
    durable: bool
    is_auto: bool
    shelf: "Shelf"
    reserved: int = 0
    packs: dict[str, Resident] = field(default_factory=dict)
    is_whole: bool = False
    requests: int = 0
    leases: set[str] = field(default_factory=set)
    used: float = field(default_factory=time.monotonic)

    @property
    def device(self) -> Device:
        return self.shelf.device

    @property
    def is_filling(self) -> bool:
        return not self.is_whole and self.is_in_use(0)

    def is_in_use(self, grace: float) -> bool:
        patience = _ABANDONED_SECONDS if not self.is_whole else grace if self.leases else 0
        return bool(self.requests) or time.monotonic() - self.used < patience


class Shelf:
    """One device's accounts. Its caller holds the lock."""

    def __init__(self, device: Device, grace: float) -> None:
        self.device = device
        self.copies: set[Copy] = set()
        self.residents: dict[str, Resident] = {}
        self.allocated = 0
        self.reserved = 0
        self._grace = grace

    @property
    def used(self) -> int:
        return self.allocated + self.reserved

    def room(self) -> int:
        device = self.device
        return min(device.budget - self.used, device.available() + device.spare_bytes - self.reserved)

    def reserve(self, copy: Copy, size: int) -> None:
        self.reserved += size - copy.reserved
        copy.reserved = size

    def victims(self, newcomer: Copy, size: int, force: Force) -> list[Copy] | None:
        """Which copies must go for `size` more bytes, or None if not enough of them may."""
        if (lacking := size - self.room()) <= 0:
            return []
        others = sorted(self.copies - {newcomer}, key=lambda copy: copy.used) if force else []
        # Its readers carry on from the disk, and it would give up its place with the commit anyway.
        willing = [it for it in others if it.is_whole and it.durable and it.name == newcomer.name]
        if force is Force.EVICT:
            idle = [it for it in others if it not in willing and not it.is_in_use(self._grace)]
            willing += [it for it in idle if it.is_whole and it.is_auto and it.durable]
            willing += [it for it in idle if not it.is_whole]
        leaving = Counter[Resident]()
        holders = Counter(resident for copy in self.copies for resident in copy.packs.values())
        for count, copy in enumerate(willing, 1):
            leaving.update(copy.packs.values())
            freed = (it.segment.capacity for it in copy.packs.values() if leaving[it] == holders[it])
            if (lacking := lacking - copy.reserved - sum(freed)) <= 0:
                return willing[:count]
        return None

    def remove(self, copy: Copy) -> list[Segment]:
        """Returns the segments that nothing uses any more."""
        self.copies.discard(copy)
        self.reserve(copy, 0)
        residents, copy.packs = copy.packs, {}
        return [segment for resident in residents.values() for segment in self.let_go(resident)]

    def let_go(self, resident: Resident) -> list[Segment]:
        resident.users -= 1
        if resident.users:
            return []
        if self.residents.get(resident.pack_id) is resident:
            del self.residents[resident.pack_id]
        self.allocated -= resident.segment.capacity
        return [resident.segment]
