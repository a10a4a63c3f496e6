"""Merge what the ranks hold into the tree and tensors of one version."""

from collections.abc import Hashable
from enum import Enum, auto

import msgspec

from tensorhold.model import keys
from tensorhold.model.boxes import Box, tiles
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.held import Holdings, Part
from tensorhold.model.manifest import Manifest
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import MAPPINGS, Node, children, is_mapping, with_children
from tensorhold.model.tree.walk import tensor_indexes

ByRank = dict[int, Node]
_encode = msgspec.msgpack.encode


class _Role(Enum):
    ANY = auto()
    BY_PARAMETER = auto()
    """An optimizer's dict of its parameters' names."""
    OF_A_PARAMETER = auto()


class Merged(msgspec.Struct):
    manifest: Manifest
    """It has no packs yet."""
    pieces: list[bytes]
    """Each tensor's, for `pieces_in`."""


def _entries_of(mappings: ByRank) -> dict[object, tuple[Node, list[int], list[Node]]]:
    """For each key of any of the mappings, in order of appearance: its node, who has it, and their values."""
    entries: dict[object, tuple[Node, list[int], list[Node]]] = {}
    for rank, node in mappings.items():
        for name, name_node, child in zip(build_keys(node[1]), node[1], node[2], strict=True):
            _, ranks, values = entries.get(name) or entries.setdefault(name, (name_node, [], []))
            ranks.append(rank)
            values.append(child)
    return entries


def _is_divided(nodes: ByRank, role: _Role) -> bool:
    """Whether the ranks' dicts make one together, as pipeline stages' do, or are each rank's own value."""
    first = next(iter(nodes.values()))
    if role is _Role.BY_PARAMETER or all(node[1] == first[1] for node in nodes.values()):
        return True
    ordered = any(node[0] == "ordered" for node in nodes.values())
    spellings = {_encode(node[1] if ordered else sorted(map(_encode, node[1]))) for node in nodes.values()}
    return len(spellings) == 1 or (role is _Role.ANY and bool(tensor_indexes(*nodes.values())))


def merge(holdings: Holdings) -> Merged:
    """Raises InvalidDataError, naming the key, if shards leave a gap or disagree."""
    merger = _Merger(holdings)
    tree = merger.merge({rank: held.tree for rank, held in enumerate(holdings.ranks)}, None)
    manifest = msgspec.structs.replace(
        Manifest.without_packs(tree, merger.tensors, merger.names),
        world_size=len(holdings.ranks),
        rank_values=merger.rank_values,
        rank_keys=merger.rank_keys,
        model_buffers=sorted(holdings.model_buffers & merger.rank_values.keys()),
    )
    return Merged(manifest, merger.pieces)


class _Merger:
    def __init__(self, holdings: Holdings) -> None:
        self._ranks = holdings.ranks
        self._by_parameter = holdings.by_parameter
        self._merged: dict[bytes, int] = {}
        self.tensors: list[TensorSpec] = []
        self.names: dict[int, str] = {}
        self.pieces: list[bytes] = []
        self.rank_values: dict[str, list[bytes]] = {}
        self.rank_keys: dict[str, list[int]] = {}

    def merge(self, nodes: ByRank, key: keys.Key, role: _Role = _Role.ANY) -> Node:
        first = next(iter(nodes.values()))
        kinds = {node[0] if type(node) is list else type(node) for node in nodes.values()}
        if kinds == {int}:
            if any(tensor in self._ranks[rank].sharded for rank, tensor in nodes.items()):
                return self._tensor(nodes, key)
            if len({self._contents(rank, tensor) for rank, tensor in nodes.items()}) == 1:
                return self._tensor(nodes, key)
        elif kinds <= MAPPINGS.keys():
            if key is None or _is_divided(nodes, role):
                return self._mapping(nodes, key, role)
        elif not tensor_indexes(*nodes.values()):
            if len(set(map(_encode, nodes.values()))) == 1:
                return first
        elif len(kinds) == 1 and len({len(node[1]) for node in nodes.values()}) == 1:
            columns = ({rank: node[1][at] for rank, node in nodes.items()} for at in range(len(first[1])))
            return with_children(
                first, [self.merge(it, keys.join(key, str(at))) for at, it in enumerate(columns)]
            )
        own = {rank: self._own(rank, node, key) for rank, node in nodes.items()}
        self.rank_values[keys.ROOT if key is None else key] = [
            _encode(own[rank]) if rank in own else b"" for rank in range(1, len(self._ranks))
        ]
        return next(iter(own.values()))

    def _mapping(self, nodes: ByRank, key: keys.Key, role: _Role) -> Node:
        entries = _entries_of(nodes)
        merged = []
        for segment, (_, ranks, values) in zip(keys.segments(list(entries)), entries.values(), strict=True):
            child_key = keys.join(key, segment)
            if len(ranks) < len(nodes):
                self.rank_keys[child_key] = ranks
            if child_key in self._by_parameter:
                child_role = _Role.BY_PARAMETER
            else:
                child_role = _Role.OF_A_PARAMETER if role is _Role.BY_PARAMETER else _Role.ANY
            merged.append(self.merge(dict(zip(ranks, values, strict=True)), child_key, child_role))
        tag = next(iter(nodes.values()))[0]
        extra = _united([node[3] for node in nodes.values() if node[0] == tag])
        return [tag, [name_node for name_node, *_ in entries.values()], merged, extra]

    def _own(self, rank: int, node: Node, key: keys.Key) -> Node:
        """One rank's value, as it is."""
        if type(node) is int:
            return self._tensor({rank: node}, key)
        below = children(node)
        return with_children(node, [self._own(rank, child, key) for child in below]) if below else node

    def _contents(self, rank: int, tensor: int) -> Hashable:
        spec = self._ranks[rank].tensors[tensor]
        return (
            spec.dtype,
            spec.shape,
            spec.lod,
            spec.rows,
            spec.height,
            *(piece.digests for piece in self._ranks[rank].pieces(tensor)),
        )

    def _tensor(self, members: dict[int, int], key: keys.Key) -> int:
        """The merged tensor that these ranks' tensors are parts or replicas of."""
        specs = {rank: self._ranks[rank].tensors[tensor] for rank, tensor in members.items()}
        first_rank, spec = next(iter(specs.items()))
        for rank, other in specs.items():
            if (other.dtype, other.shape) != (spec.dtype, spec.shape):
                raise InvalidDataError(
                    f"{keys.shown(key)} is {spec} on rank {first_rank}, but {other} on rank {rank}"
                )
        # Keys are tied if every rank that has elements of them has them tied.
        held = {rank: it for rank, tensor in members.items() if (it := self._ranks[rank].pieces(tensor))}
        holders = _encode([(rank, members[rank]) for rank in held or members])
        index = self._merged.setdefault(holders, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(spec)
            if name := self._ranks[first_rank].names.get(members[first_rank]):
                self.names[index] = name
            self.pieces.append(_encode(self._pieces(index, held, key)))
        return index

    def _pieces(self, index: int, held: dict[int, list[Part]], key: keys.Key) -> list[Part]:
        found: dict[tuple[int, ...], tuple[int, Part]] = {}
        for rank, pieces in held.items():
            for piece in pieces:
                earlier, first = found.setdefault(piece.numbers, (rank, piece))
                if first.digests != piece.digests:
                    raise InvalidDataError(
                        f"ranks {earlier} and {rank} have different values for one shard of {keys.shown(key)}"
                    )
        spec = self.tensors[index]
        boxes = [piece.box or Box.whole(spec.shape) for _, piece in found.values()]
        if spec.nbytes and not tiles(boxes, spec.shape):
            count, size = sum(box.size for box in boxes), spec.nbytes // spec.width
            fault = "leave a gap" if count < size else "overlap"
            raise InvalidDataError(
                f"the shards of {keys.shown(key)} {fault}: they have {count:,} elements for {spec}"
            )
        return [Part(index, piece.numbers, piece.digests) for _, piece in found.values()]


def _united(extras: list[Node]) -> Node:
    """Attributes such as torch's `_metadata`, of which each pipeline stage has a part. The first wins."""
    mappings = [extra for extra in extras if is_mapping(extra)]
    if not mappings or len(set(map(_encode, extras))) == 1:
        return extras[0]
    entries = _entries_of(dict(enumerate(mappings)))
    tag, _, _, extra = mappings[0]
    return [
        tag,
        [name for name, *_ in entries.values()],
        [_united(values) for *_, values in entries.values()],
        extra,
    ]
