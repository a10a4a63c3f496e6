"""Where bytes are kept: immutable blobs under keys of the form FOLDER/ID."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Protocol

import msgspec

from tensorhold.model.streams import ChunkReader, Reader, scratch

PACKS, MANIFESTS, COMMITS, TOMBSTONES, TERMS = FOLDERS = (
    "packs",
    "manifests",
    "commits",
    "tombstones",
    "terms",
)
IDENTITY = "identity"
"""The folder of one empty blob, which ties a cluster's storage to its catalog."""


def ids_among(names: Iterable[str]) -> set[str]:
    """File managers and backup tools leave files of their own."""
    return {name for name in names if len(name) == 32 and name.isalnum()}


class Disk(msgspec.Struct, frozen=True):
    stored: int
    """The bytes of the packs and manifests."""
    free: int
    total: int


class Blob(Protocol):
    size: int
    modified: float
    descriptor: int | None
    """A file descriptor for `sendfile`, if the blob has one."""

    def read_at(self, offset: int, into: memoryview) -> int:
        """Fill `into`, or as much of it as the blob has. Returns how much."""

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """Some of its bytes, in order. Each chunk stays valid until the next is asked for."""


class FarBlob:
    """A blob of which each range costs a request, so that it pays to read across small gaps."""


class Blobs(ABC):
    at_once = 1
    """How many small operations are worth having under way together."""

    @abstractmethod
    def write(self, key: str, size: int, data: Reader, *, essential: bool = False) -> None:
        """Store `size` bytes durably, whole or not at all. A key is never given different contents.

        An essential blob may use the last of the space, so that a full store can still delete.
        """

    @abstractmethod
    def open(self, key: str, *, cached: bool = True) -> AbstractContextManager[Blob]:
        """Raises NotFoundError if there is no such blob, and CorruptError if it cannot be read.

        Unless `cached`, reads leave the page cache alone, and must be of whole pages into aligned memory.
        """

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Remove blobs durably. Those that are absent are passed over."""

    @abstractmethod
    def ids(self, folder: str) -> set[str]: ...

    @abstractmethod
    def probe(self) -> None:
        """Raises UnavailableError if storage cannot be reached just now."""

    @abstractmethod
    def spool(self) -> AbstractContextManager[IO[bytes]]:
        """A nameless temporary file, on the store's disk if it has one."""

    @abstractmethod
    def close(self) -> None: ...

    def disk(self) -> Disk | None:
        """None unless the blobs are on one."""
        return None

    def write_bytes(self, key: str, data: bytes, *, essential: bool = False) -> None:
        self.write(key, len(data), ChunkReader([data]), essential=essential)

    def read_bytes(self, key: str) -> bytes:
        with self.open(key) as blob:
            data = scratch(blob.size)
            return bytes(data[: blob.read_at(0, data)])
