"""A version's tree, a page of one container at a time."""

from typing import Any

import msgspec
import numpy as np

from tensorhold.formats.tree_text import leaf_start
from tensorhold.model.boxes import Shape
from tensorhold.model.checksums import Integers
from tensorhold.model.inspection import TensorStats
from tensorhold.model.keys import Key
from tensorhold.model.tree.nodes import Node, children
from tensorhold.model.tree.walk import keyed_children, subtree, tensor_indexes
from tensorhold.model.versions import Ref, Version
from tensorhold_server.catalog import analyses, versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.store.inspection import Inspection
from tensorhold_server.store.inspection.views import View, choose
from tensorhold_server.store.listings import check_page


class TreeAsk(msgspec.Struct, frozen=True):
    key: Key = None
    contains: str = ""
    """With this, the entries are the leaves of the whole tree whose keys have it, in either case."""
    stats: bool = False
    after: int = 0
    limit: int = 1000


class Entry(msgspec.Struct, omit_defaults=True):
    """A container, which has `children`, a tensor, which has a `dtype`, or else a plain `value`."""

    key: Key
    nbytes: int = 0
    children: int | None = None
    tensors: int = 0
    with_nan: int = 0
    dtype: str | None = None
    shape: Shape | None = None
    whole_rows: bool = False
    """It has a LoD or row numbers, so that a slice must take all of its first axis."""
    stats: TensorStats | None = None
    value: str | None = None


class TreePage(msgspec.Struct, frozen=True):
    version: Version
    older: int | None
    newer: int | None
    """The numbers of the versions on either side."""
    node: Entry
    entries: list[Entry]
    total: int
    next: int | None
    measuring: float | None
    """If `stats` and `with_nan` are not there yet, about what share is done. A repeat carries on."""


def _indexes(*nodes: Node) -> Integers:
    return np.fromiter(tensor_indexes(*nodes), np.int64)


def _entry(view: View, key: Key, node: Node, measured: bool) -> Entry:
    below: Any = children(node)
    if type(node) is not int and not below:
        return Entry(key, value=leaf_start(view.source, node))
    tensors = _indexes(node)
    entry = Entry(key, int(view.manifest.tensor_sizes[tensors].sum()), tensors=len(tensors))
    entry.with_nan = int(view.has_nan(tensors).sum()) if measured else 0
    if below:
        entry.children = len(below)
    else:
        spec = view.manifest.tensors[node]
        entry.dtype, entry.shape = spec.dtype, spec.shape
        entry.whole_rows = bool(spec.lod) or spec.rows is not None
        entry.stats = view.stats(key or "", node) if measured else None
    return entry


def _matches(view: View, contains: str) -> list[tuple[str, Node]]:
    keys, ranks, nodes = view.leaves
    return [(keys[at], nodes[at]) for at in choose(keys, None, contains).tolist() if not ranks[at]]


class Browsing(Inspection):
    def tree(self, ref: Ref, ask: TreeAsk) -> TreePage:
        check_page(ask.limit, ask.after)
        with self._turn() as turn:
            record = self._inspected(ref)
            view = self._views(record.as_committed)
            node = view.manifest.tree if ask.key is None else subtree(view.manifest.tree, ask.key)
            listed = _matches(view, ask.contains) if ask.contains else keyed_children(node, ask.key)
            page = listed[ask.after : (end := ask.after + ask.limit)]
            # Only in a version with NaN must a container's tensors be measured, to count those that have it.
            deep = record.health == Health.NAN
            wanted = [it for _, it in [(ask.key, node), *page] if deep or type(it) is int]
            measuring = view.measure(_indexes(*wanted), turn) if ask.stats else None
        ready = ask.stats and measuring is None
        own, *entries = (
            _entry(view, key, it, ready and (deep or type(it) is int)) for key, it in [(ask.key, node), *page]
        )
        with self.parts.catalog.reading() as db:
            older = analyses.number_before(db, record.name, record.number)
            newer = next((it.number for it in versions.page(db, record.name, record.number, 1)), None)
        following = end if end < len(listed) else None
        return TreePage(
            self.parts.version(record), older, newer, own, entries, len(listed), following, measuring
        )
