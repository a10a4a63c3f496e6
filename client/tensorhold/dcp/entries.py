"""A stored tree as DCP sees a state dict: flat, with dotted keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata

from tensorhold.dcp.common import Path
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import Node, is_mapping


class Entry(NamedTuple):
    path: Path
    node: Node


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def flatten(tree: Node) -> dict[str, Entry]:
    if not is_mapping(tree):
        raise UnsupportedError("DCP loads only dicts, and this version is not one; use tensorhold.load")
    entries: dict[str, Entry] = {}
    for entry in _walk(tree, ()):
        if entries.setdefault(key := dotted(entry.path), entry) is not entry:
            raise InvalidDataError(f"DCP would call two of the stored values {key!r}; use tensorhold.load")
    return entries


def _walk(node: Node, path: Path) -> Iterator[Entry]:
    if is_mapping(node):
        for name, child in zip(build_keys(node[1]), node[2], strict=True):
            yield from _walk(child, (*path, str(name)))
    elif _is_entered(node):
        for position, child in enumerate(node[1]):
            yield from _walk(child, (*path, position))
    else:
        yield Entry(path, node)


def _is_entered(node: Node) -> bool:
    """DCP goes into the lists that hold a tensor or a dict, and never into a tuple."""
    return (
        type(node) is list
        and node[0] == "list"
        and any(type(child) is int or is_mapping(child) or _is_entered(child) for child in node[1])
    )


def tensor_metadata(spec: TensorSpec) -> Any:
    """One chunk, whatever the stored pieces: DCP then asks for just the boxes that a rank holds."""
    size = torch.Size(spec.shape)
    whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return metadata.TensorStorageMetadata(
        metadata.TensorProperties(getattr(torch, spec.dtype)), size, [whole]
    )
