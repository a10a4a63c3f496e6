"""A source's tree for people, and as JSON. Unlike the commands, it imports NumPy."""

from collections.abc import Iterator

from tensorhold.cli import output
from tensorhold.formats.tree_text import leaf_start, leaf_text
from tensorhold.model.keys import Key
from tensorhold.model.source import Source
from tensorhold.model.tree.nodes import Node, children
from tensorhold.model.tree.walk import keyed_children, leaves, tensor_indexes
from tensorhold.model.versions import TensorInfo
from tensorhold.transfer.progress import size_of

_VALUE_WIDTH = 60


def totals(source: Source) -> str:
    return f"{output.counted(len(tensor_indexes(source.tree)), 'tensor')}, {output.size(size_of(source))}"


def document(source: Source, key: Key) -> dict[str, object]:
    found = list(leaves(source.tree, key))
    return {
        "tensors": [TensorInfo.of(path, source.tensors[it]) for path, it in found if type(it) is int],
        "values": {path: leaf_text(source, it) for path, it in found if type(it) is not int},
    }


def say(source: Source, key: Key, depth: int | None) -> None:
    """A table of a container, and anything else in full."""
    print()
    if children(source.tree):
        rows = list(_rows(source, source.tree, key, 0, depth))
        output.say_table(["KEY", "DTYPE", "SHAPE", "SIZE", "DETAIL"], rows, right=["SIZE"])
    else:
        for line in leaf_text(source, source.tree).split("\n"):
            output.say(line)


def _rows(source: Source, node: Node, key: Key, level: int, depth: int | None) -> Iterator[list[str]]:
    for path, child in keyed_children(node, key):
        label = "  " * level + path.rpartition("/")[2]
        if type(child) is int:
            spec = source.tensors[child]
            detail = f"LoD of {output.counted(len(spec.lod), 'level')}" if spec.lod else ""
            detail = detail if spec.rows is None else f"selected rows of {spec.height:,}"
            yield [label, spec.dtype, str(list(spec.shape)), output.size(spec.nbytes), detail]
        elif children(child):
            sizes = [source.tensors[tensor].nbytes for tensor in tensor_indexes(child)]
            total = [output.size(sum(sizes)), output.counted(len(sizes), "tensor")] if sizes else ["", ""]
            yield [f"{label}/", "", "", *total]
            if level + 1 != depth:
                yield from _rows(source, child, path, level + 1, depth)
        else:
            yield [label, "", "", "", f"= {leaf_start(source, child, _VALUE_WIDTH)}"]
