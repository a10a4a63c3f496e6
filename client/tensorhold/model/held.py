"""What the ranks hold, in a form of which a million pieces fit into the server."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from tensorhold.model.boxes import Box
from tensorhold.model.checksums import digest
from tensorhold.model.manifest import from_column
from tensorhold.model.meetings import Holding
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node

_encode = msgspec.msgpack.encode


class Part(msgspec.Struct, array_like=True, gc=False):
    """A `HeldPiece` in fewer bytes."""

    tensor: int
    numbers: tuple[int, ...]
    """The offset and then the shape of its box, if that is less than the tensor."""
    digests: bytes

    @property
    def box(self) -> Box | None:
        half = len(self.numbers) // 2
        return Box(self.numbers[:half], self.numbers[half:]) if half else None


_decode_pieces = msgspec.msgpack.Decoder(list[Part]).decode


def pieces_in(documents: Iterable[bytes]) -> Iterator[Part]:
    """Of encoded lists of pieces, only one of which is objects at a time."""
    return (piece for document in documents for piece in _decode_pieces(document))


class Held(NamedTuple):
    """One rank's `Holding`."""

    tree: Node
    tensors: list[TensorSpec]
    names: dict[int, str]
    sharded: frozenset[int]
    documents: bytearray
    """All ranks' lists of pieces, encoded. As one block, they go back to the system when they are freed."""
    bounds: "array[int]"
    """Where each tensor's list lies. A tensor without pieces takes no bytes."""

    def pieces(self, tensor: int) -> list[Part]:
        document = self.documents[self.bounds[tensor] : self.bounds[tensor + 1]]
        return _decode_pieces(document) if document else []


class Holdings:
    """Ranks mostly have the same keys and shapes, so whatever is equal is kept once."""

    def __init__(self) -> None:
        self.ranks: list[Held] = []
        self.model_buffers: set[str] = set()
        self.by_parameter: set[str] = set()
        self._documents = bytearray()
        self._known: dict[bytes, Any] = {}
        self._specs: dict[TensorSpec, TensorSpec] = {}
        self._sets: dict[frozenset[int], frozenset[int]] = {}

    def add(self, holding: Holding) -> None:
        """Take the next rank's."""
        manifest, sharded = holding.manifest, frozenset(holding.sharded)
        specs = [self._specs.setdefault(spec, spec) for spec in manifest.specs]
        tensors = [specs[number] for number in from_column(manifest.spec_column).tolist()]
        by_tensor: list[list[Part]] = [[] for _ in tensors]
        for piece in holding.pieces:
            numbers = piece.box.offset + piece.box.shape if piece.box else ()
            by_tensor[piece.tensor].append(Part(piece.tensor, numbers, piece.digests))
        documents, bounds = self._documents, array("q", [len(self._documents)])
        for pieces in by_tensor:
            documents += _encode(pieces) if pieces else b""
            bounds.append(len(documents))
        tree, names = self._shared(manifest.tree), self._shared(manifest.tensor_names)
        sharded = self._sets.setdefault(sharded, sharded)
        self.ranks.append(Held(tree, tensors, names, sharded, documents, bounds))
        self.model_buffers.update(manifest.model_buffers)
        self.by_parameter.update(holding.by_parameter)

    def _shared(self, value: Any) -> Any:
        if type(value) not in (list, dict):
            return value
        if (known := self._known.get(identity := digest(_encode(value)))) is None:
            known = self._known[identity] = list(map(self._shared, value)) if type(value) is list else value
        return known
