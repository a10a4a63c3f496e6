"""Turn a source into fresh live state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorhold import frameworks
from tensorhold.buffers.cuda.inflow import read_into
from tensorhold.buffers.devices import Device
from tensorhold.frameworks.base import Allocate, Framework
from tensorhold.frameworks.objects import revive_object
from tensorhold.model import dtypes, keys
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.slices import parse_index, parse_sequences
from tensorhold.model.source import Source, Want
from tensorhold.model.tensors import wrapped
from tensorhold.model.tree.build import Tensors, build_tree
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import key_of, tensor_indexes


@dataclass
class LoadOptions:
    selection: keys.Selection = field(default_factory=keys.Selection)
    framework: str | None = None
    dtype: Any = None
    allow_pickle: bool = False
    slice: Any = None
    sequences: Any = None
    device: Any = None
    foreign_keys: frozenset[str] = frozenset()
    """Other ranks' keys. A part of `into=` that takes any form gets only those that it already has."""

    def __post_init__(self) -> None:
        if self.framework is not None:
            frameworks.named(self.framework)
        if self.device is not None:
            self.device = Device.parse(self.device)
        if self.dtype is not None:
            self.dtype = dtypes.parse(self.dtype)
            if self.dtype not in dtypes.FLOATS:
                raise InvalidDataError(f"dtype= casts floats to other floats, and {self.dtype} is not one")
        if self.slice is not None:
            self.slice = parse_index(self.slice)
        if self.sequences is not None:
            self.sequences = parse_sequences(self.sequences)

    def build(self, node: Node, tensors: Tensors, key: keys.Key = None) -> Any:
        return build_tree(
            node, tensors, functools.partial(revive_object, allow_pickle=self.allow_pickle), key
        )


def restore(source: Source, options: LoadOptions) -> Any:
    wants: list[Want] = []
    finish = prepare(source, options, source.tree, None, wants)
    read_into(source, wants)
    return finish()


def prepare(
    source: Source, options: LoadOptions, node: Node, key: keys.Key, wants: list[Want]
) -> Callable[[], Any]:
    """Add the reads for a fresh copy of the tree at `key`. After them, the result gives that copy."""
    makers: dict[int, tuple[Allocate, Framework]] = {}
    tensors: dict[int, Any] = {}
    immutable: list[tuple[int, Framework]] = []
    for index in sorted(tensor_indexes(node)):
        spec = source.tensors[index]
        allocate, framework = makers.get(id(spec)) or makers.setdefault(
            id(spec), _maker(source, index, options)
        )
        tensor, buffer = allocate()
        wants.append(Want(index, None, buffer))
        if framework.immutable_types:
            immutable.append((index, framework))
        elif spec.traits or not spec.is_bare or index in source.names:
            tensor = wrapped(framework.present(tensor, spec, source.names.get(index)), spec)
        tensors[index] = tensor
    # The tree comes first, so that a value that cannot be made is refused before the download.
    state = options.build(node, tensors, key)

    def finish() -> Any:
        for index, framework in immutable:
            spec = source.tensors[index]
            tensors[index] = wrapped(framework.freeze(tensors[index], spec, options.device), spec)
        return options.build(node, tensors, key) if immutable else state

    return finish


def _default_framework(saved_from: str, device: Device | None) -> str:
    """NumPy and CuPy stand in for each other, and for a framework that is not installed."""
    usable = (name for name in (saved_from, "numpy", "cupy") if frameworks.installed(name))
    return next((name for name in usable if frameworks.named(name).reaches(device)), "numpy")


def _maker(source: Source, index: int, options: LoadOptions) -> tuple[Allocate, Framework]:
    spec = source.tensors[index]
    framework = frameworks.named(options.framework or _default_framework(spec.framework, options.device))
    try:
        return framework.allocator(spec, options.device), framework
    except UnsupportedError as error:
        key = key_of(source.tree, index)
        choices = "framework=, dtype= or device=" if options.device else "framework= or dtype="
        raise UnsupportedError(f"cannot load {key!r}: {error}; choose another {choices}") from None
