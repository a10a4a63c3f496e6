"""Turn nodes back into live containers and plain values."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorhold.model import keys
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import MAX_NESTING
from tensorhold.model.tree.nodes import (
    FACTORIES,
    MAPPINGS,
    OBJECT,
    SEQUENCES,
    SKIPPED,
    VALUES,
    Node,
    Refusal,
)

Revive = Callable[[str, Any], object]
"""Makes an object from its kind and state, or raises UnsupportedError."""
Tensors = Sequence[Any] | Mapping[int, Any]


def build_tree(node: Node, tensors: Tensors, revive: Revive, key: keys.Key = None) -> Any:
    """Build the tree that stands at `key`. What a selection skipped is left out, or None in a sequence."""
    try:
        return _Builder(revive).build(node, tensors, 0)
    except Refusal as refusal:
        where = key if refusal.key is None else keys.join(key, refusal.key)
        raise UnsupportedError(f"cannot load {keys.shown(where)}: {refusal.reason}") from None


def build_keys(nodes: list[Node]) -> list[Any]:
    """The live keys of a mapping. They need no framework, so the server can read them too."""
    return _KEYS_ONLY.build_all(nodes, (), 0)


def check_grammar(roots: list[Node], tensor_count: int) -> None:
    """Refuse trees from outside that could not be built."""
    try:
        _Builder(lambda kind, state: object()).build_all(roots, range(tensor_count), 0)
    except (Refusal, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise InvalidDataError(f"the tree is malformed: {error!r}") from None


class _Builder:
    def __init__(self, revive: Revive) -> None:
        self._revive = revive

    def build(self, node: Node, tensors: Tensors, depth: int) -> Any:
        if type(node) is not list:
            return self.build_all([node], tensors, depth)[0]
        if node is SKIPPED:
            return None
        tag = node[0]
        if tag == "int":
            _, value = node
            return int.__index__(value)
        if tag == OBJECT:
            _, kind, state = node
            try:
                return self._revive(str.__str__(kind), state)
            except UnsupportedError as error:
                raise Refusal(str(error)) from None
        if depth >= MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if tag in MAPPINGS:
            return self._mapping(node, tensors, depth + 1)
        if tag in SEQUENCES:
            _, nodes, maxlen = node
            items = self._children(nodes, None, tensors, depth + 1)
            return deque(items, maxlen) if tag == "deque" else SEQUENCES[tag](items)
        _, state_node = node
        state = self.build(state_node, (), depth + 1)
        if type(state) is not VALUES[tag].state_kind:
            raise TypeError(f"a {tag} cannot be made from a {type(state).__name__}")
        return VALUES[tag].revive(state)

    def build_all(self, nodes: list[Node], tensors: Tensors, depth: int) -> list[Any]:
        return self._children(nodes, None, tensors, depth, named=False)

    def _mapping(self, node: Node, tensors: Tensors, depth: int) -> dict[Any, Any]:
        tag, name_nodes, nodes, extra = node
        names = _KEYS_ONLY.build_all(name_nodes, (), depth)
        plain = dict(zip(names, self._children(nodes, names, tensors, depth), strict=True))
        if len(plain) != len(names):
            raise ValueError("a dict has one key twice")
        if list in map(type, nodes):
            for name, child in zip(names, nodes, strict=True):
                if child is SKIPPED:
                    del plain[name]
        if tag == "default":
            return defaultdict(FACTORIES[extra], plain)
        if tag == "ordered":
            ordered = OrderedDict(plain)
            vars(ordered).update(self.build(extra, (), depth) or {})
            return ordered
        return Counter(plain) if tag == "counter" else plain

    def _children(
        self, nodes: list[Node], names: list[Any] | None, tensors: Tensors, depth: int, *, named: bool = True
    ) -> list[Any]:
        if type(nodes) is not list:
            raise TypeError("a container's items are not a list")
        kinds = set(map(type, nodes))
        if kinds <= _PLAIN:
            return nodes
        if kinds == {int}:
            return list(map(tensors.__getitem__, nodes))
        built: list[Any] = []
        try:
            for node in nodes:
                if type(node) is list:
                    built.append(self.build(node, tensors, depth))
                elif type(node) is int:
                    built.append(tensors[node])
                elif type(node) in _PLAIN:
                    built.append(node)
                else:
                    raise TypeError(f"a {type(node).__name__} is not a node")
        except Refusal as refusal:
            if named:
                refusal.path.append(str(len(built)) if names is None else keys.segments(names)[len(built)])
            raise
        return built


def _no_objects(kind: str, state: object) -> object:
    raise UnsupportedError(f"a {kind} cannot be a dict's key")


_PLAIN = {type(None), bool, float, str, bytes}
_KEYS_ONLY = _Builder(_no_objects)
