"""One version from one store to another, pack by pack, which keeps its shards and ranks' values."""

import contextlib
from collections.abc import Generator, Iterator

from tensorhold.model.checksums import BlockHasher, seal
from tensorhold.model.errors import CorruptError, Error, UnavailableError, some_tensors
from tensorhold.model.limits import BLOCK_BYTES, TRIES_IF_GARBLED
from tensorhold.model.manifest import PackIndex, PackUse, from_column
from tensorhold.model.parallel import run_all
from tensorhold.model.service import Opened, Service, Upload
from tensorhold.model.streams import Chunk, fill, scratch
from tensorhold.model.versions import Draft, Version
from tensorhold.transfer.packs import Piece

_WORKERS = 4


class _PackBytes:
    """Each iteration reads the pack anew, as a retry needs."""

    def __init__(self, origin: Service, version_id: str, index: PackIndex) -> None:
        self._origin, self._version_id, self._index = origin, version_id, index
        self._reading = contextlib.ExitStack()

    def close(self) -> None:
        """A send that fails leaves its read, and the origin's connection, half way."""
        self._reading.close()

    def __iter__(self) -> Iterator[Chunk]:
        self.close()
        return self._reading.enter_context(contextlib.closing(self._chunks()))

    def _chunks(self) -> Generator[Chunk, None, None]:
        size, staging = self._index.layout.size, scratch(BLOCK_BYTES)
        with self._origin.read(self._version_id, self._index.id, [(0, size)]) as reader:
            for start in range(0, size, BLOCK_BYTES):
                fill(reader, chunk := staging[: size - start])
                yield chunk


class Clone:
    def __init__(self, origin: Service, opened: Opened) -> None:
        self._origin, self._version, self._manifest = origin, opened.version, opened.manifest()
        self.sent_bytes = 0

    def commit(self, target: Service, version_id: str) -> Version:
        """Every block arrives with the checksum that its first writer gave it, or nothing is committed."""
        version = self._version
        upload = target.begin(Draft(version.name, version.step, version.metrics, version_id))
        try:
            kept, wanted = self._offer(target, upload)
            sent = run_all(lambda pack: self._send(target, upload, pack), wanted, _WORKERS)
            self.sent_bytes += sum(pack.index.layout.size for pack in sent)
            return target.finish(upload, seal(self._manifest.with_packs(kept + sent)))
        except BaseException:
            with contextlib.suppress(Error):  # the upload expires anyway
                target.abort(upload)
            raise

    def _offer(self, target: Service, upload: Upload) -> tuple[list[PackUse], list[PackUse]]:
        """The target's packs that serve, and the origin's that must be sent."""
        offered: list[bytes] = []
        for pack in self._manifest.packs:
            offered += map(pack.index.record_digests().__getitem__, pack.records.tolist())
        if not offered:
            return [], []
        reuse = target.offer(upload, offered)
        homes, records = from_column(reuse.pack_column).tolist(), from_column(reuse.record_column).tolist()
        kept: dict[int, tuple[list[Piece], list[int]]] = {}
        wanted, stop = [], 0
        for pack in self._manifest.packs:
            start, stop = stop, stop + len(pack.records)
            if min(homes[start:stop], default=0) < 0:
                wanted.append(pack)
                continue
            boxes = self._manifest.partial_boxes(pack)
            for at, tensor in enumerate(pack.tensors.tolist()):
                pieces, places = kept.setdefault(homes[start + at], ([], []))
                pieces.append(Piece(tensor, boxes.get(at), 0, None))
                places.append(records[start + at])
        return [PackUse.of(reuse.packs[home], *found) for home, found in kept.items()], wanted

    def _send(self, target: Service, upload: Upload, pack: PackUse) -> PackUse:
        index, data = pack.index, _PackBytes(self._origin, self._version.id, pack.index)
        for _ in range(TRIES_IF_GARBLED):
            with contextlib.closing(data):
                receipt = target.put_pack(upload, index.layout, data)
            if not (keys := self._manifest.keys_in(pack, index.differing_records(receipt.digests))):
                arrived = PackIndex(receipt.pack_id, index.layout, receipt.digests)
                return PackUse(arrived, pack.record_column, pack.tensor_column, pack.box_column)
        what = some_tensors(keys)
        if self._is_intact(index):  # to leave it out as damaged would leave a gap in the history
            raise UnavailableError(f"{what} keeps being garbled on its way; run the copy again")
        with contextlib.suppress(Error):
            self._origin.report_damage(self._version.id, index.id)
        raise CorruptError(f"{what} does not match its checksum")

    def _is_intact(self, index: PackIndex) -> bool:
        hasher = BlockHasher(index.layout.starts, index.layout.sizes)
        with contextlib.closing(_PackBytes(self._origin, self._version.id, index)) as data:
            for chunk in data:
                hasher.feed(memoryview(chunk))
        return hasher.digests == index.digests
