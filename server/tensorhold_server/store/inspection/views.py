"""A version opened for inspection. It is kept between calls, which then need not decode its manifest."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from tensorhold.model import keys
from tensorhold.model.checksums import Integers
from tensorhold.model.errors import CorruptError, Error, InvalidDataError, NotFoundError, some_tensors
from tensorhold.model.inspection import TensorStats
from tensorhold.model.manifest import PackUse, decode_tree
from tensorhold.model.service import Opened, Ranges, Service
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import leaves, subtree
from tensorhold.transfer.download import StoredSource
from tensorhold_server.analysis.moments import figures, merge, row_type
from tensorhold_server.catalog import health
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.inspection.turns import Turn
from tensorhold_server.store.listings import lost
from tensorhold_server.store.measuring import Meter, by_dtype, dtype_codes
from tensorhold_server.store.packs import BlobRanges
from tensorhold_server.store.parts import Parts, pack_key

_LEAST_PACKS = 16
"""So many packs' kept statistics are fetched even when the time is up."""


class Leaves(NamedTuple):
    """Columns, in the tree's order. The own values of ranks 1 and up come last."""

    keys: list[str]
    ranks: list[int]
    nodes: list[Node]


def choose(known: Sequence[str], patterns: tuple[str, ...] | None, contains: str) -> Integers:
    """The positions of the keys that the patterns cover, and that have this text."""
    chosen: Sequence[int] = range(len(known))
    if patterns is not None:
        wanted = keys.Patterns(patterns)
        wanted.prefer_exact(path for key in known if key.startswith(patterns) for path in keys.lineage(key))

        def covers(key: str) -> bool:
            return wanted.match(key) | ("/" in key and covers_container(key.rpartition("/")[0]))

        covers_container = functools.cache(covers)
        chosen = [at for at, key in enumerate(known) if covers(key)]
        if unused := wanted.unused:
            raise NotFoundError(f"no key matches {unused[0]!r}{keys.suggestion(unused[0], known)}")
    if text := contains.lower():
        chosen = [at for at in chosen if text in known[at].lower()]
    return np.array(chosen, np.int64)


class View:
    def __init__(self, parts: Parts, record: Record) -> None:
        self.parts, self.record = parts, record
        # It serves its own source, since a read through the store would count as a load to give way to.
        self.source = StoredSource(
            cast(Service, self), Opened(record.version, parts.sealed_manifest(record), {})
        )
        self.manifest = self.source.manifest
        self.codes = dtype_codes(self.manifest)
        self._rows = np.zeros(len(self.codes), row_type("float64"))
        self._unmerged = [np.ones(len(use.tensors), bool) for use in self.manifest.packs]
        """For each pack, the pieces that `_rows` does not have yet."""
        self._lock = threading.Lock()
        self.chosen_tensors = functools.lru_cache(4)(self._chosen_tensors)

    @cached_property
    def leaves(self) -> Leaves:
        found = Leaves([], [], [])
        trees: list[tuple[keys.Key, int, Node]] = [(None, 0, self.manifest.tree)]
        for key, documents in self.manifest.rank_values.items():
            path = None if key == keys.ROOT else key
            trees += [(path, rank, decode_tree(it)) for rank, it in enumerate(documents, 1) if it]
        for path, rank, tree in trees:
            for key, node in leaves(tree, path):
                found.keys.append(key)
                found.ranks.append(rank)
                found.nodes.append(node)
        return found

    def _chosen_tensors(self, patterns: tuple[str, ...] | None, contains: str) -> tuple[Integers, Integers]:
        """The positions among the leaves, and the tensors there."""
        tensors = np.array([node if type(node) is int else -1 for node in self.leaves.nodes], np.int64)
        chosen = choose(self.leaves.keys, patterns, contains)
        chosen = chosen[tensors[chosen] >= 0]
        return chosen, tensors[chosen]

    def tensor_at(self, key: str) -> int:
        node = self.manifest.tree if not key else subtree(self.manifest.tree, key)
        if type(node) is not int:
            raise InvalidDataError(f"{keys.shown(key or None)} is not a tensor; give the key of one")
        return node

    def measure(self, tensors: Integers, turn: Turn) -> float | None:
        """Get these tensors' statistics. Returns the share that is there, if the turn ends first."""
        wanted = np.zeros(len(self.codes), bool)
        wanted[tensors] = True
        packs = zip(self.manifest.packs, self._unmerged, strict=True)
        involved = [(use, unmerged) for use, unmerged in packs if wanted[use.tensors].any()]
        fetched = 0
        for position, (use, unmerged) in enumerate(involved):
            if not len(pieces := np.flatnonzero(unmerged & wanted[use.tensors])):
                continue
            if (fetched := fetched + 1) > _LEAST_PACKS and turn.is_over:
                return position / len(involved)
            meter = Meter(self.parts, use.index, use.records[pieces], self.codes[use.tensors[pieces]])
            if meter.missing:
                if not turn.take():
                    return position / len(involved)
                if (damaged := meter.read(self.record, turn.pace)) is not None:
                    raise self._damage(use, damaged)
            with self._lock:
                self._merge(use, pieces[unmerged[pieces]], meter)
                unmerged[pieces] = False
        return None

    def _merge(self, use: PackUse, pieces: Integers, meter: Meter) -> None:
        for dtype, mask in by_dtype(self.codes[use.tensors[pieces]]):
            totals, tensors = self._rows.view(row_type(dtype)), use.tensors[pieces[mask]]
            earlier = np.unique(tensors)
            rows = np.concatenate([totals[earlier], meter.rows(dtype, use.records[pieces[mask]])])
            totals[earlier] = merge(np.concatenate([earlier, tensors]), rows)[1]

    def has_nan(self, tensors: Integers) -> Any:
        return self._rows["nans"][tensors] > 0

    def stats(self, key: str, tensor: int, rank: int = 0) -> TensorStats:
        """Of a tensor that has been measured."""
        spec = self.manifest.tensors[tensor]
        row = self._rows[tensor].view(row_type(spec.dtype)).item()
        return TensorStats(key, spec.dtype, spec.shape, rank=rank, **figures(row))

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[BlobRanges]:
        with contextlib.ExitStack() as stack:
            try:
                blob = stack.enter_context(self.parts.open_pack(self.record.holder, pack_id))
            except NotFoundError as error:
                raise (
                    CorruptError(str(error)) if self.record.durable else lost(self.record.version)
                ) from None
            yield stack.enter_context(contextlib.closing(BlobRanges(blob, ranges)))

    def report_damage(self, version_id: str, pack_id: str) -> None:
        with self.parts.catalog.writing() as db:
            health.suspect(db, pack_key(pack_id))
        self.parts.scan_waiting.set()

    def _damage(self, use: PackUse, record: int) -> Error:
        if not (self.record.durable or self.record.holder in self.parts.memory.whole):
            return lost(self.record.version)
        self.report_damage(self.record.id, use.index.id)
        faulty = self.manifest.keys_in(use, [record])
        return CorruptError(f"{some_tensors(faulty)} in {self.record.version.label} is damaged")
