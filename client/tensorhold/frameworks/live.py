"""Live state as a source."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import msgspec

from tensorhold import frameworks
from tensorhold.buffers.host import EMPTY
from tensorhold.buffers.source import BufferSource, Parts
from tensorhold.frameworks.base import Adopted, Distributed, Framework
from tensorhold.frameworks.objects import encode_object, pickled
from tensorhold.frameworks.records import opener_for
from tensorhold.frameworks.stateful import is_stateful
from tensorhold.frameworks.survey import Survey
from tensorhold.model.boxes import tiles
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer, Source
from tensorhold.model.tensors import Shard, Shards, TensorSpec, Wrapper
from tensorhold.model.tree.encode import Encode, encode_tree
from tensorhold.model.tree.nodes import Node


def live_source(
    state: object, *, allow_pickle: bool = False, partial: bool = False, objects: bool = True
) -> Source:
    """Describe a tree without copying its tensors. Whatever cannot be stored is refused here.

    `partial` allows shards that other ranks complete. With `objects`, an object is stored as its state
    dict and a record as its fields.
    """
    tensors: list[TensorSpec] = []
    buffers: list[Buffer] = []
    names: dict[int, str] = {}
    indexes: dict[Hashable, int] = {}
    parts: dict[int, Parts] = {}
    other = functools.partial(encode_object, allow_pickle=allow_pickle)
    survey = Survey(state)

    def encode_shards(value: Shard | Shards, traits: tuple[str, ...] = ()) -> Node:
        shards = value.parts if isinstance(value, Shards) else [value]
        adopted = {shard.box: framework_of_data(shard).adopt(shard.data) for shard in shards}
        first, _, _, name = next(iter(adopted.values()))
        spec = first.replace(shape=shards[0].global_shape, traits=first.traits + traits)
        if any(other.dtype != spec.dtype for other, *_ in adopted.values()):
            raise UnsupportedError("its shards differ in dtype")
        if not (partial or tiles(adopted, spec.shape)):
            raise UnsupportedError("it is only a shard of a tensor; save on every rank with distributed=True")
        identity = (spec, *((box, memory) for box, (_, _, memory, _) in adopted.items()))
        if (index := indexes.setdefault(identity, len(tensors))) == len(tensors):
            tensors.append(spec)
            buffers.append(EMPTY)
            parts[index] = [(box, buffer) for box, (_, buffer, _, _) in adopted.items()]
            names.update({index: name} if name else {})
        return index

    def lower_for(kind: type) -> Callable[[Any], object] | None:
        if not objects:
            return None
        if is_stateful(kind):
            return survey.lowered
        if opener := opener_for(kind):
            return lambda value: opener(value).fields
        return None

    def encoder_for(kind: type) -> Encode:
        if issubclass(kind, Shard | Shards):
            return encode_shards
        if (adopt := adopter_for(kind)) is None:
            return other

        def encode_tensor(tensor: Any) -> Node:
            try:
                spec, buffer, memory, name = adopt(tensor)
            except Distributed:
                if (framework := frameworks.of_tensor(kind)) is None:
                    raise
                part = framework.local_part(tensor)
                if isinstance(part, Shard | Shards):
                    return encode_shards(part, framework.traits(tensor))
                spec, buffer, memory, name = framework.adopt(part)
            except UnsupportedError:
                if allow_pickle:
                    return pickled(tensor)
                raise
            index = indexes.setdefault(memory, len(tensors))
            if index == len(tensors):
                tensors.append(spec)
                buffers.append(buffer)
                if name:
                    names[index] = name
            return index

        return encode_tensor

    source = BufferSource(encode_tree(state, encoder_for, other, lower_for), tensors, buffers, names, parts)
    source.model_buffers, source.by_parameter = survey.model_buffers(), survey.by_parameter
    return source


def adopter_for(kind: type) -> Callable[[Any], Adopted] | None:
    """How to reach the tensor in a value of this type, if it is or holds one."""
    if framework := frameworks.of_tensor(kind):
        return framework.adopt
    if issubclass(kind, Wrapper):
        return _adopt_wrapped
    if (owner := frameworks.owning(kind)) and issubclass(kind, owner.holder_types):
        return lambda holder: (
            _adopt_wrapped(held) if isinstance(held := owner.unwrap(holder), Wrapper) else owner.adopt(held)
        )
    return None


def _adopt_wrapped(wrapper: Wrapper) -> Adopted:
    spec, buffer, memory, name = framework_of_data(wrapper).adopt(wrapper.data)
    spec = wrapper.describe(spec)
    return spec, buffer, msgspec.structs.replace(memory, spec=spec), name


def framework_of_data(wrapper: Wrapper | Shard) -> Framework:
    if framework := frameworks.of_tensor(type(wrapper.data)):
        return framework
    raise UnsupportedError(f"a {type(wrapper).__name__} holds a tensor, not a {type(wrapper.data).__name__}")
