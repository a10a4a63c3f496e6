"""The options of `paddle.save` and `paddle.load`, which files and `th://` names both take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Source
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import SKIPPED, Node, dict_node, is_mapping
from tensorhold.model.tree.walk import tensor_indexes

NAME_TABLE = "StructuredToParameterName@@"
"""The key under which a state dict's file lists the tensors' own names."""


@dataclass
class _Options:
    @classmethod
    def of(cls, given: Mapping[str, Any], call: str) -> Self:
        known = {field.name for field in fields(cls)}
        for name, value in given.items():
            if name not in known:
                raise UnsupportedError(f"{call} has no option {name}=")
            if name in ("use_binary_format", "keep_name_table") and not isinstance(value, bool | None):
                raise UnsupportedError(f"{name} is True or False, not {value!r}")
            if name.endswith("_filename") and not isinstance(value, str | os.PathLike | None):
                raise UnsupportedError(f"{name} is the name of a file, not {value!r}")
        return cls(**given)


@dataclass
class PaddleSave(_Options):
    protocol: int = 4
    pickle_protocol: int | None = None
    use_binary_format: bool = False
    safetensors: bool = False

    def __post_init__(self) -> None:
        if self.use_binary_format and self.safetensors:
            raise InvalidDataError("use_binary_format and safetensors are two formats; choose one")
        if self.pickle_protocol is not None:
            self.protocol = self.pickle_protocol
        if not self.use_binary_format and (type(self.protocol) is not int or not 2 <= self.protocol <= 4):
            raise InvalidDataError(f"protocol is 2, 3 or 4, not {self.protocol!r}")


@dataclass
class PaddleLoad(_Options):
    return_numpy: bool = False
    keep_name_table: bool = False
    safetensors: bool = False
    model_filename: str | None = None
    params_filename: str | None = None

    def framework(self, asked: str | None) -> str | None:
        if self.return_numpy and asked not in (None, "numpy"):
            raise InvalidDataError(f"return_numpy=True contradicts framework={asked!r}")
        return "numpy" if self.return_numpy else asked


def name_table(source: Source) -> dict[Any, str] | None:
    """Each tensor's name by its key, if Paddle would take this tree for a state dict.

    To Paddle an array is a plain value. A tensor that has no name is called after its key.
    """

    def is_tensor(node: Node) -> bool:
        return type(node) is int and source.tensors[node].framework != "numpy"

    if not is_mapping(source.tree):
        return None
    table = {}
    for key, node in zip(build_keys(source.tree[1]), source.tree[2], strict=True):
        if is_tensor(node):
            table[key] = source.names.get(node) or str(key)
        elif node is not SKIPPED and (not is_mapping(node) or any(map(is_tensor, tensor_indexes(node)))):
            return None
    return table


def add_name_table(source: Source) -> None:
    """Give a stored state dict the table that its file would have."""
    table = name_table(source)
    if table is None:
        return
    tag, keys, nodes, extra = source.tree
    if NAME_TABLE not in keys:
        named = [key for key, node in zip(keys, nodes, strict=True) if type(node) is int]
        entry = dict_node(named, table.values())
        source.tree = [tag, [*keys, NAME_TABLE], [*nodes, entry], extra]
