"""Writing a pack while hashing it, reading ranges of one, and checking one against its index."""

import contextlib
from collections.abc import Generator, Iterable

from tensorhold.model.checksums import BlockHasher
from tensorhold.model.errors import CorruptError, InvalidDataError, NotFoundError, UnavailableError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.manifest import Layout, PackIndex
from tensorhold.model.service import Ranges
from tensorhold.model.streams import Chunk, ChunkReader, RangeReader, Reader, as_reader, fill, scratch
from tensorhold_server.blobs import Blob, Blobs, FarBlob
from tensorhold_server.placement.devices import Segment
from tensorhold_server.store.parts import pack_key


class _HashingReader:
    """Passes on exactly the bytes of a pack, and hashes each part while it is still in the cache."""

    def __init__(self, data: Reader, layout: Layout) -> None:
        self._data = data
        self._size = layout.size
        self.hasher = BlockHasher(layout.starts, layout.sizes)

    def readinto(self, into: memoryview, /) -> int:
        part = into[: min(BLOCK_BYTES, self._size - self.hasher.position)]
        if fill(self._data, part) < len(part):
            raise InvalidDataError(f"the pack is shorter than the {self._size:,} bytes of its layout")
        self.hasher.feed(part)
        if self.hasher.position == self._size and self._data.readinto(scratch(1)):
            raise InvalidDataError(f"the pack is longer than the {self._size:,} bytes of its layout")
        return len(part)


def write_pack(blobs: Blobs, pack_id: str, layout: Layout, data: Iterable[Chunk] | Reader) -> PackIndex:
    """Store a pack, and return its index with the checksums of what arrived."""
    reader = _HashingReader(as_reader(data), layout)
    blobs.write(pack_key(pack_id), layout.size, reader)
    return PackIndex(pack_id, layout, reader.hasher.digests)


def fill_segment(
    segment: Segment, pack_id: str, layout: Layout, data: Reader, *, read_back: bool
) -> PackIndex:
    """As `write_pack`, into memory."""
    reader = _HashingReader(data, layout)
    segment.fill(layout.size, reader)
    index = PackIndex(pack_id, layout, reader.hasher.digests)
    if read_back and _differing_records(segment, index):
        raise garbled_in_memory()
    return index


def garbled_in_memory() -> UnavailableError:
    return UnavailableError("the server's memory did not give back the bytes that were copied to it")


def _across_gaps(blob: Blob, ranges: Ranges) -> Generator[memoryview, None, None]:
    """The ranges' bytes, with one read for each run of ranges that lie close together."""
    runs: list[Ranges] = []
    for start, stop in ranges:
        if not (runs and 0 <= start - runs[-1][-1][1] <= BLOCK_BYTES):
            runs.append([])
        runs[-1].append((start, stop))
    for run in runs:
        position, at = run[0][0], 0
        for chunk in blob.chunks(position, run[-1][1]):
            end = position + len(chunk)
            while at < len(run) and run[at][0] < end:
                yield chunk[max(run[at][0] - position, 0) : run[at][1] - position]
                if run[at][1] > end:
                    break
                at += 1
            position = end


class BlobRanges:
    """Ranges of a blob, back to back. Whoever can use the blob's descriptor may send them from there."""

    def __init__(self, blob: Blob, ranges: Ranges) -> None:
        if any(stop > blob.size for _, stop in ranges):
            raise CorruptError(f"its pack has only {blob.size:,} bytes")
        self.descriptor = blob.descriptor
        self.ranges = ranges
        in_turn = (chunk for span in ranges for chunk in blob.chunks(*span))
        self.chunks = _across_gaps(blob, ranges) if isinstance(blob, FarBlob) else in_turn
        reader = ChunkReader(self.chunks) if blob.descriptor is None else RangeReader(blob.read_at, ranges)
        self.readinto = reader.readinto

    def close(self) -> None:
        """A GPU may still be reading ahead."""
        self.chunks.close()


def _differing_records(blob: Blob, index: PackIndex) -> list[int]:
    hasher = BlockHasher(index.layout.starts, index.layout.sizes)
    with contextlib.suppress(CorruptError):
        for chunk in blob.chunks(0, blob.size):
            hasher.feed(chunk)
    return index.differing_records(hasher.digests)


def damaged_records(blobs: Blobs, index: PackIndex) -> list[int]:
    """Read a whole pack, and return the records that do not match the index."""
    with contextlib.suppress(NotFoundError, CorruptError), blobs.open(pack_key(index.id)) as blob:
        return _differing_records(blob, index)
    return index.differing_records(b"")
