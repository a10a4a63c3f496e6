"""Buffers over host memory."""

import ctypes
import mmap
import sys
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.boxed import BoxedBuffer
from tensorhold.model.boxes import Box
from tensorhold.model.limits import MIB

# Slicing one view of the address space is five times faster than making a view for each tensor.
# It starts at 1 because a buffer's address may not be null.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * (sys.maxsize - 1)).from_address(1)).cast("B")
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

HUGE_PAGE_BYTES = 2 * MIB
_TILE_COLUMNS = 32


class HostBuffer(msgspec.Struct, gc=False):
    """Contiguous bytes."""

    view: memoryview
    owner: object = None
    """Whatever keeps the memory alive, if the view does not."""

    def copy_in(self, offset: int, data: memoryview) -> None:
        self.view[offset : offset + len(data)] = data

    def copy_out(self, offset: int, into: memoryview) -> None:
        data = self.view[offset : offset + len(into)]
        if len(into) > MIB:
            np.copyto(np.asarray(into), data)  # which lets other threads run
        else:
            into[:] = data


EMPTY = HostBuffer(memoryview(bytearray()))


def at_address(address: int, size: int, owner: object) -> HostBuffer:
    return HostBuffer(_ADDRESS_SPACE[address - 1 : address - 1 + size], owner)


def fresh_at_address(address: int, size: int, owner: object) -> HostBuffer:
    """As `at_address`, for memory that is about to be filled: huge pages spare most of its page faults."""
    if size >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = address % mmap.PAGESIZE
        _madvise(address - slack, size + slack, mmap.MADV_HUGEPAGE)
    return at_address(address, size, owner)


class StridedBuffer(BoxedBuffer):
    """An array in any order, in either byte order."""

    def __init__(self, array: NDArray[Any], owner: object = None) -> None:
        super().__init__(array.shape, array.itemsize)
        self._array = array
        self._owner = owner
        self._stored_dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("<")

    def read_box(self, box: Box, into: memoryview) -> None:
        _copy(np.ndarray(box.shape, self._stored_dtype, into), self._array[box.index])

    def write_box(self, box: Box, data: memoryview) -> None:
        _copy(self._array[box.index], np.ndarray(box.shape, self._stored_dtype, data))


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    transposed = source.ndim > 1 and abs(source.strides[-1]) > 64 and source.shape[-1] > _TILE_COLUMNS
    if not transposed or source.size // source.shape[-1] < _TILE_COLUMNS:
        target[...] = source
        return
    # NumPy would fetch a cache line for each element. Narrow tiles use the whole line while it is there.
    for start in range(0, source.shape[-1], _TILE_COLUMNS):
        target[..., start : start + _TILE_COLUMNS] = source[..., start : start + _TILE_COLUMNS]
