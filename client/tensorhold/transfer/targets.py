"""The tensors that a load fills in place, each compared with what is stored for it."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from tensorhold import frameworks
from tensorhold.buffers.cuda.inflow import read_into
from tensorhold.frameworks.base import Distributed, Framework
from tensorhold.frameworks.live import framework_of_data
from tensorhold.model import keys
from tensorhold.model.errors import InvalidDataError, UnsupportedError, some
from tensorhold.model.source import Source, Want
from tensorhold.model.tensors import DenseTensor, SelectedRows, Shard, Shards, Wrapper, wrapped
from tensorhold.transfer.aliases import Target, checksum, overwritten

Change = Callable[[], object]
"""Something to do once every tensor is filled."""


def is_tensor(target: object) -> bool:
    return isinstance(target, Wrapper | Shard | Shards) or frameworks.of_tensor(type(target)) is not None


class Targets:
    def __init__(self, source: Source, changes: list[Change]) -> None:
        self._source = source
        self._changes = changes
        self._targets: dict[Hashable, Target] = {}
        self._written: defaultdict[Framework, list[Any]] = defaultdict(list)
        self.fresh: list[Want] = []
        """The reads into tensors that the load itself made."""

    def fill(self) -> None:
        targets = list(self._targets.values())
        try:
            read_into(
                self._source, [Want(each.tensor, each.box, each.buffer) for each in targets] + self.fresh
            )
        finally:
            for framework, tensors in self._written.items():
                framework.written(tensors)
        if clobbered := overwritten(self._source, targets):
            raise InvalidDataError(
                f"tensors of into= share memory but not their stored values, so {some(clobbered)} is wrong"
            )

    def add(self, index: int, target: Any, key: keys.Key) -> str | None:
        """Says why, if the target cannot take the stored tensor."""
        if isinstance(target, Shards):
            return next(filter(None, [self.add(index, part, key) for part in target.parts]), None)
        stored, in_wrapper = self._source.tensors[index], isinstance(target, Wrapper)
        box, holds_data = (
            target.box if isinstance(target, Shard) else None,
            isinstance(target, Wrapper | Shard),
        )
        try:
            framework = framework_of_data(target) if holds_data else frameworks.of_tensor(type(target))
            if framework is None:
                return f"a tensor is stored, but into= has a {type(target).__name__}"
            tensor = target.data if holds_data else target
            try:
                spec, buffer, memory, _ = framework.adopt(tensor)
            except Distributed:
                if holds_data:
                    raise
                return self.add(index, framework.local_part(tensor), key)
        except UnsupportedError as error:
            return str(error)
        whole = spec if box is None else spec.replace(shape=target.global_shape)
        if whole.shape != stored.shape or whole.dtype != stored.dtype:
            return f"{stored} is stored, but into= has {whole}"
        if (stored.rows is not None) != isinstance(target, SelectedRows):
            return "SelectedRows load only into SelectedRows"
        if not in_wrapper and (spec.lod or None) != (stored.lod or None):
            return "the LoD differs; give a tensorhold.DenseTensor, which takes the stored one"
        if memory.overlaps_itself:
            return "its elements share memory, as in a broadcast view"
        if not framework.is_writable(tensor):
            return "it is read-only"
        if in_wrapper:
            filled = DenseTensor(tensor) if stored.is_bare else wrapped(tensor, stored)
            self._changes.append(lambda: vars(target).update(vars(filled)))
        if box is not None and not box.size:
            return None
        mine = Target(key or "", index, box, memory, buffer)
        first = self._targets.setdefault(
            (memory.address, spec.dtype, spec.shape, memory.strides, memory.reading), mine
        )
        if first is mine:
            self._written[framework].append(tensor)
        elif (first.tensor, first.box) != (index, box) and (
            checksum(self._source, first.tensor, first.box) != checksum(self._source, index, box)
        ):
            return f"it shares memory with {first.key!r}, but their stored values differ"
        return None
