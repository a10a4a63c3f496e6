"""All that this process holds in memory. Copies go by their holder. Any number of threads may call it."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tensorhold.buffers.cuda.runtime import CudaError
from tensorhold.model.errors import ConflictError, NoSpaceError, UnavailableError
from tensorhold.model.places import AUTO, DeviceList, DeviceUse
from tensorhold.model.versions import Draft, fresh_id
from tensorhold_server.placement.copies import Copy, Force, Resident, Shelf
from tensorhold_server.placement.devices import Device, Segment
from tensorhold_server.placement.inventory import Inventory
from tensorhold_server.settings import Settings


def given_up() -> ConflictError:
    return ConflictError("the server has restarted or needed the memory of this upload, so save again")


class Memory:
    def __init__(self, settings: Settings) -> None:
        self.inventory = Inventory(settings)
        self._grace = settings.read_grace
        self._lock = threading.Lock()
        self._shelves: dict[Device, Shelf] = {}
        self._freed: list[tuple[Device, Segment]] = []
        self.whole: dict[str, Copy] = {}
        self.unfinished: dict[str, Copy] = {}
        self._leased: dict[str, str] = {}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Freeing may take long, so it waits until the lock is open again."""
        freed = []
        try:
            with self._lock:
                try:
                    yield
                finally:
                    freed, self._freed = self._freed, []
        finally:
            for device, segment in freed:
                device.give_back(segment)

    def _shelf(self, device: Device) -> Shelf:
        return self._shelves.setdefault(device, Shelf(device, self._grace))

    def copies(self) -> list[Copy]:
        with self._lock:
            return [*self.whole.values(), *self.unfinished.values()]

    def newest_copy(self, holder: str) -> Copy | None:
        with self._lock:
            return self.unfinished.get(holder) or self.whole.get(holder)

    def reserve(self, holder: str, draft: Draft, *, evict: bool = True) -> Copy | None:
        """Begin a copy. None means that `auto` found the disk to be the best place with room."""
        devices = self.inventory.candidates(draft.place)
        with self._locked():
            if earlier := self.unfinished.get(holder):
                self._drop(earlier)
            for force in (Force.REPLACE, Force.EVICT) if evict else (Force.NONE,):
                for device in devices:
                    copy = Copy(holder, draft.name, draft.durable, draft.place == AUTO, self._shelf(device))
                    if self._grow(copy, device.allowance(draft.nbytes), force):
                        copy.shelf.copies.add(copy)
                        self.unfinished[holder] = copy
                        return copy
            if draft.place == AUTO and draft.durable:
                return None
            raise self._full([self._shelf(device) for device in devices], draft.nbytes, draft.durable)

    def _grow(self, copy: Copy, size: int, force: Force) -> bool:
        if (victims := copy.shelf.victims(copy, size, force)) is None:
            return False
        for victim in victims:
            self._drop(victim)
        copy.shelf.reserve(copy, copy.reserved + size)
        return True

    @staticmethod
    def _full(shelves: list[Shelf], size: int, durable: bool) -> NoSpaceError:
        rooms = (
            f"{it.device.name} has room for {max(it.room(), 0):,}, with {it.used:,} of its budget of "
            f"{it.device.budget:,} in use"
            for it in shelves
        )
        note = "" if durable else " (the last two memory-only versions of a name stay while a third arrives)"
        return NoSpaceError(
            f"{size:,} bytes are needed, but {' and '.join(rooms)}{note}; "
            "move or delete some versions, or give the server a larger budget"
        )

    @contextlib.contextmanager
    def adding(self, copy: Copy, pack_id: str, size: int) -> Iterator[Segment]:
        """A segment to fill, which then joins the copy."""
        shelf, device, capacity = copy.shelf, copy.device, copy.device.footprint(size)
        with self._using(copy):
            with self._locked():
                if copy not in shelf.copies:
                    raise given_up()
                if capacity > copy.reserved and not self._grow(copy, capacity - copy.reserved, Force.EVICT):
                    raise self._full([shelf], capacity, copy.durable)
                shelf.reserve(copy, copy.reserved - capacity)
                shelf.allocated += capacity
                spare_room = device.budget - shelf.allocated
            try:
                resident = Resident(pack_id, device.take(capacity, copy.name, spare_room))
            except BaseException:
                with self._lock:
                    shelf.allocated -= capacity
                raise
            try:
                yield resident.segment
                with self._lock:
                    if copy in shelf.copies and pack_id not in copy.packs:
                        resident.users += 1
                        copy.packs[pack_id] = shelf.residents[pack_id] = resident
            finally:
                self._let_go(shelf, resident)

    def adopt(self, copy: Copy, pack_id: str) -> bool:
        """Whether the copy has this pack, or can share it with another on its device."""
        with self._lock:
            resident = copy.shelf.residents.get(pack_id)
            if resident and pack_id not in copy.packs and copy in copy.shelf.copies:
                resident.users += 1
                copy.packs[pack_id] = resident
                copy.shelf.reserve(copy, max(copy.reserved - resident.segment.capacity, 0))
            copy.used = time.monotonic()
            return pack_id in copy.packs

    def settle(self, copy: Copy, pack_ids: set[str]) -> bool:
        """If the copy has all these packs, it becomes the one that reads are served from."""
        with self._locked():
            if copy not in copy.shelf.copies or not pack_ids <= copy.packs.keys():
                return False
            if not copy.is_whole:
                for unused in copy.packs.keys() - pack_ids:  # such as the first try of one that was retried
                    self._freed += [(copy.device, it) for it in copy.shelf.let_go(copy.packs.pop(unused))]
                if before := self.whole.get(copy.holder):
                    copy.leases, before.leases = before.leases, set()
                self.whole[copy.holder] = self.unfinished.pop(copy.holder)
                if before:
                    self._drop(before)
                copy.shelf.reserve(copy, 0)
                copy.is_whole = True
            return True

    def drop(self, copy: Copy, *, even_if_read: bool = True) -> None:
        with self._locked():
            if even_if_read or not (copy.is_whole and copy.is_in_use(self._grace)):
                self._drop(copy)

    def _drop(self, copy: Copy) -> None:
        for index in (self.whole, self.unfinished):
            if index.get(copy.holder) is copy:
                del index[copy.holder]
        for lease in copy.leases:
            self._leased.pop(lease, None)
        self._freed += [(copy.device, segment) for segment in copy.shelf.remove(copy)]

    def lease(self, holder: str, lease: str = "") -> str:
        """Begin a read of the holder's copy. Returns "" if it has none."""
        with self._lock:
            if (copy := self.whole.get(holder)) is None:
                return ""
            copy.leases.add(lease := lease or fresh_id())
            copy.used = time.monotonic()
            self._leased[lease] = holder
            return lease

    def leased(self, lease: str) -> Copy | None:
        return self.whole.get(self._leased.get(lease, ""))

    def end_lease(self, lease: str) -> None:
        with self._lock:
            if copy := self.leased(lease):
                copy.leases.discard(lease)
                del self._leased[lease]

    @contextlib.contextmanager
    def reading(self, holder: str, pack_id: str) -> Iterator[Segment | None]:
        with self._lock:
            copy = self.whole.get(holder)
            if resident := copy.packs.get(pack_id) if copy else None:
                resident.users += 1
        if copy is None or resident is None:
            yield None
            return
        try:
            with self._using(copy):
                yield resident.segment
        except CudaError as error:
            if not copy.durable:
                raise
            self.drop(copy)  # so that the reader's next try is served from the disk
            raise UnavailableError(str(error)) from None
        finally:
            self._let_go(copy.shelf, resident)

    @contextlib.contextmanager
    def _using(self, copy: Copy) -> Iterator[None]:
        with self._lock:
            copy.requests += 1
        try:
            yield
        finally:
            with self._lock:
                copy.requests -= 1
                copy.used = time.monotonic()

    def _let_go(self, shelf: Shelf, resident: Resident) -> None:
        with self._locked():
            self._freed += [(shelf.device, segment) for segment in shelf.let_go(resident)]

    def tidy(self) -> None:
        """Forget the leases of readers that have died, and free the memory that nobody has wanted again."""
        with self._lock:
            for copy in self.whole.values():
                while copy.leases and not copy.is_in_use(self._grace):
                    del self._leased[copy.leases.pop()]
            devices = list(self._shelves)
        for device in devices:
            device.trim()

    def use(self) -> DeviceList:
        devices = self.inventory.candidates(AUTO)
        with self._lock:
            shelves = [self._shelf(device) for device in devices]
            counts = [(it.device, it.used, sum(copy.is_whole for copy in it.copies)) for it in shelves]
        uses = [DeviceUse(device.name, device.budget, used, count) for device, used, count in counts]
        return DeviceList(sorted(uses, key=lambda use: use.name), self.inventory.gpus()[1])

    def close(self) -> None:
        for copy in self.copies():
            self.drop(copy)
        for device in self._shelves:
            device.trim(0)
