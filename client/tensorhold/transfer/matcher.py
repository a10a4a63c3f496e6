"""Compare a stored tree with live containers, and plan the changes that would load it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from tensorhold import frameworks
from tensorhold.frameworks.records import opener_for
from tensorhold.frameworks.stateful import is_stateful
from tensorhold.frameworks.survey import SEQUENCE_TYPES, entries_of
from tensorhold.model import keys
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Source
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import SEQUENCES, SKIPPED, Node, children, is_mapping
from tensorhold.transfer.restore import LoadOptions, prepare
from tensorhold.transfer.targets import Change, Targets, is_tensor

Slot = tuple[Any, Any]
"""A container, and a key or position in it."""
Later = Callable[[], Any]
"""Gives a value once every tensor is filled."""
Entry = tuple[Any, str, Node]
"""The name, key and node of something in a stored container."""


def stored_entries(node: Node, key: keys.Key) -> list[Entry]:
    below = children(node) or []
    names = build_keys(node[1]) if is_mapping(node) else range(len(below))
    return list(zip(names, [keys.join(key, it) for it in keys.segments(names)], below, strict=True))


def is_whole_plain_value(node: Node) -> bool:
    return (
        type(node) is not int and node is not SKIPPED and all(map(is_whole_plain_value, children(node) or ()))
    )


def _is_replaceable(target: object, *, by_container: bool) -> bool:
    """Dicts are matched by key. An object is not restored by putting a dict in its place."""
    if is_stateful(type(target)) or opener_for(type(target)):
        return False
    if isinstance(target, SEQUENCE_TYPES):
        return all(_is_replaceable(item, by_container=False) for item in target)
    return target is None or not (by_container or isinstance(target, Mapping) or is_tensor(target))


def _is_settable(slot: Slot | None) -> bool:
    return slot is not None and isinstance(slot[0], MutableMapping | MutableSequence)


class Matcher(ABC):
    def __init__(self, source: Source, options: LoadOptions) -> None:
        self._source = source
        self._options = options
        self._met: dict[int, object] = {}
        self._changed: set[int] = set()
        self.changes: list[Change] = []
        self.targets = Targets(source, self.changes)
        self.mismatches: dict[str, str] = {}
        self.spare: dict[str, Node] = {}

    @abstractmethod
    def _match_object(self, node: Node, target: Any, key: keys.Key) -> str | None: ...

    def match(self, node: Node, target: Any, key: keys.Key, slot: Slot | None) -> None:
        if node is not SKIPPED and (why := self._match(node, target, key, slot)):
            self.mismatches[key or ""] = why

    def _match(self, node: Node, target: Any, key: keys.Key, slot: Slot | None) -> str | None:
        if is_stateful(type(target)):
            return self._match_object(node, target, key)
        if type(node) is int:
            return self._match_tensor(node, target, key, slot)
        below = children(node)
        if is_mapping(node) and (isinstance(target, Mapping) or opener_for(type(target))):
            return self._match_container(node, target, key, slot)
        if is_whole_plain_value(node) and _is_replaceable(target, by_container=below is not None):
            return self._match_value(self._options.build(node, (), key), target, slot)
        if below is not None and node[0] in SEQUENCES and isinstance(target, SEQUENCE_TYPES):
            return self._match_container(node, target, key, slot)
        stored = "plain value" if below is None else "dict" if is_mapping(node) else node[0]
        return f"a {stored} is stored, but into= has a {type(target).__name__}"

    def _match_container(self, node: Node, target: Any, key: keys.Key, slot: Slot | None) -> str | None:
        items, rebuild = self._opened(target, is_mapping(node), replaceable=_is_settable(slot))
        names = list(items) if is_mapping(node) else range(len(items))
        for name, child_key, child in self.paired(node, key, names, items):
            self.match(child, items[name], child_key, (items, name))
        if rebuild and id(items) in self._changed:
            return self._set(slot, lambda: rebuild(items))
        return None

    def _opened(
        self, target: Any, by_name: bool, *, replaceable: bool
    ) -> tuple[Any, Callable[[Any], Any] | None]:
        """Where to set a container's items and, if that is a copy, how to make its successor from it."""
        opener = opener_for(type(target))
        items: Any = target
        rebuild: Callable[[Any], Any] | None = None
        if by_name and opener and not isinstance(target, MutableMapping):
            items, rebuild = opener(target)
        elif replaceable and (opener or type(target) is tuple) and isinstance(target, tuple):
            items, rebuild = list(target), getattr(target, "_make", tuple)
        elif replaceable and id(target) in self._met and isinstance(target, dict | list):
            # As in {"params": tree, "average": tree}, where one dict cannot hold the values of both.
            items, rebuild = copy.copy(target), lambda same: same
        self._met[id(items)] = items
        return items, rebuild

    def paired(self, node: Node, key: keys.Key, names: Sequence[Any], target: Any = None) -> Iterator[Entry]:
        """The stored entries that have one of these names. Any other, on either side, is a mismatch."""
        entries, unmatched = stored_entries(node, key), set(names)
        for entry in entries:
            if entry[0] in unmatched:
                unmatched.remove(entry[0])
                yield entry
            elif entry[2] is not SKIPPED:
                self.mismatches[entry[1]] = "it is stored, but into= has no such key"
                self.spare[entry[1]] = entry[2]
        if unmatched:
            self.require(entries, key, names, target)

    def require(self, entries: list[Entry], key: keys.Key, names: Iterable[Any], target: Any = None) -> None:
        """Each of these names must be stored, unless the selection leaves it out."""
        stored, selection = dict.fromkeys(name for name, _, _ in entries), self._options.selection
        extra = [name for name in names if name not in stored]
        lineage = [] if key is None or not extra else keys.lineage(key)
        included = any(selection.includes(path, inherited=False) for path in lineage)
        for name, segment in zip(extra, keys.segments([*stored, *extra])[len(stored) :], strict=True):
            if self._selected(None if target is None else target[name], keys.join(key, segment), included):
                self.mismatches[keys.join(key, segment)] = "into= has it, but it is not stored"

    def _selected(self, target: object, key: str, inherited: bool) -> bool:
        selection = self._options.selection
        if selection.excludes(key):
            return False
        included = selection.includes(key, inherited=inherited)
        if entries := entries_of(target):
            return any(self._selected(item, keys.join(key, segment), included) for segment, item in entries)
        return included

    def _set(self, slot: Slot | None, value: Later) -> str | None:
        if slot is None or not _is_settable(slot):
            return "it cannot be changed in place; put it in a dict or a list, which gets the loaded one"
        container, place = slot
        self._changed.add(id(container))
        self.changes.append(lambda: container.__setitem__(place, value()))
        return None

    def _match_value(self, value: object, target: object, slot: Slot | None) -> str | None:
        if type(target) is list and type(value) is list:
            return self._set((target, slice(None)), lambda: value)
        if not _is_settable(slot):
            is_same = type(target) is type(value) and target == value
            return None if is_same else "a plain value can only be set in a dict or a list"
        return self._set(slot, lambda: value)

    def _match_tensor(self, index: int, target: Any, key: keys.Key, slot: Slot | None) -> str | None:
        if framework := frameworks.of_immutable(type(target)):
            try:
                stand_in, make = framework.stand_in(target, self._source.tensors[index])
            except UnsupportedError as error:
                return str(error)
            return self.targets.add(index, stand_in, key) or self._set(slot, make)
        if type(target) in (int, float):
            stored = self._source.tensors[index]
            # A counter that starts as a number is an array after the first jitted step.
            if stored.framework == "jax" and not stored.shape:
                return self._set(slot, self._fresh(index, key))
        return self.targets.add(index, target, key)

    def _fresh(self, node: Node, key: keys.Key) -> Later:
        return prepare(self._source, self._options, node, key, self.targets.fresh)
