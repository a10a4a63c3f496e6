"""The calls that move versions between places, and tell how full those are."""

import time

import msgspec

from tensorhold.model.errors import ConflictError, Error
from tensorhold.model.places import AUTO, DISK, DeviceList, parse_place
from tensorhold.model.versions import Ref, Version
from tensorhold_server.catalog import versions
from tensorhold_server.catalog.versions import Record
from tensorhold_server.placement.copies import Copy
from tensorhold_server.store import placer
from tensorhold_server.store.listings import lost, not_found
from tensorhold_server.store.parts import Part

_CALL_SECONDS = 1.0
_BREATH_SECONDS = 0.02


class Placing(Part):
    def place(self, ref: Ref, place: str) -> Version | None:
        parts, place = self.parts, parse_place(place)
        parts.require_agreement()
        with parts.catalog.reading() as db:
            if (record := versions.find(db, ref)) is None:
                raise not_found(db, ref)
        if not record.durable and record.holder not in parts.memory.whole:
            raise lost(record.version)
        if not record.durable and place == DISK:
            raise ConflictError(f"{record.version.label} is in memory only; load it, and save it as durable")
        moved = msgspec.structs.replace(record, place=None if place == DISK else place)
        try:
            with parts.activity.on(placer.placing(record.holder), record.id):
                is_there = self._move(record, moved)
        finally:
            placer.prune(parts, record.name)
        if not is_there:
            time.sleep(_BREATH_SECONDS)  # another thread may have all the packs that are left
        return parts.version(moved) if is_there else None

    def devices(self) -> DeviceList:
        placer.prune(self.parts)
        return self.parts.memory.use()

    def _move(self, record: Record, moved: Record) -> bool:
        parts, place = self.parts, moved.place
        copy = self._copy_to_fill(moved)
        if newest := parts.memory.newest_copy(record.holder):
            newest.is_auto = place == AUTO
        # From here on the placer would finish the move, should the caller go away.
        if place != record.place:
            self._record(moved)
        try:
            return copy is None or placer.complete(parts, copy, parts.manifest(record), _CALL_SECONDS)
        except Error:
            assert copy
            parts.memory.drop(copy)
            before = parts.memory.whole.get(record.holder)
            self._record(msgspec.structs.replace(record, place=before.device.name if before else None))
            raise

    def _copy_to_fill(self, record: Record) -> Copy | None:
        memory = self.parts.memory
        copy = memory.unfinished.get(record.holder)
        if record.place and not placer.is_in_place(self.parts, record):
            if copy and record.place in (AUTO, copy.device.name):
                return copy
            return placer.reserve(self.parts, record.holder, placer.draft_for(record, record.place))
        if copy:
            memory.drop(copy)
        return None

    def _record(self, record: Record) -> None:
        with self.parts.catalog.writing() as db:
            versions.set_place(db, [record.id], record.place)
            placer.take_place(self.parts, db, record)
