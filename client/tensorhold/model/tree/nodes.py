"""The grammar of a stored tree, which is made of MessagePack values.

    an integer                          the tensor with that index
    None, a bool, float, str or bytes   itself
    [mapping tag, keys, values, extra]  see MAPPINGS
    [sequence tag, items, extra]        see SEQUENCES
    ["int", value]                      an integer of 64 bits
    ["object", kind, state]             a framework's own value, or a pickle
    [any other tag, state]              see VALUES

Only the values of mappings and the items of sequences have keys, so only they may hold tensors.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy as np

from tensorhold.model import dtypes

Node = Any

OBJECT = "object"
SKIPPED: Node = ["skipped"]
"""Stands where a selection left something out. It is never stored."""

MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter, "default": defaultdict}
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "deque": deque}
FACTORIES: dict[str | None, type | None] = {
    None: None,
    **{kind.__name__: kind for kind in (dict, list, set, int, float, str)},
}
"""What a stored defaultdict may make its missing values with."""


class ValueCodec(NamedTuple):
    """How a value without keys becomes a state of simpler values, and comes back from it."""

    kind: type
    state_kind: type
    reduce: Callable[[Any], object]
    revive: Callable[[Any], object]


def _revive_scalar(state: tuple[str, bytes]) -> object:
    (scalar,) = np.frombuffer(state[1], dtypes.to_numpy(dtypes.parse(state[0])))
    return scalar


VALUES: dict[str, ValueCodec] = {
    "bigint": ValueCodec(int, str, hex, lambda text: int(text, 16)),
    "complex": ValueCodec(complex, tuple, attrgetter("real", "imag"), lambda parts: complex(*parts)),
    "bytearray": ValueCodec(bytearray, bytes, bytes, bytearray),
    "set": ValueCodec(set, list, list, set),
    "frozenset": ValueCodec(frozenset, list, list, frozenset),
    "range": ValueCodec(range, tuple, attrgetter("start", "stop", "step"), lambda parts: range(*parts)),
    "path": ValueCodec(PosixPath, str, str, PosixPath),
    "numpy.str": ValueCodec(np.str_, str, str, np.str_),
    "numpy.scalar": ValueCodec(np.generic, tuple, lambda it: (it.dtype.name, it.tobytes()), _revive_scalar),
}


def is_mapping(node: Node) -> bool:
    return type(node) is list and node[0] in MAPPINGS


def dict_node(names: Iterable[Node], values: Iterable[Node]) -> Node:
    return ["dict", list(names), list(values), None]


def children(node: Node) -> list[Node] | None:
    """The nodes below this one that have keys, or None for a leaf."""
    if type(node) is list:
        if node[0] in MAPPINGS:
            return node[2]  # type: ignore[no-any-return]
        if node[0] in SEQUENCES:
            return node[1]  # type: ignore[no-any-return]
    return None


def with_children(node: Node, replacements: list[Node]) -> Node:
    return [*node[:-2], replacements, node[-1]]


class Refusal(Exception):
    """A value that cannot be encoded or built. Containers add their segment as it passes through them."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []

    @property
    def key(self) -> str | None:
        return "/".join(reversed(self.path)) if self.path else None
