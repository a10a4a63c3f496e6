"""A pickle as a source, by the rules of Paddle's two layouts."""

import bisect
import itertools
from math import prod
from typing import Any

import numpy as np

from tensorhold.buffers.source import BufferSource
from tensorhold.formats.inputs import Input
from tensorhold.formats.paddle_options import NAME_TABLE
from tensorhold.formats.pickles.allowed import DATA, Global, Record, refusal
from tensorhold.formats.pickles.arrays import Array, Dtype, Span, bytes_of
from tensorhold.formats.pickles.machine import malformed, unpickle
from tensorhold.model import dtypes
from tensorhold.model import lod as lods
from tensorhold.model.errors import Error, UnsupportedError
from tensorhold.model.source import Readable, Source
from tensorhold.model.tensors import BIG_ENDIAN, TensorSpec
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.encode import Encode, encode_tree
from tensorhold.model.tree.nodes import OBJECT, Node, children

PIECE_TABLE = "UnpackBigParamInfor@@"
CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
"""The dtype of the array in which Paddle pickles each dtype that NumPy lacks."""


def read(data: Input, keep_name_table: bool = False, promote: bool = True) -> Source:
    """The pickle at the input's position, through the allow-list. The input is then at its end."""
    start = data.position
    source = source_of(unpickle(data, DATA), _stand_in, keep_name_table, promote)
    if sum(spec.nbytes for spec in source.tensors) > data.position - start:
        raise malformed("its arrays share their bytes, and claim more than it has")
    return source


def source_of(root: Any, other: Encode, keep_name_table: bool, promote: bool) -> Source:
    """`root` is what a pickle held, with arrays or their stand-ins. `other` encodes any other object.

    With `promote`, the arrays of a file that has no tensor become tensors, and so uint16 becomes bfloat16.
    """
    try:
        return _source_of(root, other, keep_name_table, promote)
    except UnsupportedError as error:
        raise UnsupportedError(str(error).replace("cannot save", "cannot load", 1)) from None
    except Error:
        raise
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise malformed(error) from None


def _source_of(root: Any, other: Encode, keep_name_table: bool, promote: bool) -> Source:
    table = None
    if isinstance(root, dict):
        root = _joined(root) if PIECE_TABLE in root else root
        if isinstance(root.get(NAME_TABLE), dict):
            table = root[NAME_TABLE] if keep_name_table else root.pop(NAME_TABLE)
    arrays: list[Array] = []
    indexes: dict[int, int] = {}

    def encode_array(array: Any) -> Node:
        if type(array) is not Array and array.dtype.name not in dtypes.WIDTHS:
            return other(array)
        if (index := indexes.setdefault(id(array), len(arrays))) == len(arrays):
            arrays.append(Array.of(array))
        return index

    tree = encode_tree(root, lambda kind: encode_array if kind in (Array, np.ndarray) else other, other)
    names: dict[int, str] = {}
    if table is None:
        tree = _without_pairs(tree, names)
    else:
        for key, node in zip(build_keys(tree[1]), tree[2], strict=True):
            if type(node) is int and type(name := table.get(key)) is str:
                names[node] = name
    all_are_tensors = promote and table is None and not names
    known: dict[tuple[object, ...], TensorSpec] = {}
    lod_owners: dict[int, int] = {}
    specs = []
    for index, array in enumerate(arrays):
        if not hasattr(array, "buffer"):
            raise ValueError("an array was never filled")
        is_tensor = all_are_tensors or index in names
        alike = (id(array.element), array.shape, is_tensor)
        if (spec := known.get(alike)) is None:
            spec = known[alike] = _spec(array, is_tensor)
            # Each use of a LoD is a copy of it, which a small file could ask for without end.
            if spec.lod and lod_owners.setdefault(id(array.element), index) != index:
                raise ValueError("arrays of different shapes share one LoD")
        specs.append(spec)
    return BufferSource(tree, specs, [array.buffer for array in arrays], names)


def _spec(array: Array, is_tensor: bool) -> TensorSpec:
    dtype, name, note = array.element
    lod = None
    if type(note) is dict:
        if name not in (note["dtype"], CARRIERS.get(note["dtype"])):
            raise ValueError(f"a {name} array is noted to be of another width")
        name, lod = note["dtype"], None if note["lod"] is None else lods.freeze(note["lod"])
    elif is_tensor and name == "uint16":
        name = "bfloat16"
    if is_tensor:
        return TensorSpec(name, array.shape, lod, "paddle")
    return TensorSpec(name, array.shape, lod, traits=() if dtype.isnative else (BIG_ENDIAN,))


def _without_pairs(node: Node, names: dict[int, str]) -> Node:
    """Turn each `(name, array)` into a tensor."""
    below = children(node)
    if not below:
        return node
    if node[0] == "tuple" and len(below) == 2 and type(below[0]) is str and type(below[1]) is int:
        names[below[1]] = below[0]
        return below[1]
    below[:] = [_without_pairs(child, names) if type(child) is list else child for child in below]
    return node


def _stand_in(value: object) -> Node:
    if type(value) is Span:
        return ["bytearray", bytes_of(value)] if value.is_mutable else bytes_of(value)
    if type(value) is Dtype and value.element.name in dtypes.WIDTHS:
        return [OBJECT, "numpy.dtype", (value.element.name, value.element.dtype.byteorder)]
    if type(value) is Record:
        device, seed, offset, engine = value.state
        if {type(device), type(seed), type(offset)} != {int} or type(engine) is not list:
            raise ValueError("a generator's state is not made of numbers")
        return [OBJECT, "paddle.GeneratorState", [device, seed, offset, bytes(engine)]]
    raise refusal(f"{value.name if type(value) is Global else type(value).__name__} as a value")


class _Chain:
    """Buffers back to back."""

    view = None

    def __init__(self, buffers: list[Readable], sizes: list[int]) -> None:
        self._buffers = buffers
        self._bounds = [0, *itertools.accumulate(sizes)]

    def copy_out(self, offset: int, into: memoryview) -> None:
        while into:
            at = bisect.bisect_right(self._bounds, offset) - 1
            part = into[: self._bounds[at + 1] - offset]
            self._buffers[at].copy_out(offset - self._bounds[at], part)
            into, offset = into[len(part) :], offset + len(part)


def _joined(root: dict[Any, Any]) -> dict[Any, Any]:
    """Put together the arrays that protocols 2 and 3 have in pieces, each where its first piece is."""
    wholes: dict[Any, tuple[Any, Array]] = {}
    used = {PIECE_TABLE}
    for key, entry in root[PIECE_TABLE].items():
        pieces = [Array.of(root[name]) for name in entry["slices"]]
        counts = [prod(piece.shape) for piece in pieces]
        whole = Array()
        whole.element, whole.shape = pieces[0].element, tuple(map(int.__index__, entry["OriginShape"]))
        alike = all(piece.element.dtype == whole.element.dtype for piece in pieces)
        if not alike or sum(counts) != prod(TensorSpec("uint8", whole.shape).shape):
            raise ValueError(f"the pieces of {key!r} do not make up its shape")
        width = whole.element.dtype.itemsize
        whole.buffer = _Chain([piece.buffer for piece in pieces], [count * width for count in counts])
        wholes[entry["slices"][0]] = key, whole
        used.update(entry["slices"])
    return dict(
        wholes.get(key, (key, value)) for key, value in root.items() if key in wholes or key not in used
    )
