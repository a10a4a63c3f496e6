"""Fit a source to a format that keeps the tree and its plain values, but not every tensor."""

from collections.abc import Callable

from tensorhold.buffers.derived import DerivedSource, narrowed
from tensorhold.formats.exports import exportable
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import SKIPPED, Node, children, with_children
from tensorhold.model.tree.walk import tensor_indexes


def _mapped(node: Node, change: Callable[[Node], Node]) -> Node:
    below = children(node)
    return with_children(node, [_mapped(child, change) for child in below]) if below else change(node)


def fitted(
    source: Source, format_name: str, holds: Callable[[TensorSpec], bool], lossy: bool, *, lod: bool
) -> Source:
    """The source itself if it fits. Otherwise refuses, or if `lossy` gives one that goes without."""
    specs = {source.tensors[tensor] for tensor in tensor_indexes(source.tree)}
    if all(holds(spec) and (lod or spec.is_bare) for spec in specs):
        return source
    only_tensors = _mapped(source.tree, lambda leaf: leaf if type(leaf) is int else SKIPPED)
    fitting, keyed = exportable(narrowed(source, only_tensors), format_name, holds, lossy, lod=lod)
    kept = {tensor for _, tensor in keyed}
    tree = _mapped(source.tree, lambda leaf: SKIPPED if type(leaf) is int and leaf not in kept else leaf)
    return DerivedSource(
        fitting, tree, lambda spec: (spec if lod else spec.replace(lod=None, rows=None, height=None), None)
    )
