"""XXH3-128 checksums: of the blocks in a stream, and of whole documents."""

import struct
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tensorhold.model.errors import CorruptError, Error, InvalidDataError
from tensorhold.model.limits import BLOCK_BYTES

Integers = NDArray[np.int64]
Identities = NDArray[np.bytes_]
T = TypeVar("T")

DIGEST_BYTES = 16
digest = xxhash.xxh3_128_digest

FORMAT_VERSION = 1
_MAGIC = b"THLD"
_ENVELOPE = struct.Struct(f"<4sI{DIGEST_BYTES}s")


def seal(document: object) -> bytes:
    """Encode a document for storage, behind a format version and a checksum."""
    return bytes(seal_uncopied(document))


def seal_uncopied(document: object) -> bytearray:
    sealed = bytearray(_ENVELOPE.size)
    msgspec.msgpack.Encoder().encode_into(document, sealed, _ENVELOPE.size)
    _ENVELOPE.pack_into(sealed, 0, _MAGIC, FORMAT_VERSION, digest(memoryview(sealed)[_ENVELOPE.size :]))
    return sealed


def unseal(sealed: bytes, kind: type[T], what: str, damaged: type[Error] = CorruptError) -> T:
    payload = memoryview(sealed)[_ENVELOPE.size :]
    magic, version, checksum = _ENVELOPE.unpack(sealed[: _ENVELOPE.size].ljust(_ENVELOPE.size))
    if magic != _MAGIC or checksum != digest(payload):
        raise damaged(f"{what} is damaged: its checksum does not match")
    if version != FORMAT_VERSION:
        raise damaged(f"{what} is damaged, or has format {version} and needs a newer Tensorhold")
    document: T = decoded(payload, kind, what)
    return document


def decoded(encoded: bytes | memoryview, kind: Any, what: str) -> Any:
    """MessagePack from outside."""
    try:
        return msgspec.msgpack.decode(encoded, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidDataError(f"{what} is malformed: {error}") from None


def identities_of(pieces: Iterable[bytes]) -> Identities:
    """A column with a checksum of each piece's checksums."""
    return np.fromiter(map(digest, pieces), f"S{DIGEST_BYTES}")


def block_counts(sizes: Integers) -> Integers:
    return -(-sizes // BLOCK_BYTES)


def blocks_of(starts: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """Where each block of these records starts and stops."""
    if sizes.max(initial=0) <= BLOCK_BYTES:
        return starts, starts + sizes
    counts = block_counts(sizes)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    block_starts = np.repeat(starts, counts) + within * BLOCK_BYTES
    return block_starts, np.minimum(block_starts + BLOCK_BYTES, np.repeat(starts + sizes, counts))


class BlockHasher:
    """Hashes the blocks of some records in a stream, however the stream is cut into chunks."""

    def __init__(self, starts: Integers, sizes: Integers) -> None:
        block_starts, block_stops = blocks_of(starts, sizes)
        self._starts: list[int] = block_starts.tolist()
        self._stops: list[int] = block_stops.tolist()
        self._digests: list[bytes] = []
        self._begun: xxhash.xxh3_128 | None = None
        self.position = 0

    def feed(self, chunk: memoryview) -> None:
        base, self.position = self.position, self.position + len(chunk)
        if self._begun is not None:
            stop = self._stops[len(self._digests)]
            self._begun.update(chunk[: stop - base])
            if stop > self.position:
                return
            self._digests.append(self._begun.digest())
            self._begun = None
        first = len(self._digests)
        last = bisect_right(self._stops, self.position, first)
        whole = zip(self._starts[first:last], self._stops[first:last], strict=True)
        self._digests += [digest(chunk[start - base : stop - base]) for start, stop in whole]
        if last < len(self._starts) and self._starts[last] < self.position:
            self._begun = xxhash.xxh3_128()
            self._begun.update(chunk[self._starts[last] - base :])

    @property
    def digests(self) -> bytes:
        return b"".join(self._digests)
