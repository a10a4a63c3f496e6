"""PaddlePaddle's dense-tensor stream. docs/format.md gives the layout."""

import itertools
import struct
from collections.abc import Generator, Iterator, Sequence

from tensorhold.model import limits
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import check_limit
from tensorhold.model.lod import Lod
from tensorhold.model.source import Source
from tensorhold.model.streams import Chunk, Reader, fill, scratch
from tensorhold.model.tensors import TensorSpec

TYPE_NUMBERS = {
    "bool": 0,
    "int16": 1,
    "int32": 2,
    "int64": 3,
    "float16": 4,
    "float32": 5,
    "float64": 6,
    "uint8": 20,
    "int8": 21,
    "bfloat16": 22,
    "complex64": 23,
    "complex128": 24,
    "float8_e4m3fn": 32,
    "float8_e5m2": 33,
    "uint16": 36,
    "uint32": 37,
    "uint64": 38,
}
_DTYPES = {number: dtype for dtype, number in TYPE_NUMBERS.items()}
MAX_RANK = 9
ALIGNMENT = 64

_MAX_DESCRIPTOR_BYTES = 64 * limits.KIB
_OPENING = struct.Struct("<IQ")  # version, count of LoD levels
_LEVEL_SIZE = struct.Struct("<Q")
_BODY = struct.Struct("<Ii")  # version, size of the descriptor

# Protobuf tags: the field's number, then three bits for its wire type.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_TYPE_TAG, _DIM_TAG, _PACKED_DIMS_TAG = 1 << 3 | _VARINT, 2 << 3 | _VARINT, 2 << 3 | _SIZED
_PADDING_TAG = 15 << 3 | _SIZED


def can_hold(dtype: str, shape: Shape) -> bool:
    return dtype in TYPE_NUMBERS and len(shape) <= MAX_RANK


def encode_header(
    dtype: str, shape: Sequence[int], lod: Lod | None = None, *, align_from: int | None = None
) -> bytes:
    """All that comes before the elements, byte for byte as Paddle writes it.

    For a header that starts at `align_from`, a field that readers skip moves the elements to a boundary.
    """
    if not can_hold(dtype, tuple(shape)):
        raise UnsupportedError(f"Paddle's dense format has no {dtype} tensors of {len(shape)} dimensions")
    head = bytearray(_OPENING.pack(0, len(lod or ())))
    for level in lod or ():
        head += struct.pack(f"<Q{len(level)}Q", 8 * len(level), *level)
    descriptor = bytearray((_TYPE_TAG, TYPE_NUMBERS[dtype]))
    for length in shape:
        descriptor.append(_DIM_TAG)
        while length > 0x7F:
            descriptor.append(length & 0x7F | 0x80)
            length >>= 7
        descriptor.append(length)
    if align_from is not None and (
        gap := -(align_from + len(head) + _BODY.size + len(descriptor)) % ALIGNMENT
    ):
        padding = (gap - 2) % ALIGNMENT
        descriptor += bytes((_PADDING_TAG, padding)) + bytes(padding)
    return bytes(head + _BODY.pack(0, len(descriptor)) + descriptor)


def read_header(reader: Reader) -> tuple[TensorSpec, int]:
    """Read up to the elements. Returns their description, and the size of the header."""
    size = 0

    def take(count: int) -> memoryview:
        nonlocal size
        data = scratch(count)
        size += (found := fill(reader, data))
        if found < count:
            raise _malformed(f"it ends after {size:,} bytes, inside its header" if size else "it is empty")
        return data

    version, level_count = _OPENING.unpack(take(_OPENING.size))
    if version or level_count > limits.MAX_LOD_LEVELS:
        raise _malformed("it does not start like one")
    levels, offsets = [], 0
    for _ in range(level_count):
        (level_bytes,) = _LEVEL_SIZE.unpack(take(_LEVEL_SIZE.size))
        if level_bytes % 8:
            raise _malformed(f"a LoD level has {level_bytes:,} bytes, which is no whole number of offsets")
        check_limit("LoD offsets", offsets := offsets + level_bytes // 8, limits.MAX_LOD_OFFSETS)
        levels.append(struct.unpack(f"<{level_bytes // 8}Q", take(level_bytes)))
    version, descriptor_bytes = _BODY.unpack(take(_BODY.size))
    if version:
        raise _malformed(f"its inner version is {version}, not 0")
    if not 0 < descriptor_bytes <= _MAX_DESCRIPTOR_BYTES:
        raise _malformed(f"its descriptor claims {descriptor_bytes:,} bytes")
    dtype, shape = _parse_descriptor(take(descriptor_bytes))
    return TensorSpec(dtype, shape, tuple(levels) or None), size


def _malformed(why: str) -> InvalidDataError:
    return InvalidDataError(f"not a Paddle dense tensor: {why}")


def _varint(first: int, rest: Iterator[int]) -> int:
    """A signed 64-bit varint."""
    value = 0
    for shift, byte in zip(range(0, 70, 7), itertools.chain([first], rest), strict=False):
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (value + (1 << 63)) % (1 << 64) - (1 << 63)
    raise _malformed("its descriptor has a broken number")


def _parse_descriptor(descriptor: memoryview) -> tuple[str, Shape]:
    rest = iter(descriptor)
    number: int | None = None
    shape: list[int] = []
    for first in rest:
        tag = _varint(first, rest)
        if tag & 7 in (_VARINT, _SIZED):
            value = _varint(next(rest, 0x80), rest)
        elif tag & 7 in (_FIXED64, _FIXED32):
            value = 8 if tag & 7 == _FIXED64 else 4
        else:
            raise _malformed("its descriptor has a field of an unknown kind")
        if tag == _TYPE_TAG:
            number = value
        elif tag == _DIM_TAG:
            shape.append(value)
        elif tag & 7 != _VARINT:
            field = bytes(itertools.islice(rest, max(value, 0)))
            if len(field) != value:
                raise _malformed("its descriptor is cut off")
            if tag == _PACKED_DIMS_TAG:
                packed = iter(field)
                shape += [_varint(start, packed) for start in packed]
    if number not in _DTYPES:
        raise _malformed("it has no dtype" if number is None else f"{number} is not the number of a dtype")
    if len(shape) > MAX_RANK:
        raise _malformed(f"it has {len(shape)} dimensions, and the format allows {MAX_RANK}")
    return _DTYPES[number], tuple(shape)


def write(source: Source, tensor: int) -> tuple[int, Generator[Chunk, None, None]]:
    """One tensor of a source as a dense stream: its size, and its bytes."""
    spec = source.tensors[tensor]
    header = encode_header(spec.dtype, spec.shape, spec.lod)

    def chunks() -> Generator[Chunk, None, None]:
        yield header
        yield from source.chunks(tensor)

    return len(header) + spec.nbytes, chunks()


class DenseStream(Source):
    """A lone tensor that is read as it arrives. `length` is the size of the stream, if it is known."""

    repeatable = False

    def __init__(self, reader: Reader, length: int | None = None) -> None:
        spec, header_bytes = read_header(reader)
        super().__init__(0, [spec])
        self._reader = reader
        self._consumed = 0
        if length is not None and length - header_bytes != spec.nbytes:
            raise self._wrong_size(f"{length - header_bytes:,} follow")
        self._check_end()

    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        spec = self.tensors[tensor]
        size = spec.nbytes if box is None else box.size * spec.width
        staging = scratch(min(size, limits.BLOCK_BYTES))
        for offset in range(0, size, limits.BLOCK_BYTES):
            chunk = staging[: size - offset]
            self._consumed += (found := fill(self._reader, chunk))
            if found < len(chunk):
                raise self._wrong_size(f"it is cut off after {self._consumed:,}")
            self._check_end()
            yield chunk

    def _check_end(self) -> None:
        if self._consumed == self.tensors[0].nbytes and self._reader.readinto(scratch(1)):
            raise self._wrong_size("more follow")

    def _wrong_size(self, found: str) -> InvalidDataError:
        spec = self.tensors[0]
        return InvalidDataError(
            f"the header of the dense tensor says {spec.dtype} {list(spec.shape)}, "
            f"which is {spec.nbytes:,} bytes, but {found}"
        )
