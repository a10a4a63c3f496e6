"""Descriptions of tensors, apart from their elements."""

from collections.abc import Iterable
from functools import cached_property
from math import prod
from typing import Any

import msgspec

from tensorhold.model import lod as lods
from tensorhold.model.boxes import Shape
from tensorhold.model.dtypes import WIDTHS
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import MAX_INTEGER, MAX_RANK, check_limit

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

    @cached_property
    def width(self) -> int:
        return WIDTHS[self.dtype]

    @cached_property
    def nbytes(self) -> int:
        return prod(self.shape) * self.width

    def replace(self, **changes: Any) -> "TensorSpec":
        return TensorSpec(**{**msgspec.structs.asdict(self), **changes})


class DenseTensor:
    """A tensor of any framework, with a LoD: offsets that group its rows into nested sequences."""

    def __init__(self, data: Any, lod: Iterable[Iterable[int]] = ()) -> None:
        frozen = lods.freeze(lod)
        if not hasattr(data, "shape"):
            raise UnsupportedError(f"a DenseTensor holds a tensor, not a {type(data).__name__}")
        if frozen:
            lods.require_valid(frozen, tuple(data.shape))
        self.data = data
        self.lod = [list(level) for level in frozen]

    def __repr__(self) -> str:
        return f"DenseTensor({self.data!r}, lod={self.lod!r})"
