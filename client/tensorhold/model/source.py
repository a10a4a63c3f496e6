"""The seams for tensor bytes: a `Buffer` holds them, and a `Source` gives them out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import msgspec

from tensorhold.model.boxes import Box
from tensorhold.model.streams import Chunk
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node


class Sink(Protocol):
    """Takes the row-major, little-endian bytes of a tensor, or of a box of one.

    Offsets and lengths are whole elements. Threads may work on different ranges at once.
    """

    @property
    def view(self) -> memoryview | None:
        """The bytes themselves, if they lie in host memory in that very form."""

    def copy_in(self, offset: int, data: memoryview) -> None: ...


class Readable(Protocol):
    """Gives the bytes that a `Sink` takes."""

    @property
    def view(self) -> memoryview | None: ...

    def copy_out(self, offset: int, into: memoryview) -> None: ...


class Buffer(Sink, Readable, Protocol):
    """A tensor's memory as flat bytes, whatever its device and layout."""


class Want(msgspec.Struct, gc=False):
    """A box of a tensor (None for all of it), and where its bytes go."""

    tensor: int
    box: Box | None
    into: Sink


class Source(ABC):
    """A tree and its tensors: live state, a file, a request's body or a stored version."""

    repeatable = True
    """If not, the tensors can be read only once, in order."""

    def __init__(
        self, tree: Node, tensors: Sequence[TensorSpec], names: dict[int, str] | None = None
    ) -> None:
        self.tree = tree
        self.tensors = tensors
        self.names = names or {}
        self.shards: dict[int, list[Box]] = {}
        """For the tensors that are here in boxes, perhaps not all of them, those boxes."""
        self.model_buffers: list[str] = []
        """The keys of a model's buffers, such as batch-norm statistics."""
        self.by_parameter: list[str] = []
        """The keys of an optimizer's dicts that have an entry for each of its parameters."""
        self.on_device: set[int] = set()
        """The tensors that cross a bus each time they are read."""

    def boxes(self, tensor: int) -> list[Box]:
        """What this source has of a tensor's elements."""
        boxes = self.shards.get(tensor, [Box.whole(self.tensors[tensor].shape)])
        return [box for box in boxes if box.size]

    def views(self, first: int = 0) -> Sequence[memoryview | None]:
        """From this tensor on, the bytes of each that can be had without a copy and a call of its own."""
        return [None] * (len(self.tensors) - first)

    def advance(self) -> bool:
        """Once all tensors so far are read from a stream: add any that follow, or check that it ends."""
        return False

    @abstractmethod
    def chunks(self, tensor: int, box: Box | None = None) -> Iterator[Chunk]:
        """The row-major bytes of a box, in chunks of whole elements."""

    def read(self, wants: Iterable[Want]) -> None:
        """Deliver many boxes, in whichever order is fastest."""
        for want in wants:
            offset = 0
            for chunk in self.chunks(want.tensor, want.box):
                want.into.copy_in(offset, memoryview(chunk))
                offset += len(chunk)
