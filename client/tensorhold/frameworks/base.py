"""What an adapter does. Only adapters touch a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tensorhold.model.source import Buffer
from tensorhold.model.tensors import TensorSpec

Adopted = tuple[TensorSpec, Buffer, Hashable, str | None]
"""A live tensor's description, memory, identity and name. Tensors of equal identity are tied."""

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

    @abstractmethod
    def unwritable(self, tensor: Any) -> str | None:
        """Why a tensor cannot be filled in place, if it cannot."""

    def written(self, tensors: Sequence[Any]) -> None:  # noqa: B027
        """Tell the framework that these tensors changed behind its back."""


def repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> str | None:
    if (
        0 in strides
        and 0 not in shape
        and any(n > 1 and not step for n, step in zip(shape, strides, strict=True))
    ):
        return "it is a broadcast view, whose elements share memory"
    return None
