"""safetensors files. Their `__metadata__` is the attribute `metadata` of the root OrderedDict."""

import struct
from collections import OrderedDict
from typing import Any

import msgspec

from tensorhold.formats.exports import Export, exportable, refuse_losses
from tensorhold.formats.inputs import Input, InputSource
from tensorhold.model import limits
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.build import build_tree
from tensorhold.model.tree.nodes import MAPPINGS, Node, dict_node

_DTYPES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the file counts halves of a byte, and torch whole ones
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 100_000_000
LONE_KEY = "tensor"


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _spec(code: str, shape: tuple[int, ...]) -> TensorSpec:
    if code not in _DTYPES:
        raise UnsupportedError(f"the dtype {code!r} of this safetensors file cannot be stored")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise UnsupportedError("an F4 tensor can be stored only if its last dimension is even")
        shape = (*shape[:-1], shape[-1] // 2)
    return TensorSpec(_DTYPES[code], shape)


def read(data: Input) -> Source:
    (length,) = _LENGTH.unpack(data.take(_LENGTH.size, "a safetensors header"))
    limits.check_limit("bytes in a safetensors header", length, MAX_HEADER_BYTES)
    try:
        header = msgspec.json.decode(data.take(length, "a safetensors header"), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop(_METADATA, b"null"), type=dict[str, str] | None)
        entries = list(map(msgspec.json.Decoder(_Entry).decode, header.values()))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidDataError(f"the safetensors header is malformed: {error}") from None
    names, start = list(header), data.position
    specs = {kind: _spec(*kind) for kind in {(entry.dtype, entry.shape) for entry in entries}}
    tensors: list[TensorSpec] = []
    buffers, indexes = [], [0] * len(entries)
    for at in sorted(range(len(entries)), key=lambda at: entries[at].data_offsets):
        entry, offset = entries[at], data.position - start
        spec = specs[entry.dtype, entry.shape]
        if entry.data_offsets != (offset, offset + spec.nbytes):
            raise InvalidDataError(
                f"the safetensors header puts {names[at]!r} at {list(entry.data_offsets)}, "
                f"but as {spec} it belongs at {[offset, offset + spec.nbytes]}"
            )
        indexes[at] = len(tensors)
        tensors.append(spec)
        buffers.append(data.elements(spec))
    root = dict_node(names, indexes)
    return InputSource(data, root if metadata is None else with_metadata(root, metadata), tensors, buffers)


def with_metadata(root: Node, metadata: dict[str, str]) -> Node:
    """The mapping `root` as an OrderedDict that carries this metadata."""
    attributes = dict_node(["metadata"], [dict_node(metadata, metadata.values())])
    return ["ordered", root[1], root[2], attributes]


def metadata_of(root: Node, lossy: bool = True) -> dict[str, str] | None:
    if type(root) is not list or root[0] != "ordered":
        return None
    empty: OrderedDict[Any, Any] = build_tree(["ordered", [], [], root[3]], (), lambda kind, state: None)
    if (metadata := getattr(empty, "metadata", None)) is None:
        return None
    entries = metadata if isinstance(metadata, dict) else {"metadata": None}
    text = {key: value for key, value in entries.items() if type(key) is type(value) is str}
    refuse_losses(
        "safetensors", {"metadata other than text": [str(key) for key in entries if key not in text]}, lossy
    )
    return text


def _holds(spec: TensorSpec) -> bool:
    return spec.dtype in _CODES and (_CODES[spec.dtype] != "F4" or bool(spec.shape))


def file_keys(root: Node, keyed: list[tuple[str, int]]) -> list[str]:
    """A flat dict's own keys go in as they are. Nested ones go in as paths."""
    if type(root) is int:
        return [LONE_KEY] * len(keyed)
    keys = [key for key, _ in keyed]
    flat = (
        root[0] in MAPPINGS
        and all(type(name) is str for name in root[1])
        and not any("/" in key for key in keys)
    )
    return [key.replace("~1", "/").replace("~0", "~") for key in keys] if flat else keys


def export(source: Source, lossy: bool = False) -> Export:
    source, keyed = exportable(source, "safetensors", _holds, lossy)
    names = file_keys(source.tree, keyed) if keyed else []
    if _METADATA in names:
        raise UnsupportedError(f"safetensors cannot hold a tensor with the key {_METADATA!r}")
    # Wide elements go first, so that every tensor is aligned with no gaps, which the format forbids.
    order = sorted(range(len(keyed)), key=lambda at: -source.tensors[keyed[at][1]].width)
    metadata = metadata_of(source.tree, lossy)
    header: dict[str, object] = {} if metadata is None else {_METADATA: metadata}
    header |= dict.fromkeys(names)
    offset = 0
    for at in order:
        spec = source.tensors[keyed[at][1]]
        code = _CODES[spec.dtype]
        shape = (*spec.shape[:-1], 2 * spec.shape[-1]) if code == "F4" else spec.shape
        header[names[at]] = _Entry(code, shape, (offset, offset := offset + spec.nbytes))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    limits.check_limit("bytes in a safetensors header", len(text), MAX_HEADER_BYTES)
    return Export(source, [_LENGTH.pack(len(text)) + text, *(keyed[at][1] for at in order)])
