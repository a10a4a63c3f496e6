"""Bytes in motion: as chunks that their owner hands out, or as a reader that fills the taker's memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

Chunk = bytes | memoryview
"""Flat bytes that stay valid only until the next chunk is asked for."""


class Reader(Protocol):
    def readinto(self, into: memoryview, /) -> int:
        """Fill the start of `into` and return how much was filled; 0 means the end."""


def scratch(size: int) -> memoryview:
    """Working memory. Unlike a bytearray it costs nothing until it is touched."""
    return np.empty(size, np.uint8).data


def fill(reader: Reader, into: memoryview) -> int:
    """Read until `into` is full or the reader ends, and return how much was read."""
    filled, size = 0, len(into)
    while filled < size and (count := reader.readinto(into[filled:])):
        filled += count
    return filled


class ChunkReader:
    """A reader over chunks."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks: Iterator[Chunk] = iter(chunks)
        self._rest = memoryview(b"")

    def readinto(self, into: memoryview, /) -> int:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._rest = memoryview(chunk)
        count = min(len(into), len(self._rest))
        into[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


class RangeReader:
    """Ranges of something that can be read at any offset, back to back."""

    def __init__(self, read_at: Callable[[int, memoryview], int], ranges: Iterable[tuple[int, int]]) -> None:
        self._read_at = read_at
        self._pending = iter(ranges)
        self._position = self._stop = 0

    def readinto(self, into: memoryview, /) -> int:
        if self._position == self._stop:
            self._position, self._stop = next(self._pending, (0, 0))
        count = self._read_at(self._position, into[: self._stop - self._position])
        self._position += count
        return count


def as_reader(data: Iterable[Chunk] | Reader) -> Reader:
    return data if hasattr(data, "readinto") else ChunkReader(data)  # type: ignore[return-value]
