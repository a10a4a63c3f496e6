"""Making memory agree with the catalog, which says where each version belongs."""

import contextlib
import math
import threading
import time
from contextlib import AbstractContextManager

from sqlalchemy import Connection

from tensorhold.model.errors import CorruptError, Error, NoSpaceError, NotFoundError, some
from tensorhold.model.manifest import Manifest, PackUse
from tensorhold.model.parallel import run_all
from tensorhold.model.places import AUTO, DISK
from tensorhold.model.versions import Draft
from tensorhold_server.catalog import uploads, versions
from tensorhold_server.catalog.versions import Record
from tensorhold_server.placement.copies import Copy
from tensorhold_server.store.chores import chore
from tensorhold_server.store.packs import BlobRanges, fill_segment
from tensorhold_server.store.parts import Parts, log

_PACKS_AT_ONCE = 4
_PAUSE_SECONDS = 1.0
_RETRY_SECONDS = 60


def placing(holder: str) -> str:
    """The activity of a call that moves a version, during which the catalog may not tell of it yet."""
    return f"placing {holder}"


def reserve(parts: Parts, holder: str, draft: Draft) -> Copy | None:
    if draft.place == DISK:
        return None
    prune(parts, None if draft.place == AUTO else draft.name)
    try:
        return parts.memory.reserve(holder, draft)
    except NoSpaceError:
        prune(parts)
        return parts.memory.reserve(holder, draft)


def draft_for(record: Record, place: str) -> Draft:
    draft = Draft(record.name, place=place, durable=bool(record.durable))
    return draft.sized(record.nbytes, record.tensor_count)


def complete(parts: Parts, copy: Copy, manifest: Manifest, seconds: float) -> bool:
    """Fetch, for about so long, the packs that a copy lacks. Returns whether it is whole."""
    deadline = time.monotonic() + seconds

    def fetch(use: PackUse) -> None:
        index, key = use.index, f"{copy.holder} {use.index.id}"
        with parts.activity.alone_on(key) as alone:
            if not alone or time.monotonic() > deadline or parts.memory.adopt(copy, index.id):
                return
            with (
                parts.open_pack(copy.holder, index.id) as blob,
                contextlib.closing(BlobRanges(blob, [(0, index.layout.size)])) as data,
                parts.memory.adding(copy, index.id, index.layout.size) as segment,
            ):
                found = fill_segment(segment, index.id, index.layout, data, read_back=copy.device.is_gpu)
                if damaged := index.differing_records(found.digests):
                    raise CorruptError(f"{some(manifest.keys_in(use, damaged))} of {copy.name!r} is damaged")

    try:
        run_all(
            fetch, [it for it in manifest.packs if not parts.memory.adopt(copy, it.index.id)], _PACKS_AT_ONCE
        )
    except NotFoundError as error:
        raise CorruptError(f"a pack of {copy.name!r} cannot be placed: {error}") from None
    return parts.memory.settle(copy, {use.index.id for use in manifest.packs})


def take_place(parts: Parts, db: Connection, record: Record) -> None:
    """The durable versions of the name that are where this one now belongs go back to the disk."""
    if not record.place or not record.durable:
        return
    memory = parts.memory
    own = memory.newest_copy(record.holder)

    def is_there(other: Record) -> bool:
        copy = memory.whole.get(other.holder)
        return other.place == record.place or bool(own and copy and copy.device is own.device)

    others = [it for it in versions.placed(db, record.name) if it.durable and it.id != record.id]
    versions.set_place(db, [it.id for it in others if is_there(it)], None)


def prune(parts: Parts, name: str | None = None) -> list[Record]:
    """Drop the copies that are no longer wanted, of one name or all. Returns the versions that are."""
    # Before the catalog is read, so that none of them is newer than what it says.
    copies = [copy for copy in parts.memory.copies() if name in (None, copy.name)]
    if name is not None and not copies:
        return []
    with parts.catalog.reading(at_one_moment=True) as db:
        wanted = versions.placed(db, name)
        holders = {record.holder for record in wanted}
        unwanted = [it for it in copies if it.holder not in holders and not uploads.is_open(db, it.holder)]
    for copy in unwanted:
        if not parts.activity.is_busy(placing(copy.holder)):
            # The readers of a durable version carry on from the disk.
            parts.memory.drop(copy, even_if_read=copy.durable)
    return wanted


def is_in_place(parts: Parts, record: Record) -> bool:
    copy = parts.memory.whole.get(record.holder)
    return copy is not None and record.place in (AUTO, copy.device.name)


class Placer:
    """It brings versions back after a restart, and finishes what a call had no time for."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._failed: dict[str, float] = {}
        """When each version could not be placed."""

    def work(self) -> bool:
        parts = self._parts
        parts.memory.tidy()
        wanted = [] if parts.disagreement else prune(parts)
        self._failed = {it.id: self._failed[it.id] for it in wanted if it.id in self._failed}
        for record in sorted(wanted, key=lambda it: (it.place == AUTO, -it.created)):
            is_due = time.monotonic() - self._failed.get(record.id, -math.inf) > _RETRY_SECONDS
            try:
                if is_due and self._advance(record):
                    return True
            except Error as error:
                if copy := parts.memory.unfinished.get(record.holder):
                    parts.memory.drop(copy)
                if record.id not in self._failed:
                    log.warning("cannot place", name=record.name, version=record.number, error=str(error))
                self._failed[record.id] = time.monotonic()
        return False

    def _advance(self, record: Record) -> bool:
        """Returns whether there is more to do for this version."""
        parts, memory = self._parts, self._parts.memory
        copy = memory.unfinished.get(record.holder)
        if parts.activity.is_busy(placing(record.holder)) or parts.activity.is_busy(record.holder):
            return False
        if copy is None:
            if is_in_place(parts, record) or not record.durable or not record.place:
                return False
            # It has made way for an upload of its name, which may yet fail.
            if any(it.name == record.name and it.is_filling for it in memory.copies()):
                return False
            copy = memory.reserve(record.holder, draft_for(record, record.place), evict=record.place != AUTO)
        return copy is not None and not complete(parts, copy, parts.manifest(record), _PAUSE_SECONDS)


def keeping_places(parts: Parts) -> AbstractContextManager[None]:
    return chore("placer", Placer(parts).work, parts.placing_waiting, _PAUSE_SECONDS, threading.Event())
