"""Turn live containers and plain values into nodes."""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np

from tensorhold.model import keys
from tensorhold.model.dtypes import WIDTHS
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import MAX_INTEGER, MAX_NESTING
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import FACTORIES, MAPPINGS, SEQUENCES, VALUES, Node, Refusal

Encode = Callable[[Any], Node]
LowerFor = Callable[[type], Callable[[Any], object] | None]


def encode_tree(
    root: object,
    encoder_for: Callable[[type], Encode],
    fallback: Encode,
    lower_for: LowerFor = lambda kind: None,
) -> Node:
    """Encode a tree.

    `encoder_for` gives the function for a type that the grammar lacks, such as a tensor's. `fallback` gets
    the containers and scalars that the grammar knows only in part. Both raise InvalidDataError to refuse.
    `lower_for` is asked first, and may give a function that makes another tree to store in a value's place.
    """
    encoder = _Encoder(encoder_for, fallback, lower_for)
    try:
        return encoder.encode(root)
    except Refusal as refusal:
        raise UnsupportedError(f"cannot save {keys.shown(refusal.key)}: {refusal.reason}") from None
    except InvalidDataError as error:
        raise UnsupportedError(f"cannot save {keys.shown(None)}: {error}") from None
    finally:
        encoder.close()


def _itself(value: object) -> Node:
    return value


def _text(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidDataError("the text has a lone surrogate; store it as bytes (os.fsencode)") from None
    return value


class _Encoder:
    def __init__(self, encoder_for: Callable[[type], Encode], fallback: Encode, lower_for: LowerFor) -> None:
        self._lower_for = lower_for
        self._encoder_for = encoder_for
        self._fallback = fallback
        self._depth = 0
        self._keyless = False
        self._by_type: dict[type, Encode] = {
            **{codec.kind: functools.partial(self._value, tag) for tag, codec in VALUES.items()},
            **{kind: functools.partial(self._mapping, tag) for tag, kind in MAPPINGS.items()},
            **{kind: functools.partial(self._sequence, tag) for tag, kind in SEQUENCES.items()},
            **dict.fromkeys((type(None), bool, float, bytes), _itself),
            str: _text,
            int: self._integer,
        }

    def encode(self, value: object) -> Node:
        return (self._by_type.get(type(value)) or self._learn(type(value)))(value)

    def close(self) -> None:
        """The table refers back to the encoder, which would hold the tensors until garbage is collected."""
        self._by_type.clear()

    def _learn(self, kind: type) -> Encode:
        if lower := self._lower_for(kind):
            self._by_type[kind] = lambda value: self.encode(lower(value))
        else:
            self._by_type[kind] = self._scalar if issubclass(kind, np.generic) else self._encoder_for(kind)
        return self._by_type[kind]

    def _integer(self, value: int) -> Node:
        return ["int", value] if abs(value) <= MAX_INTEGER else self._value("bigint", value)

    def _scalar(self, value: np.generic) -> Node:
        return self._value("numpy.scalar", value) if value.dtype.name in WIDTHS else self._fallback(value)

    def _value(self, tag: str, value: object) -> Node:
        (state,) = self._without_keys([VALUES[tag].reduce(value)])
        if isinstance(value, set | frozenset):
            state[1].sort(key=msgspec.msgpack.encode)  # equal sets iterate differently on different ranks
        return [tag, state]

    def _mapping(self, tag: str, mapping: dict[Any, Any]) -> Node:
        extra = None
        if isinstance(mapping, defaultdict):
            if mapping.default_factory not in FACTORIES.values():
                return self._fallback(mapping)
            extra = getattr(mapping.default_factory, "__name__", None)
        elif isinstance(mapping, OrderedDict) and vars(mapping):
            (extra,) = self._without_keys([vars(mapping)])  # torch keeps `_metadata` there
        names = list(mapping)
        if set(map(type, names)) == {str}:
            _text("".join(names))
            encoded_names = names
        else:
            encoded_names = self._without_keys(names)
            try:
                build_keys(encoded_names)
            except Refusal:
                return self._fallback(mapping)
        return [tag, encoded_names, self._below(mapping.values(), names), extra]

    def _sequence(self, tag: str, items: Iterable[object]) -> Node:
        return [tag, self._below(items, None), items.maxlen if isinstance(items, deque) else None]

    def _without_keys(self, values: Iterable[object]) -> list[Node]:
        was, self._keyless = self._keyless, True
        try:
            return self._below(values, None)
        except Refusal as refusal:
            refusal.path.clear()
            raise
        finally:
            self._keyless = was

    def _below(self, values: Iterable[object], names: list[Any] | None) -> list[Node]:
        if self._depth >= MAX_NESTING:
            raise InvalidDataError(f"it is nested more than {MAX_NESTING} deep, or contains itself")
        nodes: list[Node] = []
        known = self._by_type.get
        self._depth += 1
        try:
            for value in values:
                nodes.append((known(type(value)) or self._learn(type(value)))(value))
        except (Refusal, InvalidDataError) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(str(error))
            refusal.path.append(str(len(nodes)) if names is None else keys.segments(names)[len(nodes)])
            raise refusal from None
        finally:
            self._depth -= 1
        if self._keyless and int in map(type, nodes):
            raise InvalidDataError("a tensor in a set, a dict's key or an attribute has no key; use a list")
        return nodes
