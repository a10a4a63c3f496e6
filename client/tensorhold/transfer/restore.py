"""Turn a source into fresh live state."""

import functools
from dataclasses import dataclass, field
from typing import Any

from tensorhold import frameworks
from tensorhold.buffers.sinks import CastSink
from tensorhold.frameworks.base import Allocate, Framework
from tensorhold.frameworks.objects import revive_object
from tensorhold.model import dtypes, keys
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Sink, Source, Want
from tensorhold.model.tensors import DenseTensor, TensorSpec
from tensorhold.model.tree.build import Tensors, build_tree
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import select, tensor_indexes, tensor_keys


@dataclass
class LoadOptions:
    selection: keys.Selection = field(default_factory=keys.Selection)
    framework: str | None = None
    dtype: Any = None
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        if self.framework is not None:
            frameworks.named(self.framework)
        if self.dtype is not None:
            self.dtype = dtypes.parse(self.dtype)
            if self.dtype not in dtypes.FLOATS:
                raise InvalidDataError(f"dtype= casts floats to other floats, and {self.dtype} is not one")

    def cast(self, stored: TensorSpec) -> TensorSpec:
        """How a stored tensor is to be given back."""
        if self.dtype in (None, stored.dtype) or stored.dtype not in dtypes.FLOATS:
            return stored
        return stored.replace(dtype=self.dtype)

    def build(self, node: Node, tensors: Tensors, key: keys.Key = None) -> Any:
        return build_tree(
            node, tensors, functools.partial(revive_object, allow_pickle=self.allow_pickle), key
        )


def casting(sink: Sink, stored: TensorSpec, wanted: TensorSpec) -> Sink:
    return sink if stored.dtype == wanted.dtype else CastSink(sink, stored.dtype, wanted.dtype)


def restore(source: Source, options: LoadOptions) -> Any:
    tree = select(source.tree, options.selection)
    indexes = range(len(source.tensors)) if tree is source.tree else sorted(tensor_indexes(tree))
    makers: dict[int, tuple[Allocate, TensorSpec, Framework]] = {}
    tensors: dict[int, Any] = {}
    wants: list[Want] = []
    unfinished: list[tuple[int, TensorSpec, Framework]] = []
    for index in indexes:
        stored = source.tensors[index]
        allocate, spec, framework = makers.get(id(stored)) or makers.setdefault(
            id(stored), _maker(source, index, options)
        )
        tensors[index], buffer = allocate()
        wants.append(Want(index, None, buffer if spec is stored else casting(buffer, stored, spec)))
        if spec.traits or spec.lod is not None or index in source.names:
            unfinished.append((index, spec, framework))
    for index, spec, framework in unfinished:
        tensor = framework.present(tensors[index], spec, source.names.get(index))
        tensors[index] = tensor if spec.lod is None else DenseTensor(tensor, spec.lod)
    # The tree comes first, so that a value that cannot be made is refused before the download.
    state = options.build(tree, tensors)
    source.read(wants)
    return state


def _maker(source: Source, index: int, options: LoadOptions) -> tuple[Allocate, TensorSpec, Framework]:
    spec = options.cast(source.tensors[index])
    name = options.framework or (spec.framework if frameworks.installed(spec.framework) else "numpy")
    framework = frameworks.named(name)
    try:
        return framework.allocator(spec), spec, framework
    except UnsupportedError as error:
        key = next(key for key, tensor in tensor_keys(source.tree) if tensor == index)
        raise UnsupportedError(f"cannot load {key!r}: {error}; choose another framework= or dtype=") from None
