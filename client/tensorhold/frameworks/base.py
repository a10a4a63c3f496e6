"""What an adapter does. Only adapters touch a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from tensorhold.buffers.host import StridedBuffer, at_address
from tensorhold.model.dtypes import opaque
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import TensorSpec


class Memory(msgspec.Struct, frozen=True, gc=False):
    """Where a tensor's elements lie. Tensors of equal memory are tied."""

    address: int
    """For a tensor without elements, the identity of the object."""
    spec: TensorSpec
    strides: tuple[int, ...] | None = None
    """In bytes, unless the tensor is contiguous."""
    reading: Hashable = None
    """Whatever else decides the values: a device, or a lazy negation."""

    @property
    def span(self) -> tuple[int, int]:
        if self.strides is None:
            return self.address, self.address + self.spec.nbytes
        reaches = [
            (length - 1) * stride for length, stride in zip(self.spec.shape, self.strides, strict=True)
        ]
        start = self.address + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + self.spec.width

    @property
    def overlaps_itself(self) -> bool:
        if self.strides is None:
            return False
        covered = self.spec.width
        for stride, length in sorted(zip(map(abs, self.strides), self.spec.shape, strict=True)):
            if length > 1 and stride < covered:
                return True
            covered += (length - 1) * stride
        return False


def in_bytes(strides: Sequence[int], spec: TensorSpec) -> tuple[int, ...]:
    return tuple(stride * spec.width for stride in strides)


def strided_buffer(memory: Memory, owner: object) -> Buffer:
    start, stop = memory.span
    view, spec = at_address(start, stop - start, owner).view, memory.spec
    return StridedBuffer(
        np.ndarray(spec.shape, opaque(spec.width), view, memory.address - start, memory.strides), owner
    )


Adopted = tuple[TensorSpec, Buffer, Memory, str | None]
"""A live tensor's description, bytes, memory and name."""

Allocate = Callable[[], tuple[Any, Buffer]]

SPEC_CACHE_SIZE = 4096


class ObjectCodec(NamedTuple):
    """How a framework's own value becomes MessagePack values, and comes back from them."""

    kind: type
    reduce: Callable[[Any], object]
    revive: Callable[[Any], object]


class Framework(ABC):
    name: ClassVar[str]
    tensor_type: ClassVar[type]
    holder_types: ClassVar[tuple[type, ...]] = ()
    """Other types that hold a tensor."""
    objects: ClassVar[Mapping[str, ObjectCodec]]

    def unwrap(self, value: Any) -> Any:
        """A tensor, or one of our wrappers, for a value of one of `holder_types`."""
        return value

    @abstractmethod
    def adopt(self, tensor: Any) -> Adopted:
        """Reach a tensor's memory without copying or changing it, or raise UnsupportedError."""

    @abstractmethod
    def allocator(self, spec: TensorSpec) -> Allocate:
        """A maker of fresh, unfilled tensors on the default device. Raises UnsupportedError."""

    def present(self, tensor: Any, spec: TensorSpec, name: str | None) -> Any:
        """Give a fresh tensor the traits and name that it was saved with, without moving its memory."""
        return tensor

    def is_writable(self, tensor: Any) -> bool:
        return True

    def written(self, tensors: Sequence[Any]) -> None:  # noqa: B027
        """Tell the framework that these tensors changed behind its back."""
