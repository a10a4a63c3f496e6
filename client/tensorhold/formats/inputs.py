"""What a format is parsed from: memory, a file, or a stream that can be read only once.

A parser takes the headers, and gets a buffer for the elements that is read later. Every size is
compared with the bytes that are really there before it is trusted.
"""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Any

import msgspec
import numpy as np

from tensorhold.buffers.host import HostBuffer, StridedBuffer
from tensorhold.buffers.source import BufferSource
from tensorhold.formats.transposing import transpose
from tensorhold.model import dtypes
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Readable
from tensorhold.model.streams import Chunk, Reader, fill, scratch
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node

_READ_AHEAD_BYTES = 4 * BLOCK_BYTES


def _cut_off(spec: TensorSpec, found: int) -> InvalidDataError:
    return InvalidDataError(f"{spec} is {spec.nbytes:,} bytes, but the data is cut off after {found:,}")


class Input(ABC):
    seekable = True
    position = 0
    size: int | None = None
    """The position of the end, if it is known."""

    @abstractmethod
    def peek(self, count: int) -> Chunk:
        """The next bytes, or fewer at the end, without moving on."""

    @abstractmethod
    def _buffer(self, spec: TensorSpec) -> Readable: ...

    @abstractmethod
    def column_major(self, spec: TensorSpec) -> Readable:
        """As `elements`, for those that lie in Fortran's order. The buffer gives them row-major."""

    def take(self, count: int, what: str) -> Chunk:
        data = self.peek(count)
        if len(data) < count:
            total = self.position + len(data)
            raise InvalidDataError(
                f"the data is cut off after {total:,} bytes, inside {what}" if total else "the data is empty"
            )
        self.position += count
        return data

    def elements(self, spec: TensorSpec) -> Readable:
        """Move past the elements of a tensor."""
        if self.size is not None and self.position + spec.nbytes > self.size:
            raise _cut_off(spec, self.size - self.position)
        buffer = self._buffer(spec)
        self.position += spec.nbytes
        return buffer

    def catch_up(self) -> bool:
        """Make ready to look past the last elements. False means that they must be read first."""
        return True

    def at_end(self) -> bool:
        return not self.peek(1)


class MemoryInput(Input):
    def __init__(self, data: Any, position: int = 0) -> None:
        self._data = memoryview(data).cast("B")
        self.position, self.size = position, len(self._data)

    def peek(self, count: int) -> Chunk:
        return self._data[self.position : self.position + count]

    def _buffer(self, spec: TensorSpec) -> Readable:
        return HostBuffer(self._data[self.position : self.position + spec.nbytes])

    def column_major(self, spec: TensorSpec) -> Readable:
        self.elements(spec)
        start = self.position - spec.nbytes
        return StridedBuffer(np.ndarray(spec.shape, dtypes.opaque(spec.width), self._data, start, order="F"))


class _FileBuffer(msgspec.Struct, gc=False):
    descriptor: int
    start: int
    view: None = None

    def copy_out(self, offset: int, into: memoryview) -> None:
        while into:
            if not (count := os.preadv(self.descriptor, [into], self.start + offset)):
                raise InvalidDataError("the file became shorter while it was read")
            into, offset = into[count:], offset + count


class _SpooledBuffer:
    """It keeps a temporary file, which has no name, for as long as it lives."""

    view = None

    def __init__(self, file: IO[bytes]) -> None:
        descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        self.copy_out = _FileBuffer(descriptor, 0).copy_out


class FileInput(Input):
    """A regular file, from its current position. It must stay open while its tensors are read."""

    size: int

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        self.position, self.size = file.tell(), os.fstat(self._descriptor).st_size

    def peek(self, count: int) -> Chunk:
        return os.pread(self._descriptor, max(min(count, self.size - self.position), 0), self.position)

    def _buffer(self, spec: TensorSpec) -> Readable:
        return _FileBuffer(self._descriptor, self.position)

    def column_major(self, spec: TensorSpec) -> Readable:
        self.elements(spec)
        whole = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return MemoryInput(whole, self.position - spec.nbytes).column_major(spec)


class _StreamBuffer:
    """Elements that are still in the stream, or that were read ahead into `view`."""

    def __init__(self, stream: "StreamInput", spec: TensorSpec) -> None:
        self._stream = stream
        self.spec = spec
        self.view: memoryview | None = None

    def copy_out(self, offset: int, into: memoryview) -> None:
        if (found := fill(self._stream, into)) < len(into):
            raise _cut_off(self.spec, offset + found)


class StreamInput(Input):
    """`spool` makes a temporary file, for the rare tensor whose order is not row-major."""

    seekable = False

    def __init__(
        self, reader: Reader, size: int | None, spool: Callable[[], AbstractContextManager[IO[bytes]]]
    ) -> None:
        self.size = size
        self._reader = reader
        self._spool = spool
        self._ahead = memoryview(b"")
        self._consumed = 0
        self._last: _StreamBuffer | None = None
        self._read_ahead = 0

    def readinto(self, into: memoryview, /) -> int:
        if count := min(len(self._ahead), len(into)):
            into[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        else:
            count = self._reader.readinto(into)
        self._consumed += count
        return count

    def peek(self, count: int) -> Chunk:
        if (held := len(self._ahead)) < count:
            grown = scratch(count)
            grown[:held] = self._ahead
            self._ahead = grown[: held + fill(self._reader, grown[held:])]
        return self._ahead[:count]

    def take(self, count: int, what: str) -> Chunk:
        data = super().take(count, what)
        self._ahead, self._consumed = self._ahead[count:], self._consumed + count
        return data

    def _buffer(self, spec: TensorSpec) -> Readable:
        self._last = _StreamBuffer(self, spec)
        return self._last

    def catch_up(self) -> bool:
        if self._last is None or self._consumed == self.position:
            return True
        self._read_ahead += self._last.spec.nbytes + 256  # many tiny tensors cost memory too
        if self._read_ahead > _READ_AHEAD_BYTES:
            self._read_ahead = 0
            return False
        self._last.copy_out(0, view := scratch(self._last.spec.nbytes))
        self._last.view = view
        return True

    def column_major(self, spec: TensorSpec) -> Readable:
        buffer, staging = self.elements(spec), scratch(BLOCK_BYTES)
        with self._spool() as file, self._spool() as row_major:
            for offset in range(0, spec.nbytes, BLOCK_BYTES):
                buffer.copy_out(offset, chunk := staging[: spec.nbytes - offset])
                file.write(chunk)
            file.flush()
            transpose(file, row_major, spec)
            return _SpooledBuffer(row_major)


class InputSource(BufferSource):
    """Tensors that lie back to back, in this order, up to the end of an input."""

    def __init__(self, data: Input, tree: Node, tensors: list[TensorSpec], buffers: list[Readable]) -> None:
        super().__init__(tree, tensors, buffers)
        self.repeatable = data.seekable
        self._input = data
        # A known size shows the fault before a stream has been stored for nothing.
        if data.size is not None and data.position < data.size:
            raise self._overlong()

    def advance(self) -> bool:
        if not self._input.at_end():
            raise self._overlong()
        return False

    def _overlong(self) -> InvalidDataError:
        what = str(self.tensors[0]) if len(self.tensors) == 1 else "what the header lists"
        return InvalidDataError(
            f"{what} is {sum(spec.nbytes for spec in self.tensors):,} bytes, but more follow"
        )
