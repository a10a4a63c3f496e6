"""Descriptions of tensors, apart from their elements."""

import operator
from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import Any

import msgspec
import numpy as np

from tensorhold.model import lod as lods
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.dtypes import WIDTHS
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import MAX_INTEGER, MAX_RANK, MAX_SELECTED_ROWS, check_limit

BIG_ENDIAN, PARAMETER, REQUIRES_GRAD = "big_endian", "parameter", "requires_grad"


class TensorSpec(msgspec.Struct, frozen=True, dict=True, cache_hash=True, omit_defaults=True):
    """All that is known of a tensor but its name and elements. Tensors that are alike share one."""

    dtype: str
    shape: Shape
    lod: lods.Lod | None = None
    """None for a bare tensor; otherwise it loads as a `DenseTensor`."""
    framework: str = "numpy"
    traits: tuple[str, ...] = ()
    """How the framework presented the tensor. Traits never change the stored bytes."""
    rows: bytes | None = None
    """For `SelectedRows`, the number of each row as a little-endian int64."""
    height: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in WIDTHS:
            raise UnsupportedError(f"the dtype {self.dtype} cannot be stored")
        check_limit("dimensions", len(self.shape), MAX_RANK)
        if min(self.shape, default=0) < 0:
            raise InvalidDataError(f"the shape {list(self.shape)} has a negative dimension")
        # Zeros are left out as NumPy leaves them out: it cannot make such an empty array either.
        check_limit("bytes in a tensor", prod(filter(None, self.shape)) * self.width, MAX_INTEGER)
        if self.lod:
            lods.require_valid(self.lod, self.shape)
        if self.rows is not None or self.height is not None:
            if self.rows is None or len(self.rows) % 8 or self.height is None or self.lod is not None:
                raise InvalidDataError("SelectedRows have rows and a height, and no LoD")
            check_limit("selected rows", len(self.rows) // 8, MAX_SELECTED_ROWS)
            check_limit("rows of height", abs(self.height), MAX_INTEGER)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @cached_property
    def is_bare(self) -> bool:
        """Whether it loads as a framework's tensor, without a wrapper."""
        return self.lod is None and self.rows is None

    @cached_property
    def width(self) -> int:
        return WIDTHS[self.dtype]

    @cached_property
    def nbytes(self) -> int:
        return prod(self.shape) * self.width

    def size_of(self, box: Box | None) -> int:
        return self.nbytes if box is None else box.size * self.width

    def replace(self, **changes: Any) -> "TensorSpec":
        return TensorSpec(**{**msgspec.structs.asdict(self), **changes})


def _shape_of(data: Any, holder: object) -> Shape:
    if not hasattr(data, "shape"):
        raise UnsupportedError(f"a {type(holder).__name__} holds a tensor, not a {type(data).__name__}")
    return tuple(data.shape)


def _integers(what: str, values: Any) -> list[int]:
    try:
        numbers = list(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
        if max(map(abs, numbers), default=0) <= MAX_INTEGER:
            return numbers
    except TypeError:
        pass
    raise InvalidDataError(f"{what} must be whole numbers of 64 bits")


class DenseTensor:
    """A tensor of any framework, with a LoD: offsets that group its rows into nested sequences."""

    def __init__(self, data: Any, lod: Iterable[Iterable[int]] = ()) -> None:
        frozen, shape = lods.freeze(lod), _shape_of(data, self)
        if frozen:
            lods.require_valid(frozen, shape)
        self.data = data
        self.lod = [list(level) for level in frozen]

    def describe(self, data: TensorSpec) -> TensorSpec:
        return data.replace(lod=lods.freeze(self.lod))

    def __repr__(self) -> str:
        return f"DenseTensor({self.data!r}, lod={self.lod!r})"


class SelectedRows:
    """Some rows of a tensor that has `height` rows. As in Paddle, they may repeat and be in any order."""

    def __init__(self, data: Any, rows: Iterable[int], height: int) -> None:
        _shape_of(data, self)
        self.data = data
        self.rows = _integers("rows", rows)
        (self.height,) = _integers("height and rows", [height])

    def describe(self, data: TensorSpec) -> TensorSpec:
        checked = SelectedRows(self.data, self.rows, self.height)
        return data.replace(rows=np.array(checked.rows, "<i8").tobytes(), height=checked.height)

    def __repr__(self) -> str:
        return f"SelectedRows({self.data!r}, rows={self.rows!r}, height={self.height})"


class Shard:
    """The box at `offset` of a larger tensor."""

    def __init__(self, data: Any, offset: Iterable[int], global_shape: Iterable[int]) -> None:
        shape = _shape_of(data, self)
        self.data = data
        self.offset = tuple(_integers("offset", offset))
        self.global_shape = tuple(_integers("global_shape", global_shape))
        if len(self.offset) != len(shape) or not Box(self.offset, shape).lies_in(self.global_shape):
            raise InvalidDataError(
                f"a shard of {list(shape)} at {list(self.offset)} lies outside {list(self.global_shape)}"
            )

    @property
    def box(self) -> Box:
        return Box(self.offset, tuple(self.data.shape))

    def __repr__(self) -> str:
        return f"Shard({self.data!r}, offset={self.offset}, global_shape={self.global_shape})"


class Shards:
    """Several boxes of one tensor that one process holds, as it does with several devices."""

    def __init__(self, parts: Iterable[Shard]) -> None:
        self.parts = list(parts)
        if len({part.global_shape for part in self.parts}) != 1:
            raise InvalidDataError("Shards are one or more of Shard, with one global shape")


Wrapper = DenseTensor | SelectedRows


def wrapped(tensor: Any, spec: TensorSpec) -> Any:
    """A tensor in the wrapper that carries the rest of its description, if it needs one."""
    if spec.rows is not None and spec.height is not None:
        return SelectedRows(tensor, np.frombuffer(spec.rows, "<i8"), spec.height)
    return tensor if spec.lod is None else DenseTensor(tensor, spec.lod)
