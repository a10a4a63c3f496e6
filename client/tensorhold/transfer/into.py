"""Fill existing state from a source. Everything is compared before anything changes."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from tensorhold import frameworks
from tensorhold.frameworks.base import Framework
from tensorhold.frameworks.live import framework_of_data
from tensorhold.model import keys
from tensorhold.model.errors import InvalidDataError, UnsupportedError, some
from tensorhold.model.source import Source, Want
from tensorhold.model.tensors import DenseTensor, SelectedRows, Shard, Shards, Wrapper, wrapped
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import MAPPINGS, SEQUENCES, SKIPPED, Node, children
from tensorhold.model.tree.walk import leaves
from tensorhold.transfer.aliases import Target, checksum, overwritten
from tensorhold.transfer.restore import LoadOptions

_MISMATCHES_SHOWN = 20
_SEQUENCE_TYPES = (list, tuple, deque)

Settle = Callable[[list[str]], list[str]]
"""Given the stored keys that this rank has no place for, says for which of them no other rank has one."""

Slot = tuple[Any, Any]
"""A container, and a key or position in it."""


def load_into(
    source: Source, target: object, options: LoadOptions, *, strict: bool, settle: Settle | None = None
) -> dict[str, str]:
    """Fill the target's tensors and set its plain values. Returns why each skipped key was skipped."""
    matcher = _Matcher(source, options)
    matcher.match(source.tree, target, None, None, included=False)
    mismatches = matcher.mismatches
    if settle:
        spare = [
            leaf for key, node in matcher.spare.items() for leaf, it in leaves(node, key) if it is not SKIPPED
        ]
        mismatches = {key: why for key, why in mismatches.items() if key not in matcher.spare}
        _refuse(mismatches, strict)
        mismatches |= dict.fromkeys(settle(spare), "it is stored, but no rank's into= has such a key")
    _refuse(mismatches, strict)
    targets = list(matcher.targets.values())
    try:
        source.read([Want(each.tensor, each.box, each.buffer) for each in targets])
    finally:
        for framework, tensors in matcher.written.items():
            framework.written(tensors)
    if clobbered := overwritten(source, targets):
        raise InvalidDataError(
            f"tensors of into= share memory but not their stored values, so {some(clobbered)} is wrong"
        )
    for (container, place), value in matcher.assignments:
        container[place] = value
    return mismatches


def _refuse(mismatches: dict[str, str], strict: bool) -> None:
    if strict and mismatches:
        lines = [f"  {key!r}: {why}" for key, why in list(mismatches.items())[:_MISMATCHES_SHOWN]]
        if len(mismatches) > len(lines):
            lines.append(f"  and {len(mismatches) - len(lines)} more")
        heading = "into= does not match what is stored, so nothing was changed (strict=False loads the rest):"
        raise InvalidDataError("\n".join([heading, *lines]))


def _entries(target: object) -> list[tuple[str, Any]] | None:
    if isinstance(target, Mapping):
        return list(zip(keys.segments(list(target)), target.values(), strict=True))
    if isinstance(target, _SEQUENCE_TYPES):
        return [(str(position), item) for position, item in enumerate(target)]
    return None


def _is_tensor(target: object) -> bool:
    return isinstance(target, Wrapper | Shard | Shards) or frameworks.of_tensor(type(target)) is not None


def _is_replaceable(target: object, *, by_container: bool) -> bool:
    """Dicts are matched by key. An object is not restored by putting a dict in its place."""
    if isinstance(target, _SEQUENCE_TYPES):
        return all(_is_replaceable(item, by_container=False) for item in target)
    return target is None or not (by_container or isinstance(target, Mapping) or _is_tensor(target))


def _is_whole_plain_value(node: Node) -> bool:
    return (
        type(node) is not int
        and node is not SKIPPED
        and all(map(_is_whole_plain_value, children(node) or ()))
    )


class _Matcher:
    def __init__(self, source: Source, options: LoadOptions) -> None:
        self._source = source
        self._options = options
        self.targets: dict[Hashable, Target] = {}
        self.mismatches: dict[str, str] = {}
        self.spare: dict[str, Node] = {}
        self.written: defaultdict[Framework, list[Any]] = defaultdict(list)
        self.assignments: list[tuple[Slot, Any]] = []

    def match(self, node: Node, target: Any, key: keys.Key, slot: Slot | None, *, included: bool) -> None:
        if node is SKIPPED:
            return
        below, why = children(node), None
        if type(node) is int:
            why = self._match_tensor(node, target, key)
        elif below is not None and node[0] in MAPPINGS and isinstance(target, Mapping):
            self._match_entries(build_keys(node[1]), below, target, list(target), key, included)
        elif _is_whole_plain_value(node) and _is_replaceable(target, by_container=below is not None):
            why = self._match_value(self._options.build(node, (), key), target, slot)
        elif below is not None and node[0] in SEQUENCES and isinstance(target, _SEQUENCE_TYPES):
            self._match_entries(range(len(below)), below, target, range(len(target)), key, included)
        else:
            stored = "plain value" if below is None else "dict" if node[0] in MAPPINGS else node[0]
            why = f"a {stored} is stored, but into= has a {type(target).__name__}"
        if why:
            self.mismatches[key or ""] = why

    def _match_entries(
        self,
        stored_names: Sequence[Any],
        nodes: list[Node],
        target: Any,
        target_names: Sequence[Any],
        key: keys.Key,
        included: bool,
    ) -> None:
        included = included or (key is not None and self._options.selection.includes(key, inherited=False))
        unmatched = set(target_names)
        for name, segment, node in zip(stored_names, keys.segments(stored_names), nodes, strict=True):
            if name in unmatched:
                unmatched.remove(name)
                self.match(node, target[name], keys.join(key, segment), (target, name), included=included)
            elif node is not SKIPPED:
                self.mismatches[keys.join(key, segment)] = "it is stored, but into= has no such key"
                self.spare[keys.join(key, segment)] = node
        extra = [name for name in target_names if name in unmatched]
        for name, segment in zip(extra, keys.segments([*stored_names, *extra])[len(nodes) :], strict=True):
            if self._selected(target[name], keys.join(key, segment), included):
                self.mismatches[keys.join(key, segment)] = "into= has it, but it is not stored"

    def _selected(self, target: object, key: str, inherited: bool) -> bool:
        selection = self._options.selection
        if selection.excludes(key):
            return False
        included = selection.includes(key, inherited=inherited)
        if entries := _entries(target):
            return any(self._selected(item, keys.join(key, segment), included) for segment, item in entries)
        return included

    def _match_value(self, value: object, target: object, slot: Slot | None) -> str | None:
        if type(target) is list and type(value) is list:
            self.assignments.append(((target, slice(None)), value))
        elif slot and isinstance(slot[0], MutableMapping | MutableSequence):
            self.assignments.append((slot, value))
        elif type(target) is not type(value) or target != value:
            return "a plain value can only be set in a dict or a list"
        return None

    def _match_tensor(self, index: int, target: Any, key: keys.Key) -> str | None:
        if isinstance(target, Shards):
            return next(filter(None, [self._match_tensor(index, part, key) for part in target.parts]), None)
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
            spec, buffer, memory, _ = framework.adopt(tensor)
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
            self.assignments += [((vars(target), field), value) for field, value in vars(filled).items()]
        mine = Target(key or "", index, box, memory, buffer)
        first = self.targets.setdefault(
            (memory.address, spec.dtype, spec.shape, memory.strides, memory.reading), mine
        )
        if first is mine:
            self.written[framework].append(tensor)
        elif (first.tensor, first.box) != (index, box) and (
            checksum(self._source, first.tensor, first.box) != checksum(self._source, index, box)
        ):
            return f"it shares memory with {first.key!r}, but their stored values differ"
        return None
