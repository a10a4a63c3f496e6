"""The difference of two versions: from their manifests, and then from the elements if need be."""

import functools

import msgspec
import numpy as np

from tensorhold.formats.tree_text import leaf_start
from tensorhold.model.checksums import Integers, digest
from tensorhold.model.inspection import STATUSES, Change, DiffAsk, Leaf, Status
from tensorhold.model.manifest import Manifest, to_column
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node
from tensorhold_server.analysis.changes import CHANGE, add_changes, relative_changes
from tensorhold_server.analysis.elements import Array, per_element
from tensorhold_server.store.inspection.folding import Chunk, Fold
from tensorhold_server.store.inspection.turns import Turn
from tensorhold_server.store.inspection.views import View, choose

_CHANGED, _RETYPED, _RESHAPED, _ADDED, _REMOVED, _UNCHANGED = range(len(STATUSES))
_ABSENT = -1


def _fingerprints(manifest: Manifest) -> list[int]:
    """For each tensor, a number that is the same for the same bytes in the same pieces."""
    found = [0] * len(manifest.tensor_sizes)
    for use in manifest.packs:
        digests, boxes = use.index.record_digests(), manifest.partial_boxes(use)
        for piece, (tensor, record) in enumerate(
            zip(use.tensors.tolist(), use.records.tolist(), strict=True)
        ):
            place = to_column(box.offset + box.shape) if (box := boxes.get(piece)) else b""
            found[tensor] ^= int.from_bytes(digest(place + digests[record]))
    return found


def _form(spec: TensorSpec) -> object:
    return spec.shape, spec.lod or (), spec.rows, spec.height, per_element(spec.dtype)


def _spelling(node: Node) -> object:
    """Unlike ==, it has NaN equal to itself, and True unequal to 1.0. A set is stored in any order."""
    if type(node) is list and node[0] in ("set", "frozenset"):
        return node[0], sorted(map(msgspec.msgpack.encode, node[1][1]))
    return msgspec.msgpack.encode(node)


def _leaf(view: View, position: int) -> Leaf | None:
    if position == _ABSENT:
        return None
    if type(node := view.leaves.nodes[position]) is int:
        spec = view.manifest.tensors[node]
        return Leaf(spec.dtype, spec.shape)
    return Leaf(value=leaf_start(view.source, node))


class Pairing:
    """Each key of either version: those of the new one in its order, and then those that were removed."""

    def __init__(self, old: View, new: View) -> None:
        self._views = old, new
        places = [
            {it: at for at, it in enumerate(zip(view.leaves.keys, view.leaves.ranks, strict=True))}
            for view in self._views
        ]
        entries = list(places[1] | places[0])
        self._keys, self._ranks = [key for key, _ in entries], [rank for _, rank in entries]
        # A rank that has no value of its own has the common one.
        self._leaves = [
            [
                place.get((key, rank), place.get((key, 0), _ABSENT) if 0 < rank < size else _ABSENT)
                for key, rank in entries
            ]
            for place, size in zip(places, (view.manifest.world_size for view in self._views), strict=True)
        ]
        prints = [_fingerprints(view.manifest) for view in self._views]
        rows = np.array([self._judge(*pair, *prints) for pair in zip(*self._leaves, strict=True)], np.int64)
        self._statuses, self._old_tensors, self._new_tensors = rows.T
        self._chosen = functools.lru_cache(4)(functools.partial(choose, self._keys))

    def _judge(
        self, before: int, after: int, old_prints: list[int], new_prints: list[int]
    ) -> tuple[int, int, int]:
        """The status as far as the manifests tell, and the two tensors if their elements must be read."""
        if _ABSENT in (before, after):
            return _ADDED if before == _ABSENT else _REMOVED, _ABSENT, _ABSENT
        old, new = self._views[0].leaves.nodes[before], self._views[1].leaves.nodes[after]
        if type(old) is not int or type(new) is not int:
            is_same = type(old) is type(new) and _spelling(old) == _spelling(new)
            return _UNCHANGED if is_same else _CHANGED, _ABSENT, _ABSENT
        was, now = self._views[0].manifest.tensors[old], self._views[1].manifest.tensors[new]
        if _form(was) != _form(now):
            return _RESHAPED, _ABSENT, _ABSENT
        if was.dtype != now.dtype:
            return _RETYPED, old, new
        return (_UNCHANGED, _ABSENT, _ABSENT) if old_prints[old] == new_prints[new] else (_CHANGED, old, new)

    def compare(self, ask: DiffAsk, turn: Turn) -> tuple[dict[Status, int], int, list[Change]] | float:
        """The counts, the length of the whole list and a page of it, or else the share that is done."""
        chosen = self._chosen(ask.keys, ask.contains)
        statuses, is_read = self._statuses[chosen], self._old_tensors[chosen] != _ABSENT
        read = self._read(chosen[is_read], turn)
        if isinstance(read, float):
            return read
        totals = np.zeros(len(chosen), CHANGE)
        totals[is_read] = read
        statuses[is_read & (statuses == _CHANGED) & (totals["bits"] == 0)] = _UNCHANGED
        has_figures, relative = is_read & (statuses != _UNCHANGED), relative_changes(totals)
        order = np.arange(len(chosen))
        if ask.order != "tree":
            sizes = (
                (totals["largest"], relative) if ask.order == "relative" else (relative, totals["largest"])
            )
            order = np.lexsort((statuses, -sizes[0], -sizes[1], totals["nonfinite"] == 0))
        order = order if ask.unchanged else order[statuses[order] != _UNCHANGED]
        page = []
        for at in order[ask.after : ask.after + ask.limit].tolist():
            entry, (_, differing, nonfinite, largest, *_) = chosen[at], totals[at].item()
            old, new = (_leaf(view, it[entry]) for view, it in zip(self._views, self._leaves, strict=True))
            figures = (largest, float(relative[at]), differing, nonfinite) if has_figures[at] else ()
            page.append(
                Change(self._keys[entry], STATUSES[statuses[at]], old, new, self._ranks[entry], *figures)
            )
        counts = np.bincount(statuses, minlength=len(STATUSES)).tolist()
        return dict(zip(STATUSES, counts, strict=True)), len(order), page

    def _read(self, entries: Integers, turn: Turn) -> Array | float:
        totals = np.zeros(len(entries), CHANGE)

        def add(chunk: Chunk) -> None:
            before, after = chunk.sides
            totals[chunk.items] = add_changes(totals[chunk.items], before, after, chunk.starts, chunk.counts)

        old, new = self._views
        fold = Fold("diff", [(old, self._old_tensors[entries]), (new, self._new_tensors[entries])])
        done = fold.run(totals, add, turn)
        return totals if done is None else done
