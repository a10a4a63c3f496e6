"""A whole tree as text for people to read: each key with its value, tensors as Paddle prints them."""

from tensorhold.formats.exports import Export
from tensorhold.formats.text import MAX_CHARACTERS, python_form
from tensorhold.model.limits import check_limit
from tensorhold.model.source import Source
from tensorhold.model.tree.build import build_tree
from tensorhold.model.tree.nodes import Node
from tensorhold.model.tree.walk import leaves, tensor_keys

MAX_TENSORS = 2000
_ADVICE = "; choose fewer with a key"


class _Unopened(str):
    """Stands for an object that only its framework, or an unpickler, could make."""

    def __repr__(self) -> str:
        return f"<{super().__repr__()}>"


def export(source: Source, lossy: bool = False) -> Export:
    """Text is a summary by its nature, so it never needs `lossy`."""
    check_limit("tensors to print", len(tensor_keys(source.tree)), MAX_TENSORS, _ADVICE)
    lines, size = [], 0
    for key, leaf in leaves(source.tree):
        label = "" if leaf is source.tree else f"{key!r}: "
        lines.append(f"{label}{leaf_text(source, leaf)}\n".encode())
        check_limit("characters to print", size := size + len(lines[-1]), MAX_CHARACTERS, _ADVICE)
    return Export(source, [b"".join(lines)])


def leaf_text(source: Source, leaf: Node) -> str:
    if type(leaf) is int:
        lod = source.tensors[leaf].lod
        return python_form(source, leaf, notes={"lod": [list(level) for level in lod]} if lod else None)
    try:
        return repr(build_tree(leaf, (), lambda kind, state: _Unopened(kind)))
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "<a very long number>"


def leaf_start(source: Source, leaf: Node, most: int = 200) -> str:
    """`leaf_text`, cut off after so many characters."""
    text = leaf_text(source, leaf)
    return text[:most] + "..." * (len(text) > most)
