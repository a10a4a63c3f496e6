"""What an adapter does. Only adapters touch a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from tensorhold.buffers.devices import Device
from tensorhold.buffers.host import StridedBuffer, at_address
from tensorhold.frameworks.stateful import Optimizer, Stateful
from tensorhold.model.boxes import Shape
from tensorhold.model.dtypes import opaque
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer
from tensorhold.model.tensors import Shard, Shards, TensorSpec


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


class Distributed(UnsupportedError):
    """`adopt` met a tensor that is spread over devices, and `local_part` has what is here of it."""

    def __init__(self, message: str = "it is a distributed tensor, which cannot be used here") -> None:
        super().__init__(message)


def no_shard(empty: Any, shape: Shape) -> Shard:
    """What a rank has of a tensor that lies on other ranks."""
    if not shape:
        raise UnsupportedError("it is a scalar on a mesh without this rank; leave it out here")
    return Shard(empty, [0] * len(shape), shape)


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
    immutable_types: ClassVar[tuple[type, ...]] = ()
    """If tensors cannot be filled, the types that `into=` replaces with new ones."""
    objects: ClassVar[Mapping[str, ObjectCodec]]

    def unwrap(self, value: Any) -> Any:
        """A tensor, or one of our wrappers, for a value of one of `holder_types`."""
        return value

    @abstractmethod
    def adopt(self, tensor: Any) -> Adopted:
        """Reach a tensor's memory without copying or changing it, or raise UnsupportedError."""

    def reaches(self, device: Device | None) -> bool:
        """Whether the framework is one for such a device, or without one, has a default device."""
        return True

    @abstractmethod
    def allocator(self, spec: TensorSpec, device: Device | None = None) -> Allocate:
        """A maker of fresh, unfilled tensors, by default on the default device. Raises UnsupportedError."""

    def present(self, tensor: Any, spec: TensorSpec, name: str | None) -> Any:
        """Give a fresh tensor the traits and name that it was saved with, without moving its memory."""
        return tensor

    def local_part(self, tensor: Any) -> Any:
        """Of a distributed tensor: a plain one if it is replicated, and otherwise a `Shard` or `Shards`."""
        raise Distributed

    def traits(self, tensor: Any) -> tuple[str, ...]:
        """Those traits of a distributed tensor that its shards lack."""
        return ()

    def view(self, value: Any) -> Stateful | Optimizer | None:
        """For the framework's models and optimizers, among the objects with a state dict."""
        return None

    def freeze(self, filled: Any, spec: TensorSpec, device: Device | None = None) -> Any:
        """With `immutable_types`: the tensor for what `allocator` made, once that is filled."""
        return filled

    def stand_in(self, target: Any, stored: TensorSpec) -> tuple[Shards, Callable[[], Any]]:
        """With `immutable_types`: what to fill for a target, and how to make its successor from that."""
        raise UnsupportedError(f"{self.name} fills its tensors in place")

    def open_node(self, value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]:
        """The children of a container that is registered with the framework, and how to make another."""
        raise UnsupportedError(f"{self.name} has no containers of its own")

    def is_writable(self, tensor: Any) -> bool:
        return True

    def written(self, tensors: Sequence[Any]) -> None:  # noqa: B027
        """Tell the framework that these tensors changed behind its back."""
