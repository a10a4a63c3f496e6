"""Loading. A read writes nothing to the catalog."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import cast

import msgspec

from tensorhold.buffers.host import HostBuffer
from tensorhold.model.boxes import Box
from tensorhold.model.checksums import digest
from tensorhold.model.errors import CorruptError, InvalidDataError, NotFoundError
from tensorhold.model.limits import CROP_BYTES, MAX_PACK_BYTES, SMALL_BYTES, check_limit
from tensorhold.model.places import Sharing
from tensorhold.model.service import Cropped, Opened, Ranges, Search, Service, open_healthy
from tensorhold.model.source import Want
from tensorhold.model.streams import scratch
from tensorhold.model.versions import Ref
from tensorhold.transfer.download import StoredSource
from tensorhold_server import metrics
from tensorhold_server.catalog import health, holdings, versions
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.listings import lost, not_found
from tensorhold_server.store.packs import BlobRanges
from tensorhold_server.store.parts import Part, log, pack_key
from tensorhold_server.store.searching import search_on

_RECLAIMED = "the version was deleted and has been reclaimed"
_LEFT_MEMORY = "the version was in memory only, and the server has restarted or replaced it since"


class Reads(Part):
    _cropping: StoredSource | None = None
    """The ranks of a load all crop the same version, whose manifest is then decoded once."""

    def open(self, ref: Ref, to_read: bool) -> Opened:
        if ref.healthy:
            return open_healthy(cast(Service, self), ref, to_read)
        parts, record = self.parts, self._find(ref)
        with parts.activity.on(record.id):
            sealed = parts.sealed_manifest(record)
            lease = parts.memory.lease(record.holder) if to_read else ""
            if to_read and not (lease or record.durable):
                if self._find(ref).id != record.id:  # later versions have just displaced it
                    return self.open(ref, to_read)
                raise lost(record.version)
            opened = Opened(parts.version(record), sealed, {}, lease=lease)
            if to_read and record.nbytes <= SMALL_BYTES and self._add_packs(opened, record):
                self.close(lease)
                return msgspec.structs.replace(opened, lease="")
        return opened

    def _find(self, ref: Ref) -> Record:
        with self.parts.catalog.reading() as db:
            record = versions.find(db, ref)
            # An outdated catalog would pass an old version off as the latest.
            if record is None or ref.version is None:
                self.parts.require_agreement()
            if record is None:
                raise not_found(db, ref)
        return record

    def _add_packs(self, opened: Opened, record: Record) -> bool:
        """Returns whether they are all there."""
        indexes = [use.index for use in opened.manifest().packs]
        if sum(index.layout.size for index in indexes) <= 2 * SMALL_BYTES:
            for index in indexes:
                with (
                    contextlib.suppress(NotFoundError, CorruptError),  # `read` will say more
                    self.parts.open_pack(record.holder, index.id) as blob,
                ):
                    opened.packs[index.id] = b"".join(map(bytes, blob.chunks(0, blob.size)))
                    metrics.READ_BYTES.inc(blob.size)
        return len(opened.packs) == len(indexes)

    def close(self, lease: str) -> None:
        if copy := self.parts.memory.leased(lease):
            self.parts.memory.end_lease(lease)
            if not copy.durable:  # it may have stayed for this reader alone
                self.parts.placing_waiting.set()

    def share(self, name: str, lease: str, on_gpu: bool) -> Sharing | None:
        return self.parts.lender.grant(name, lease, on_gpu)

    def search(self, ref: Ref, search: Search, is_trusted: bool = True) -> Search:
        return search_on(self.parts, ref, search, is_trusted)

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[BlobRanges]:
        if not all(0 <= start < stop <= MAX_PACK_BYTES for start, stop in ranges):
            raise InvalidDataError("a range lies outside its pack")
        with self.parts.activity.on(version_id), contextlib.ExitStack() as stack:
            holder, durable = self._readable(version_id, pack_id)
            try:
                blob = stack.enter_context(self.parts.open_pack(holder, pack_id))
            except NotFoundError as error:
                self._readable(version_id, pack_id)  # it may have been collected just now
                raise (CorruptError(str(error)) if durable else NotFoundError(_LEFT_MEMORY)) from None
            metrics.READ_BYTES.inc(sum(stop - start for start, stop in ranges))
            yield stack.enter_context(contextlib.closing(BlobRanges(blob, ranges)))

    def crop(self, version_id: str, boxes: list[tuple[int, Box]]) -> Cropped:
        source = self._cropping
        if source is None or source.version.id != version_id:
            with self.parts.catalog.reading() as db:
                record = versions.by_id(db, version_id)
            if record is None:
                raise NotFoundError(_RECLAIMED)
            opened = self.open(Ref(record.name, id=version_id), False)
            source = self._cropping = StoredSource(cast(Service, self), opened)
        specs = source.tensors
        if not all(0 <= tensor < len(specs) and box.lies_in(specs[tensor].shape) for tensor, box in boxes):
            raise InvalidDataError("a box lies outside its tensor")
        bounds = [0, *itertools.accumulate(specs[tensor].size_of(box) for tensor, box in boxes)]
        check_limit("bytes to crop at once", bounds[-1], CROP_BYTES)
        data = scratch(bounds[-1])
        places = (HostBuffer(data[start:stop]) for start, stop in itertools.pairwise(bounds))
        source.read([Want(tensor, box, place) for (tensor, box), place in zip(boxes, places, strict=True)])
        return Cropped(data, digest(data))

    def is_pinned(self, ref: Ref) -> bool:
        """Whether this reference can never have meant another version than it does now."""
        with self.parts.catalog.reading() as db:
            return ref.version is not None or versions.is_only_match_ever(db, ref)

    def report_damage(self, version_id: str, pack_id: str) -> None:
        holder, durable = self._readable(version_id, pack_id)
        log.error("a reader found a damaged pack", pack=pack_id)
        if durable and (copy := self.parts.memory.whole.get(holder)):
            self.parts.memory.drop(copy)  # the placer checks it as it brings it back
        with self.parts.catalog.writing() as db:
            health.suspect(db, pack_key(pack_id))
        self.parts.scan_waiting.set()

    def _readable(self, version_id: str, pack_id: str) -> tuple[str, int]:
        with self.parts.catalog.reading() as db:
            if found := holdings.holder_if_readable(db, version_id, pack_key(pack_id)):
                return found
        raise NotFoundError(f"{_RECLAIMED}, or has no such pack")
