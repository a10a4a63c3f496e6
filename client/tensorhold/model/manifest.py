"""The manifest: a version's tree and tensors, and where their bytes lie.

Anything that exists once per tensor or piece is a column of little-endian 64-bit integers, so that a
million pieces cost no million objects.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import msgspec
import numpy as np

from tensorhold.model import limits
from tensorhold.model.boxes import Box, stretched_volume
from tensorhold.model.checksums import DIGEST_BYTES, Integers, block_counts, blocks_of, decoded, digest
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.limits import check_limit
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.build import check_grammar
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import check_key_lengths, tensor_indexes, tensor_keys


def to_column(values: Sequence[int] | Integers) -> bytes:
    return np.asarray(values, "<i8").tobytes()


def from_column(column: bytes) -> Integers:
    _require(len(column) % 8 == 0, "a column of integers is cut off")
    return np.frombuffer(column, "<i8")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidDataError(fault)


def _all_below(values: Integers, limit: int) -> bool:
    return not len(values) or bool(values.min() >= 0 and values.max() < limit)


def decode_tree(document: bytes) -> Node:
    return decoded(document, Any, "the tree")


class Layout(msgspec.Struct, frozen=True, dict=True):
    """Where the elements of each record lie in a pack. The gaps are the records' headers."""

    size: int
    start_column: bytes
    size_column: bytes

    @cached_property
    def starts(self) -> Integers:
        return from_column(self.start_column)

    @cached_property
    def sizes(self) -> Integers:
        return from_column(self.size_column)

    @cached_property
    def first_blocks(self) -> Integers:
        """The number of each record's first block, and then the count of all blocks."""
        return np.concatenate([[0], block_counts(self.sizes).cumsum()])

    @cached_property
    def blocks(self) -> tuple[Integers, Integers]:
        return blocks_of(self.starts, self.sizes)

    def check(self) -> None:
        check_limit("bytes in a pack", self.size, limits.MAX_PACK_BYTES)
        starts, sizes = self.starts, self.sizes
        _require(len(starts) == len(sizes) > 0, "a pack's layout lists no records, or is uneven")
        inside = _all_below(starts, self.size) and _all_below(sizes - 1, self.size)
        _require(inside and starts[-1] + sizes[-1] == self.size, "a record lies outside its pack")
        _require((starts[1:] >= (starts + sizes)[:-1]).all(), "the records of a pack overlap")


class PackIndex(msgspec.Struct, frozen=True):
    """What a pack holds: its layout, and the checksum of each block."""

    id: str
    layout: Layout
    digests: bytes

    @property
    def fingerprint(self) -> bytes:
        layout = self.layout
        counts = to_column([layout.size, len(layout.starts)])
        return digest(b"".join([counts, layout.start_column, layout.size_column, self.digests]))

    def block_digests(self, blocks: Integers | slice) -> list[bytes]:
        found: list[bytes] = np.frombuffer(self.digests, f"V{DIGEST_BYTES}")[blocks].tolist()
        return found

    def record_digests(self) -> list[bytes]:
        if (
            len(self.digests)
            == DIGEST_BYTES * len(self.layout.sizes)
            == DIGEST_BYTES * self.layout.first_blocks[-1]
        ):
            return self.block_digests(slice(None))
        bounds = (self.layout.first_blocks * DIGEST_BYTES).tolist()
        return [self.digests[start:stop] for start, stop in pairwise(bounds)]

    def differing_records(self, digests: bytes) -> list[int]:
        """The records whose blocks have other checksums in `digests`, or none."""
        if digests == self.digests:
            return []
        found = PackIndex(self.id, self.layout, digests).record_digests()
        return [record for record, expected in enumerate(self.record_digests()) if found[record] != expected]


class Placed(Protocol):
    tensor: int
    box: Box | None


class PackUse(msgspec.Struct, frozen=True, dict=True):
    """The pieces of a version that lie in one pack. A piece is a box of a tensor, held by one record."""

    index: PackIndex
    record_column: bytes
    tensor_column: bytes
    box_column: bytes
    """The offset and then the shape of each piece that is less than its whole tensor."""

    @classmethod
    def of(cls, index: PackIndex, pieces: Sequence[Placed], records: Sequence[int]) -> "PackUse":
        boxes = [number for piece in pieces if (box := piece.box) for number in box.offset + box.shape]
        return cls(index, to_column(records), to_column([piece.tensor for piece in pieces]), to_column(boxes))

    @cached_property
    def records(self) -> Integers:
        return from_column(self.record_column)

    @cached_property
    def tensors(self) -> Integers:
        return from_column(self.tensor_column)

    @cached_property
    def sizes(self) -> Integers:
        return self.index.layout.sizes[self.records]


class Manifest(msgspec.Struct, frozen=True, dict=True):
    tree_document: bytes
    specs: list[TensorSpec]
    spec_column: bytes
    """For each tensor, which of `specs` describes it."""
    tensor_names: dict[int, str]
    """The names that their framework gave to tensors."""
    packs: list[PackUse]
    world_size: int = 1
    rank_values: dict[str, list[bytes]] = {}
    """For each key whose value differs by rank, the trees of ranks 1 and up, or b"" for those without it.

    The main tree has the value of the first rank that had the key.
    """
    rank_keys: dict[str, list[int]] = {}
    """For each key that not all ranks had of those that had its dict, the ranks that did."""
    model_buffers: list[str] = []
    """Keys of a model's buffers, for which rank 0's value serves a world of another size."""

    @classmethod
    def without_packs(cls, tree: Node, tensors: Sequence[TensorSpec], names: dict[int, str]) -> "Manifest":
        distinct = {id(spec): spec for spec in tensors}
        numbers = {identity: number for number, identity in enumerate(distinct)}
        column = to_column([numbers[id(spec)] for spec in tensors])
        manifest = cls(msgspec.msgpack.encode(tree), list(distinct.values()), column, names, [])
        manifest.check_limits()
        check_key_lengths(tree)
        return manifest

    def with_packs(self, packs: Iterable[PackUse]) -> "Manifest":
        return msgspec.structs.replace(self, packs=list(packs))

    @cached_property
    def tree(self) -> Node:
        return decode_tree(self.tree_document)

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        return [self.specs[number] for number in from_column(self.spec_column).tolist()]

    @cached_property
    def tensor_sizes(self) -> Integers:
        return np.array([spec.nbytes for spec in self.specs], np.int64)[from_column(self.spec_column)]

    @cached_property
    def nbytes(self) -> int:
        counts = np.bincount(from_column(self.spec_column), minlength=len(self.specs)).tolist()
        return sum(spec.nbytes * count for spec, count in zip(self.specs, counts, strict=True))

    def packs_with(self, least: int, most: int) -> list[PackUse]:
        """The packs that may have pieces of the tensors from `least` to `most`."""
        spans = self._tensor_spans
        return [self.packs[at] for at in np.flatnonzero((spans[:, 0] <= most) & (spans[:, 1] >= least))]

    @cached_property
    def _tensor_spans(self) -> Integers:
        spans = [
            (pack.tensors.min(initial=limits.MAX_TENSORS), pack.tensors.max(initial=0)) for pack in self.packs
        ]
        return np.array(spans, np.int64).reshape(-1, 2)

    def keys_of(self, tensors: Iterable[int]) -> list[str]:
        """The keys of some tensors, for a message."""
        wanted = set(tensors)
        found = [key for key, tensor in tensor_keys(self.tree) if tensor in wanted]
        found += [key for key, tree in self._rank_trees() if wanted & tensor_indexes(tree)]
        return list(dict.fromkeys(found))

    def _rank_trees(self) -> Iterator[tuple[str, Node]]:
        return (
            (key, decode_tree(it)) for key, documents in self.rank_values.items() for it in documents if it
        )

    def keys_in(self, pack: PackUse, records: Sequence[int] | Integers) -> list[str]:
        return self.keys_of(pack.tensors[np.isin(pack.records, records)].tolist())

    def partial_boxes(self, pack: PackUse) -> dict[int, Box]:
        """The box of each piece in a pack that is less than its whole tensor, by the piece's position."""
        numbers, used, boxes = from_column(pack.box_column).tolist(), 0, {}
        for piece in np.flatnonzero(pack.sizes != self.tensor_sizes[pack.tensors]).tolist():
            rank = len(self.tensors[pack.tensors[piece]].shape)
            corner, used = used, used + 2 * rank
            boxes[piece] = Box(tuple(numbers[corner : corner + rank]), tuple(numbers[corner + rank : used]))
        _require(used == len(numbers), "the size of a piece differs from the size of its record")
        return boxes

    def check_limits(self) -> None:
        advice = "; keep bulk data in tensors, such as numpy.frombuffer(data, 'uint8')"
        check_limit("bytes of keys and plain values", len(self.tree_document), limits.MAX_TREE_BYTES, advice)
        check_limit("tensors", len(self.spec_column) // 8, limits.MAX_TENSORS)
        check_limit("bytes in a version", self.nbytes, limits.MAX_VERSION_BYTES)

    def check_tree(self) -> None:
        numbers = from_column(self.spec_column)
        _require(_all_below(numbers, len(self.specs)), "a tensor has no description")
        self.check_limits()
        _require(
            {len(it) + 1 for it in self.rank_values.values()} <= {self.world_size}, "a rank has no value"
        )
        trees = [self.tree, *(tree for _, tree in self._rank_trees())]
        check_grammar(trees, len(numbers))
        check_key_lengths(self.tree)
        used = tensor_indexes(*trees)
        _require(len(used) == len(numbers) and min(used, default=0) == 0, "a tensor is not in the tree")

    def check(self) -> None:
        """Refuse a manifest from outside unless each element of each tensor lies in exactly one record."""
        self.check_tree()
        _require(len({pack.index.id for pack in self.packs}) == len(self.packs), "a pack is listed twice")
        volume, volumes = stretched_volume(), defaultdict[int, int](int)
        for pack in self.packs:
            self._check_pack(pack)
            for piece, box in self.partial_boxes(pack).items():
                tensor = int(pack.tensors[piece])
                spec = self.tensors[tensor]
                _require(box.lies_in(spec.shape), "a piece lies outside its tensor")
                _require(box.size * spec.width == pack.sizes[piece], "a piece and its record differ in size")
                volumes[tensor] += volume(box)
        held = np.zeros(len(self.tensors))
        for pack in self.packs:
            np.add.at(held, pack.tensors, pack.sizes.astype(float))
        faulty = np.flatnonzero(held != self.tensor_sizes).tolist()
        faulty += [at for at, total in volumes.items() if total != volume(Box.whole(self.tensors[at].shape))]
        if faulty:
            raise InvalidDataError(f"the pieces of {some(self.keys_of(faulty))} leave a gap or overlap")

    def _check_pack(self, pack: PackUse) -> None:
        layout = pack.index.layout
        layout.check()
        _require(len(pack.index.digests) == layout.first_blocks[-1] * DIGEST_BYTES, "a block has no checksum")
        _require(len(pack.records) == len(pack.tensors), "a piece has no record or no tensor")
        _require(_all_below(pack.records, len(layout.starts)), "a piece points outside its pack")
        _require(_all_below(pack.tensors, len(self.tensor_sizes)), "a piece belongs to no tensor")
