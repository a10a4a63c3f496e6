"""Stand-ins for NumPy's pickled objects.

NumPy's own `__setstate__` methods trust their input: a forged dtype makes them read bytes as pointers.
So a file's state never reaches them. It is checked here, and only plain numbers get through.
"""

import functools
import re
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.host import HostBuffer, StridedBuffer
from tensorhold.formats.deferred import DeferredBuffer
from tensorhold.model import dtypes
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.limits import MAX_RANK
from tensorhold.model.source import Readable
from tensorhold.model.streams import scratch

WAY_OUT = "pass allow_pickle=True if you trust its writer, since it can run any code"
NOTE = "tensorhold"
"""The key, in a dtype's metadata, of what Paddle's layout has no place for. Paddle ignores it."""

_PLAIN_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|U\d{1,6}")


class Span:
    """Bytes that are still in the file."""

    __slots__ = ("buffer", "is_mutable", "size")

    def __init__(self, buffer: Readable, size: int, is_mutable: bool) -> None:
        self.buffer, self.size, self.is_mutable = buffer, size, is_mutable

    def __len__(self) -> int:
        return self.size


def _whole(buffer: Readable, size: int) -> memoryview:
    buffer.copy_out(0, memory := scratch(size))
    return memory


def _readable(data: object) -> Readable:
    if type(data) is Span:
        return data.buffer
    # Python 2 had no bytes apart from text.
    return HostBuffer(memoryview(data.encode("latin-1") if type(data) is str else data))  # type: ignore[arg-type]


def bytes_of(data: Any) -> bytes:
    return bytes(_whole(_readable(data), len(data)))


class Element(NamedTuple):
    dtype: np.dtype[Any]
    name: str
    note: object


def element_of(dtype: np.dtype[Any]) -> Element:
    return Element(dtype, dtype.name, dtype.metadata.get(NOTE) if dtype.metadata else None)


class Dtype:
    __slots__ = ("element", "native_width")

    def __init__(self, code: object, align: object = False, copy: object = False) -> None:
        if type(code) is not str or not _PLAIN_CODE.fullmatch(code):
            shown = code[:40] if type(code) is str else type(code).__name__
            raise UnsupportedError(f"the pickle has the NumPy dtype {shown!r}, which is no number; {WAY_OUT}")
        self.element = element_of(np.dtype(code))
        self.native_width: int | None = None

    def build(self, state: tuple[Any, ...]) -> None:
        _, order, subarray, names, fields, _, _, _, *rest = state
        if order not in ("<", ">", "|", "=") or not (subarray is names is fields is None):
            raise ValueError("a dtype of plain numbers claims a structure")
        note = rest[0].get(NOTE) if rest and type(rest[0]) is dict else None
        self.element = Element(self.element.dtype.newbyteorder(order), self.element.name, note)
        self.native_width = dtypes.WIDTHS.get(self.element.name) if self.element.dtype.isnative else None


class Array:
    __slots__ = ("buffer", "element", "shape")

    element: Element
    shape: Shape
    buffer: Readable

    def build(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, column_major, data = state
        if type(shape) is not tuple or len(shape) > MAX_RANK or type(dtype) is not Dtype:
            raise ValueError("an array has no proper shape or dtype")
        if not all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
            raise ValueError("an array has a dimension that is no count")
        self.element, self.shape, self.buffer = dtype.element, shape, _readable(data)
        if self.element.name not in dtypes.WIDTHS:
            raise UnsupportedError(f"the pickle has an array of text; {WAY_OUT}")
        kind, size = self.element.dtype, len(data)
        if prod(shape) * kind.itemsize != size:
            raise ValueError(f"a {kind.name} array of shape {list(shape)} comes with {size:,} bytes")
        if size and (column_major or not kind.isnative):
            order = "F" if column_major else "C"
            self.buffer = DeferredBuffer(functools.partial(_strided, self.buffer, shape, kind, order), size)

    @classmethod
    def of(cls, live: "NDArray[Any] | Array") -> "Array":
        if isinstance(live, Array):
            return live
        array = cls()
        array.element, array.shape, array.buffer = element_of(live.dtype), live.shape, StridedBuffer(live)
        return array


def _strided(
    buffer: Readable, shape: Shape, dtype: np.dtype[Any], order: Any, axes: Shape | None = None
) -> Readable:
    array: NDArray[Any] = np.ndarray(shape, dtype, _whole(buffer, prod(shape) * dtype.itemsize), order=order)
    return StridedBuffer(array if axes is None else array.transpose(axes))


def from_buffer(data: object, dtype: object, shape: object, order: object, axes: Any = None) -> Array:
    """Protocol 5's form. Order "K" is that of a row-major array whose axes are then permuted."""
    if order not in ("C", "F", "K") or (order == "K") == (axes is None):
        raise ValueError("an array is neither row-major, column-major nor permuted")
    array = Array()
    array.build((1, shape, dtype, order == "F", data))
    if order == "K":
        stored, kind = array.shape, array.element.dtype
        if any(type(axis) is not int for axis in axes) or sorted(axes) != list(range(len(stored))):
            raise ValueError("an array's axes are no permutation")
        array.shape = tuple(stored[axis] for axis in axes)
        if size := prod(stored) * kind.itemsize:
            permuted = functools.partial(_strided, _readable(data), stored, kind, "C", tuple(axes))
            array.buffer = DeferredBuffer(permuted, size)
    return array


def scalar(dtype: object, data: Any = b"") -> object:
    if type(dtype) is not Dtype or len(data) != (kind := dtype.element.dtype).itemsize:
        raise ValueError("a NumPy scalar does not match its dtype")
    if kind.kind == "U":
        return np.str_(bytes_of(data).decode("utf-32-be" if kind.byteorder == ">" else "utf-32-le"))
    return np.frombuffer(bytes_of(data), kind)[0]
