"""PaddlePaddle's dense-tensor and SelectedRows streams. docs/format.md gives the layout."""

import itertools
import struct
from collections.abc import Iterator, Sequence

from tensorhold.buffers.host import EMPTY
from tensorhold.buffers.source import BufferSource
from tensorhold.formats.exports import Export, Part, exportable, refuse_losses
from tensorhold.formats.inputs import Input
from tensorhold.model import limits
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import check_limit
from tensorhold.model.lod import Lod
from tensorhold.model.source import Readable, Source
from tensorhold.model.streams import Chunk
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
_HEIGHT = struct.Struct("<q")
_HEADER = "the header of a dense tensor"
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


def header_of(spec: TensorSpec) -> bytes:
    """The header of a dense stream or, for selected rows, of Paddle's stream for those."""
    header = encode_header(spec.dtype, spec.shape, spec.lod)
    if spec.rows is None:
        return header
    return (
        _OPENING.pack(0, len(spec.rows) // 8)
        + spec.rows
        + _HEIGHT.pack(spec.height)
        + header[_OPENING.size :]
    )


def read_record(data: Input) -> tuple[TensorSpec, Readable]:
    """One stream of either kind. The input is then at its end."""
    version, count = _OPENING.unpack(data.take(_OPENING.size, _HEADER))
    if version or count > limits.MAX_SELECTED_ROWS:
        raise _malformed("it does not start like one")
    lod = rows = height = None
    if _has_selected_rows(data, count):
        rows = bytes(data.take(8 * count, _HEADER))
        (height,) = _HEIGHT.unpack(data.take(_HEIGHT.size, _HEADER))
    elif count:
        lod = _read_lod(data, count)
    version, descriptor_bytes = _BODY.unpack(data.take(_BODY.size, _HEADER))
    if version:
        raise _malformed(f"its inner version is {version}, not 0")
    if not 0 < descriptor_bytes <= _MAX_DESCRIPTOR_BYTES:
        raise _malformed(f"its descriptor claims {descriptor_bytes:,} bytes")
    spec = TensorSpec(*_parse_descriptor(data.take(descriptor_bytes, _HEADER)), lod, rows=rows, height=height)
    return spec, data.elements(spec)


def _has_selected_rows(data: Input, count: int) -> bool:
    """No tag tells the kinds apart, but only this one has a body right after `count` rows and a height."""
    if count > limits.MAX_LOD_LEVELS:
        return True
    skipped = 8 * count + _HEIGHT.size
    if len(ahead := data.peek(skipped + _BODY.size)) < skipped + _BODY.size:
        return False
    version, descriptor_bytes = _BODY.unpack_from(ahead, skipped)
    return bool(version == 0 and 0 < descriptor_bytes <= _MAX_DESCRIPTOR_BYTES)


def _read_lod(data: Input, level_count: int) -> Lod:
    levels, offsets = [], 0
    for _ in range(level_count):
        (level_bytes,) = _LEVEL_SIZE.unpack(data.take(_LEVEL_SIZE.size, _HEADER))
        if level_bytes % 8:
            raise _malformed(f"a LoD level has {level_bytes:,} bytes, which is no whole number of offsets")
        check_limit("LoD offsets", offsets := offsets + level_bytes // 8, limits.MAX_LOD_OFFSETS)
        levels.append(struct.unpack(f"<{level_bytes // 8}Q", data.take(level_bytes, _HEADER)))
    return tuple(levels)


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


def _parse_descriptor(descriptor: Chunk) -> tuple[str, Shape]:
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


class _Records(BufferSource):
    """Streams back to back. Nothing says how many, so from a stream they are found a batch at a time."""

    def __init__(self, data: Input) -> None:
        self._specs: list[TensorSpec] = []
        self._found: list[Readable] = []
        super().__init__(0, self._specs, self._found)
        self.repeatable = data.seekable
        self._input = data
        self._distinct: dict[TensorSpec, TensorSpec] = {}
        self._indexes: list[int] = []
        self._extra_bytes = 0
        self._batch_start = 0
        self._add_record()
        self._add_records()

    def advance(self) -> bool:
        count = len(self._specs)
        self._found[self._batch_start :] = [EMPTY] * (count - self._batch_start)
        self._batch_start = count
        self._add_records()
        return len(self._specs) > count

    def _add_records(self) -> None:
        while self._input.catch_up() and not self._input.at_end():
            try:
                self._add_record()
            except InvalidDataError as error:
                last = self._specs[-1]
                raise type(error)(
                    f"tensor {len(self._specs) - 1}, {last}, is {last.nbytes:,} bytes, "
                    f"but what follows is not another tensor: {error}"
                ) from None
        if len(self._specs) > 1:
            self._indexes += range(len(self._indexes), len(self._specs))
            self.tree = ["list", self._indexes, None]

    def _add_record(self) -> None:
        spec, buffer = read_record(self._input)
        self._extra_bytes += len(spec.rows or b"") + 8 * sum(map(len, spec.lod or ()))
        check_limit("bytes of LoDs and row numbers", self._extra_bytes, limits.MAX_TREE_BYTES)
        check_limit("tensors", len(self._specs) + 1, limits.MAX_TENSORS)
        self._specs.append(self._distinct.setdefault(spec, spec))
        self._found.append(buffer)


def read(data: Input) -> Source:
    """Every stream up to the end of the input: a lone tensor, or a list of several."""
    return _Records(data)


def export(source: Source, lossy: bool = False) -> Export:
    """A lone tensor, or a list of them back to back."""
    name = "Paddle's dense format"
    source, keyed = exportable(source, name, lambda spec: can_hold(spec.dtype, spec.shape), lossy, lod=True)
    if not keyed:
        raise UnsupportedError(f"{name} holds tensors, and there is none that it can hold")
    if type(source.tree) is not int and (
        source.tree[0] not in ("list", "tuple") or any("/" in key for key, _ in keyed)
    ):
        refuse_losses(name, {"the key": [key for key, _ in keyed]}, lossy)
    parts: list[Part] = [part for _, tensor in keyed for part in (header_of(source.tensors[tensor]), tensor)]
    return Export(source, parts)
