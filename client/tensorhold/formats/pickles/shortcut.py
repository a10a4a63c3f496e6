"""The twenty opcodes of a small row-major array, taken in one step.

One at a time they cost more than the array's bytes, and a state dict may have 100,000 arrays. Whatever
does not fit the usual pattern exactly is left to the machine.
"""

import functools
import re
import struct
from math import prod

from tensorhold.buffers.host import HostBuffer
from tensorhold.formats.pickles.arrays import Array, Dtype
from tensorhold.model.boxes import Shape

_DIMENSION = rb"K.|M..|J...[\0-\x7f]"
_OPENING = rb"h.h.K\0\x85%(put)bh.\x87%(put)bR%(put)b\(K\x01(%(shape)b)%(put)b(h.|j....)\x89(C.|B....)"
_SHAPE = rb"(?:%b)\x85|(?:%b){2}\x86|(?:%b){3}\x87|\((?:%b){4,9}t" % ((_DIMENSION,) * 4)
_MEMOIZED = re.compile(_OPENING % {b"put": rb"\x94", b"shape": _SHAPE}, re.DOTALL)
_NUMBERED = re.compile(_OPENING % {b"put": rb"r(....)", b"shape": _SHAPE}, re.DOTALL)
_NUMBERED_CLOSING = re.compile(rb"r(....)tr(....)b", re.DOTALL)
_PLACES = struct.Struct("<6i")


@functools.lru_cache(4096)
def _parsed(dimensions: bytes, dtype_get: bytes, length: bytes) -> tuple[Shape, int, int, int]:
    """The shape, the dtype's place in the memo, the size, and the width that fits them, or else 0."""
    found = re.findall(_DIMENSION, dimensions[:-1].removeprefix(b"("), re.DOTALL)
    *shape, dtype_place, size = (int.from_bytes(code[1:], "little") for code in (*found, dtype_get, length))
    width, rest = divmod(size, count) if (count := prod(shape)) else (0, 0)
    return tuple(shape), dtype_place, size, 0 if rest else width


def take_array(data: bytes, at: int, stop: int, memo: dict[int, object]) -> tuple[Array, int] | None:
    """At a BINGET of `_reconstruct`: the array and where it ends, if that is before `stop`."""
    if opening := _MEMOIZED.match(data, at):
        dimensions, dtype_get, length = opening.groups()
    elif opening := _NUMBERED.match(data, at):
        *places, dimensions, shape_place, dtype_get, length = opening.groups()
    else:
        return None
    shape, dtype_place, size, width = _parsed(dimensions, dtype_get, length)
    dtype, start = memo[dtype_place], opening.end()
    if (end := start + size) > stop or type(dtype) is not Dtype or dtype.native_width != width:
        return None
    array, payload = Array(), data[start:end]
    array.element, array.shape, array.buffer = dtype.element, shape, HostBuffer(memoryview(payload))
    # No pickler refers again to an array's arguments or state, so None keeps their places.
    values = ((0,), None, array, shape, payload, None)
    if opening.re is _MEMOIZED and data.startswith(b"\x94t\x94b", end):
        memo.update(enumerate(values, len(memo)))
        return array, end + 4
    if opening.re is _NUMBERED and (closing := _NUMBERED_CLOSING.match(data, end)):
        numbers = _PLACES.unpack(b"".join((*places, shape_place, *closing.groups())))
        memo.update(zip(numbers, values, strict=True))
        return array, closing.end()
    return None
