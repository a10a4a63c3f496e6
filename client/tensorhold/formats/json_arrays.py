"""Tensors as JSON: nested arrays, or objects with `dtype`, `shape` and `data`.

JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and "-Infinity".
A complex number is a pair.
"""

import json
import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhold.buffers.host import HostBuffer
from tensorhold.formats.exports import Export, refuse_losses
from tensorhold.formats.inputs import Input
from tensorhold.model import dtypes, keys
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_NESTING, MAX_RANK, MIB, check_limit
from tensorhold.model.source import Source, Want
from tensorhold.model.streams import scratch
from tensorhold.model.tensors import DenseTensor, SelectedRows, TensorSpec
from tensorhold.model.tree.build import build_keys
from tensorhold.model.tree.nodes import MAPPINGS, Node, children
from tensorhold.model.tree.walk import keyed_children, tensor_keys

MAX_BYTES = 16 * MIB
MAX_ELEMENTS = 500_000
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_SPELLED = {repr(value): text for text, value in _NOT_FINITE.items()}
_PARTS = {"complex64": "float32", "complex128": "float64"}


class _Described(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    dtype: str | None = None
    shape: Shape | None = None
    lod: tuple[tuple[int, ...], ...] | None = None
    rows: list[int] | None = None
    height: int | None = None
    data: Any


def read_state(data: Input, dtype: str | None = None, shape: Shape | None = None) -> Any:
    """An array, or for a JSON object a tree of arrays and plain values."""
    text = bytes(data.peek(MAX_BYTES + 1))
    if len(text) > MAX_BYTES:
        raise InvalidDataError(f"JSON is limited to {MAX_BYTES:,} bytes; send .npy or raw bytes instead")
    try:
        document = json.loads(text, parse_constant=str, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InvalidDataError(f"the JSON is malformed, or nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise InvalidDataError(f"the JSON is malformed: {error}") from None
    if not _has_objects(document):
        return _array(document, dtype, shape)
    if shape is not None:
        raise InvalidDataError("shape= is for a JSON array, and this has objects")
    return _state(document, dtype, ())


def _has_objects(value: object) -> bool:
    return isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(item, dict) for item in value)
    )


def is_json(data: Input) -> bool:
    """Whether the input is one whole JSON document, and small enough to be read as such."""
    text = bytes(data.peek(MAX_BYTES))
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has one key twice")
    return found


def _state(value: Any, dtype: str | None, path: tuple[str, ...]) -> Any:
    check_limit("levels of nesting", len(path), MAX_NESTING)
    if isinstance(value, dict) and not ("data" in value and value.keys() & {"dtype", "shape"}):
        entries = zip(value.items(), keys.segments(list(value)), strict=True)
        return {name: _state(item, dtype, (*path, part)) for (name, item), part in entries}
    if isinstance(value, list) and _has_objects(value):
        return [_state(item, dtype, (*path, str(at))) for at, item in enumerate(value)]
    try:
        if isinstance(value, list):
            return value if value and all(map(_is_text, value)) else _array(value, dtype, None)
        if isinstance(value, float) and math.isinf(value):
            raise InvalidDataError("a number does not fit float64")
        if not isinstance(value, dict):
            return _NOT_FINITE.get(value, value)
        described = msgspec.convert(value, _Described, strict=False)  # some writers put 3.0 for 3
        own = described.dtype and dtypes.parse(described.dtype)
        if own and dtype and own != dtype:
            raise InvalidDataError(f"dtype={dtype} contradicts the JSON's own {own}")
        array = _array(described.data, own or dtype, described.shape)
        if described.rows is not None or described.height is not None:
            return SelectedRows(array, described.rows, described.height)  # type: ignore[arg-type]
        return DenseTensor(array, described.lod) if described.lod else array
    except (InvalidDataError, msgspec.ValidationError) as error:
        raise InvalidDataError(f"{error}, at {'/'.join(path)!r}" if path else str(error)) from None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value not in _NOT_FINITE


def _array(nested: Any, dtype: str | None, shape: Shape | None) -> NDArray[Any]:
    cells = np.array(nested, dtype=object)
    values = cells.ravel().tolist()
    kinds = set(map(type, values))
    if list in kinds:
        raise InvalidDataError(
            f"the rows of the JSON array differ in length, or it is nested too deep for {MAX_RANK} dimensions"
        )
    if odd := [value for value in values if _is_text(value) or value is None or isinstance(value, dict)]:
        raise InvalidDataError(f"the JSON array has {json.dumps(odd[0])[:40]}, which is not a number")
    if bool in kinds and len(kinds) > 1:
        raise InvalidDataError("the JSON array mixes true and false with numbers")
    inferred = dtype is None
    dtype = dtype or ("bool" if kinds == {bool} else "int64" if kinds == {int} else "float64")
    array = _numbers(values, _PARTS.get(dtype, dtype), exact=inferred).reshape(cells.shape)
    if dtype in _PARTS:
        if array.size and list(array.shape[-1:]) != [2]:
            raise InvalidDataError("a complex number is a pair: [real, imaginary]")
        array = array.view(dtype)[..., 0] if array.size else array.astype(dtype)
    if shape is None or shape == array.shape:
        return array
    if TensorSpec(dtype, shape).nbytes != array.nbytes or (array.ndim > 1 and array.size):
        raise InvalidDataError(f"the JSON array has the shape {list(array.shape)}, not {list(shape)}")
    return array.reshape(shape)


def _numbers(values: list[Any], dtype: str, *, exact: bool) -> NDArray[Any]:
    """Floats may be rounded to a dtype that was asked for. Nothing else may change."""
    if dtype not in dtypes.FLOATS | dtypes.NUMPY_OWN:
        raise InvalidDataError(f"{dtype} cannot be given as JSON")
    is_float = dtype in dtypes.FLOATS
    numbers = [_NOT_FINITE[value] if type(value) is str else value for value in values]
    try:
        with np.errstate(all="ignore"):
            array = np.array(numbers, np.float64 if is_float else dtype).astype(dtypes.to_numpy(dtype))
    except (OverflowError, ValueError) as error:
        raise InvalidDataError(f"a number does not fit {dtype}: {error}") from None
    for given, number, stored in zip(values, numbers, array.tolist(), strict=True):
        if type(given) is str:
            fits = repr(float(stored)) == repr(number)
        else:
            fits = math.isfinite(stored) and (stored == number or (is_float and not exact))
        if not fits:
            raise InvalidDataError(f"{given} does not fit {dtype}; choose another dtype=")
    return array


def export(source: Source, lossy: bool = False) -> Export:
    shapes = [source.tensors[tensor].shape for _, tensor in tensor_keys(source.tree)]
    count = sum(math.prod(max(length, 1) for length in shape) for shape in shapes)
    check_limit("elements for JSON", count, MAX_ELEMENTS, "; take a slice, or choose another format")
    lost: list[str] = []
    wants: list[Want] = []
    pending: list[tuple[_Described, TensorSpec, memoryview]] = []

    def convert(node: Node, key: keys.Key) -> Any:
        if type(node) is int and (spec := source.tensors[node]).dtype in dtypes.FLOATS | dtypes.NUMPY_OWN:
            rows = None if spec.rows is None else np.frombuffer(spec.rows, "<i8").tolist()
            lod, memory = spec.lod or None, scratch(spec.nbytes)
            described = _Described(
                dtype=spec.dtype, shape=spec.shape, lod=lod, rows=rows, height=spec.height, data=[]
            )
            wants.append(Want(node, None, HostBuffer(memory)))
            pending.append((described, spec, memory))
            return described
        if children(node) is not None:
            items = [convert(child, child_key) for child_key, child in keyed_children(node, key)]
            if node[0] not in MAPPINGS:
                return items
            names = build_keys(node[1])
            return dict(
                zip(names if set(map(type, names)) == {str} else keys.segments(names), items, strict=True)
            )
        if type(node) is list and node[0] == "int":
            return node[1]
        if type(node) in (int, list, bytes):
            lost.append(key or "")
            return None
        return _SPELLED.get(repr(node), node) if type(node) is float else node

    document = convert(source.tree, None)
    refuse_losses("JSON", {"the value": lost}, lossy)
    source.read(wants)
    for described, spec, memory in pending:
        described.data = _nested(spec, memory)
    return Export(source, [msgspec.json.encode(document) + b"\n"])


def spelled(document: object) -> Any:
    """Structs, lists and dicts as plain values for JSON, with NaN and the infinities as their strings."""

    def convert(value: Any) -> Any:
        if type(value) is float:
            return value if math.isfinite(value) else _SPELLED[repr(value)]
        if type(value) is dict:
            return {name: convert(item) for name, item in value.items()}
        return [convert(item) for item in value] if type(value) in (list, tuple) else value

    return convert(msgspec.to_builtins(document))


def _nested(spec: TensorSpec, memory: memoryview) -> Any:
    dtype = _PARTS.get(spec.dtype, spec.dtype)
    values = np.frombuffer(memory, dtypes.to_numpy(dtype))
    if dtype in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            floats = values.astype(np.float64)
        values = floats.astype(object)
        odd = ~np.isfinite(floats)
        values[odd] = [_SPELLED[repr(value)] for value in floats[odd].tolist()]
    return values.reshape(spec.shape + (2,) * (spec.dtype in _PARTS)).tolist()
