"""Live state as a source."""

import functools
from collections.abc import Hashable
from typing import Any

from tensorhold import frameworks
from tensorhold.buffers.source import BufferSource
from tensorhold.frameworks.base import Adopted, Framework
from tensorhold.frameworks.objects import encode_object, pickled
from tensorhold.model import lod as lods
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.source import Buffer, Source
from tensorhold.model.tensors import DenseTensor, TensorSpec
from tensorhold.model.tree.encode import Encode, encode_tree
from tensorhold.model.tree.nodes import Node


def live_source(state: object, *, allow_pickle: bool = False) -> Source:
    """Describe a tree without copying its tensors. Whatever cannot be stored is refused here."""
    tensors: list[TensorSpec] = []
    buffers: list[Buffer] = []
    names: dict[int, str] = {}
    indexes: dict[Hashable, int] = {}
    other = functools.partial(encode_object, allow_pickle=allow_pickle)

    def encoder_for(kind: type) -> Encode:
        framework = frameworks.of_tensor(kind)
        if framework is None and kind is not DenseTensor:
            return other
        adopt = framework.adopt if framework else _adopt_with_lod

        def encode_tensor(tensor: Any) -> Node:
            try:
                spec, buffer, identity, name = adopt(tensor)
            except UnsupportedError:
                if allow_pickle:
                    return pickled(tensor)
                raise
            index = indexes.setdefault(identity, len(tensors))
            if index == len(tensors):
                tensors.append(spec)
                buffers.append(buffer)
                if name:
                    names[index] = name
            return index

        return encode_tensor

    return BufferSource(encode_tree(state, encoder_for, other), tensors, buffers, names)


def _adopt_with_lod(tensor: DenseTensor) -> Adopted:
    spec, buffer, identity, name = framework_of_data(tensor).adopt(tensor.data)
    spec = spec.replace(lod=lods.freeze(tensor.lod))
    return spec, buffer, (identity, spec.lod), name


def framework_of_data(tensor: DenseTensor) -> Framework:
    if framework := frameworks.of_tensor(type(tensor.data)):
        return framework
    raise UnsupportedError(f"a DenseTensor holds a tensor, not a {type(tensor.data).__name__}")
