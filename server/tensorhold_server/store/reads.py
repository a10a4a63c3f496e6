"""Loading. A read writes nothing to the catalog."""

import contextlib
from collections.abc import Iterator

from tensorhold.model.errors import CorruptError, InvalidDataError, NotFoundError
from tensorhold.model.limits import MAX_PACK_BYTES, SMALL_BYTES
from tensorhold.model.service import Opened, Ranges
from tensorhold.model.versions import Ref
from tensorhold_server.catalog import holdings, versions
from tensorhold_server.store.listings import not_found
from tensorhold_server.store.packs import RangeReader
from tensorhold_server.store.parts import Part, log, pack_key


class Reads(Part):
    def open(self, ref: Ref, with_small_packs: bool) -> Opened:
        parts = self.parts
        with parts.catalog.reading() as db:
            record = versions.find(db, ref)
            # An outdated catalog would pass an old version off as the latest.
            if record is None or ref.version is None:
                parts.require_agreement()
            if record is None:
                raise not_found(db, ref)
        with parts.activity.on(record.id):
            opened = Opened(record.version, parts.sealed_manifest(record), {})
            if with_small_packs and record.nbytes <= SMALL_BYTES:
                indexes = [use.index for use in opened.manifest().packs]
                if sum(index.layout.size for index in indexes) <= 2 * SMALL_BYTES:
                    for index in indexes:
                        with contextlib.suppress(NotFoundError, CorruptError):  # `read` will say more
                            opened.packs[index.id] = parts.blobs.read_bytes(pack_key(index.id))
        return opened

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[RangeReader]:
        if not all(0 <= start < stop <= MAX_PACK_BYTES for start, stop in ranges):
            raise InvalidDataError("a range lies outside its pack")
        with self.parts.activity.on(version_id), contextlib.ExitStack() as stack:
            key = self._readable(version_id, pack_id)
            try:
                blob = stack.enter_context(self.parts.blobs.open(key))
            except NotFoundError as error:
                self._readable(version_id, pack_id)  # it may have been collected just now
                raise CorruptError(str(error)) from None
            yield RangeReader(blob, ranges)

    def is_pinned(self, ref: Ref) -> bool:
        """Whether this reference can never have meant another version than it does now."""
        with self.parts.catalog.reading() as db:
            return ref.version is not None or versions.is_only_match_ever(db, ref)

    def report_damage(self, version_id: str, pack_id: str) -> None:
        key = self._readable(version_id, pack_id)
        log.error("a reader found a damaged pack", pack=pack_id)
        with self.parts.catalog.writing() as db:
            holdings.set_verified(db, key, None)

    def _readable(self, version_id: str, pack_id: str) -> str:
        with self.parts.catalog.reading() as db:
            if not holdings.is_readable(db, version_id, pack_key(pack_id)):
                raise NotFoundError("the version was deleted and has been reclaimed, or has no such pack")
        return pack_key(pack_id)
