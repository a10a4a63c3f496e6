"""A source as a pickle that `paddle.load` reads.

Python's pickler would hold a copy of every array until it ends. So it pickles only a skeleton, with a
token for each array's elements, and the elements are streamed into the tokens' places.
"""

import io
import pickle
import re
import secrets
import struct
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

import numpy as np

from tensorhold.formats import dense
from tensorhold.formats.fitting import fitted
from tensorhold.formats.paddle_options import NAME_TABLE, name_table
from tensorhold.formats.pickles.allowed import DATA, canonical
from tensorhold.formats.pickles.arrays import NOTE
from tensorhold.formats.pickles.reader import CARRIERS, PIECE_TABLE
from tensorhold.model import keys
from tensorhold.model.boxes import Shape, cover
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.source import Source
from tensorhold.model.streams import Chunk
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.build import Revive, build_tree
from tensorhold.model.tree.walk import tensor_keys

PIECE_BYTES = 2**30 - 1
"""Under protocols 2 and 3, Paddle cuts a state dict's arrays into pieces of this size."""

_NAME = "Paddle's pickle"
_MAX_SHORT_LENGTH = 2**32 - 1


class _Slot:
    """A run of a tensor's elements, which is to be an array of this shape."""

    def __init__(self, tensor: int, spec: TensorSpec, shape: Shape, start: int = 0) -> None:
        self.tensor, self.spec, self.shape, self.start = tensor, spec, shape, start

    def dtype(self) -> np.dtype[Any]:
        spec = self.spec
        carrier = np.dtype(CARRIERS.get(spec.dtype, spec.dtype))
        understood = spec.dtype == "bfloat16" and spec.framework != "numpy"
        if spec.lod is None and (understood or spec.dtype not in ("uint16", *CARRIERS)):
            return carrier
        lod = None if spec.lod is None else [list(level) for level in spec.lod]
        return np.dtype(carrier, metadata={NOTE: {"dtype": spec.dtype, "lod": lod}})

    def chunks(self, source: Source) -> Iterator[Chunk]:
        if self.shape == self.spec.shape:
            yield from source.chunks(self.tensor)
            return
        for box in cover(self.spec.shape, self.start, self.start + prod(self.shape)):
            yield from source.chunks(self.tensor, box)


def _global_name(value: Any) -> str | None:
    """The name by which a pickle would refer to this value, if it would."""
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return canonical(value.__module__, value.__qualname__)
    # torch's dtypes are such.
    return f"{type(value).__module__}.{name}" if isinstance(name := value.__reduce_ex__(2), str) else None


class _SkeletonPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, protocol: int, allow_pickle: bool) -> None:
        super().__init__(file, protocol)
        self._allow_pickle = allow_pickle
        self.marker = secrets.token_hex(16).encode()
        self.slots: list[_Slot] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Slot:
            token = b"%b%08x" % (self.marker, len(self.slots))
            self.slots.append(value)
            # Fresh tuples, as NumPy's are, give the opcodes that our reader has a shortcut for.
            shape = tuple(iter(value.shape))
            return *np.empty(0).__reduce__()[:2], (1, shape, value.dtype(), False, token)
        if not self._allow_pickle and (name := _global_name(value)) and name not in DATA:
            raise UnsupportedError(
                f"a {name} is not on the allow-list of pickle files; convert it to dicts, lists, "
                "numbers, strings and tensors, or pass allow_pickle=True to both save and load"
            )
        return NotImplemented


def write(
    source: Source, revive: Revive, protocol: int = 4, *, lossy: bool = False, allow_pickle: bool = False
) -> Iterator[Chunk]:
    """The bytes of the file. What cannot be written is refused before the first is asked for."""
    source = fitted(source, _NAME, lambda spec: dense.can_hold(spec.dtype, spec.shape), lossy, lod=True)
    keyed = tensor_keys(source.tree)
    leaves: dict[int, Any] = {}
    for key, tensor in keyed:
        if (spec := source.tensors[tensor]).rows is not None:
            raise UnsupportedError(
                f"cannot save {keys.shown(key or None)}: SelectedRows go in a file of their own, "
                "with use_binary_format=True"
            )
        leaves[tensor] = _Slot(tensor, spec, spec.shape)
    table = name_table(source)
    # A plain dict has no place for an OrderedDict's attributes, and the general layout has.
    if table is not None and not (source.tree[0] == "ordered" and source.tree[3]):
        state = dict(build_tree(source.tree, leaves, revive))
        state.pop(NAME_TABLE, None)
        root: Any = {**state, NAME_TABLE: table} if protocol > 3 else _in_pieces(state, table)
    else:
        for key, tensor in keyed:
            if type(slot := leaves[tensor]) is _Slot and slot.spec.framework != "numpy":
                leaves[tensor] = (source.names.get(tensor) or key or "tensor", slot)
        _check_general(root := build_tree(source.tree, leaves, revive), None)
    # Protocol 4 may use the opcodes of 3, which have no frames whose lengths the elements would break.
    pickler = _SkeletonPickler(skeleton := io.BytesIO(), min(protocol, 3), allow_pickle)
    pickler.dump(root)
    prefix = pickle.BINUNICODE + b"\x28\0\0\0" if protocol == 2 else pickle.SHORT_BINBYTES + b"\x28"
    parts = re.split(re.escape(prefix + pickler.marker) + rb"([0-9a-f]{8})", skeleton.getvalue()[2:])
    return _filled(source, [pickler.slots[int(number, 16)] for number in parts[1::2]], parts[::2], protocol)


def _in_pieces(state: dict[Any, Any], table: dict[Any, str]) -> dict[Any, Any]:
    root: dict[Any, Any] = {}
    cut = {}
    for key, value in state.items():
        if type(value) is not _Slot or (count := prod(value.shape)) <= (
            most := PIECE_BYTES // value.spec.width
        ):
            root[key] = value
            continue
        pieces = {
            f"{key}@@.{number}": _Slot(value.tensor, value.spec, (min(most, count - start),), start)
            for number, start in enumerate(range(0, count, most))
        }
        root |= pieces
        cut[key] = {"OriginShape": value.shape, "slices": list(pieces)}
    return {**root, NAME_TABLE: table, **({PIECE_TABLE: cut} if cut else {})}


def _check_general(value: Any, key: keys.Key) -> None:
    """Paddle goes through the whole of a general layout, and stops at an iterable that it does not know."""
    if type(value) in (dict, OrderedDict):
        for segment, item in zip(keys.segments(list(value)), value.values(), strict=True):
            _check_general(item, keys.join(key, segment))
    elif type(value) in (list, tuple):
        for position, item in enumerate(value):
            if type(item) not in (int, float, str):
                _check_general(item, keys.join(key, str(position)))
    elif isinstance(value, Iterable) and not isinstance(value, str | set | np.ndarray):
        raise UnsupportedError(
            f"cannot save {keys.shown(key)}: Paddle could not load a {type(value).__name__} there; "
            "convert it to a dict, list, tuple or array, or save to a th:// name"
        )


def _filled(source: Source, slots: list[_Slot], between: list[bytes], protocol: int) -> Iterator[Chunk]:
    yield pickle.PROTO + bytes([protocol]) + between[0]
    for slot, after in zip(slots, between[1:], strict=True):
        size = prod(slot.shape) * slot.spec.width
        if protocol == 2:  # which has the bytes as Latin-1 text, in UTF-8
            size += sum(
                int(np.count_nonzero(np.frombuffer(block, np.int8) < 0)) for block in _blocks(slot, source)
            )
        if size <= _MAX_SHORT_LENGTH:
            yield (pickle.BINUNICODE if protocol == 2 else pickle.BINBYTES) + struct.pack("<I", size)
        elif protocol > 3:
            yield pickle.BINBYTES8 + struct.pack("<Q", size)
        else:
            raise UnsupportedError(f"protocol {protocol} cannot hold {slot.spec} here; use protocol 4")
        if protocol == 2:
            yield from (str(block, "latin-1").encode() for block in _blocks(slot, source))
        else:
            yield from slot.chunks(source)
        yield after


def _blocks(slot: _Slot, source: Source) -> Iterator[Chunk]:
    for chunk in slot.chunks(source):
        yield from (chunk[start : start + BLOCK_BYTES] for start in range(0, len(chunk), BLOCK_BYTES))
