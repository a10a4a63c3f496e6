"""The folders of `paddle.distributed.save_state_dict`: a file per rank, and one that places the shards."""

import functools
from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import msgspec

from tensorhold.formats.assembled import Assembled, Part, tensors_by_name
from tensorhold.formats.inputs import Input
from tensorhold.formats.pickles.allowed import CHECKPOINT_METADATA
from tensorhold.formats.pickles.machine import unpickle
from tensorhold.formats.pickles.reader import CARRIERS
from tensorhold.model.boxes import Box, Shape, cover, tiles
from tensorhold.model.errors import InvalidDataError, some
from tensorhold.model.limits import MAX_NESTING, check_limit
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import Node, dict_node


class _Shard(msgspec.Struct):
    global_offset: Shape
    local_shape: Shape
    dtype: str | None = None
    global_shape: Shape | None = None


class _Place(msgspec.Struct):
    tensor_key: str
    global_offset: Shape
    local_shape: Shape | None = None
    is_flattened: bool = False
    flattened_range: Any = None


def _stale(why: str) -> InvalidDataError:
    return InvalidDataError(
        f"the checkpoint does not match its metadata: {why}. "
        "Paddle keeps the old metadata when a folder is saved to twice"
    )


def read(metadata: Input, open_file: Callable[[str], Source]) -> Source:
    """Whole tensors, nested as they were saved. `open_file` gives a rank's file by its name."""
    root = unpickle(metadata, CHECKPOINT_METADATA)
    places: defaultdict[str, list[tuple[_Place, str]]] = defaultdict(list)
    try:
        shards = {
            str.__str__(key): [msgspec.convert(record.state, _Shard) for record in records]
            for key, records in root.state["state_dict_metadata"].items()
        }
        for record, file_name in root.state["storage_metadata"].items():
            place = msgspec.convert(record.state, _Place)
            places[place.tensor_key].append((place, str.__str__(file_name)))
        paths = msgspec.convert(root.state.get("flat_mapping") or {}, dict[str, tuple[str, ...]])
    except (AttributeError, TypeError, LookupError, msgspec.ValidationError) as error:
        raise InvalidDataError(f"the checkpoint's metadata is malformed: {error}") from None

    @functools.cache
    def rank_file(name: str) -> tuple[Source, dict[str, int]]:
        source = open_file(name)
        found = tensors_by_name(source)
        if unlisted := [key for key in found if key not in shards]:
            raise _stale(f"{name} also has {some(unlisted)}")
        return source, found

    specs, parts = [], []
    for key, its_shards in shards.items():
        if not its_shards or not places[key]:
            raise _stale(f"no file has {key!r}")
        by_box: dict[Box, Part] = {}
        for place, name in places[key]:
            source, found = rank_file(name)
            if key not in found:
                raise _stale(f"{name} lacks {key!r}")
            for part in _parts(place, source, found[key]):
                by_box.setdefault(part.box, part)  # the others are replicas
        parts.append(list(by_box.values()))
        specs.append(_whole(key, its_shards, parts[-1]))
    return Assembled(_nested([paths.get(key) or (key,) for key in shards]), specs, parts)


def _parts(place: _Place, source: Source, tensor: int) -> list[Part]:
    stored, span = source.tensors[tensor], place.flattened_range
    shape = stored.shape if place.local_shape is None else place.local_shape
    if len(place.global_offset) != len(shape) or min(shape, default=0) < 0:
        raise _stale(f"{place.tensor_key!r} is {stored}, at {list(place.global_offset)}")
    if not place.is_flattened:
        if shape != stored.shape:
            raise _stale(f"{place.tensor_key!r} is {stored}, not {list(shape)}")
        return [Part(source, tensor, Box(place.global_offset, shape))]
    if type(span) is not slice or {type(span.start), type(span.stop)} != {int}:
        raise _stale(f"{place.tensor_key!r} is flattened, but has no range")
    if stored.shape != (span.stop - span.start,) or not 0 <= span.start <= span.stop <= prod(shape):
        raise _stale(f"{place.tensor_key!r} is {stored}, not elements {span.start} to {span.stop}")
    parts, used = [], 0
    for box in cover(shape, span.start, span.stop):
        corner = tuple(a + b for a, b in zip(place.global_offset, box.offset, strict=True))
        parts.append(Part(source, tensor, Box(corner, box.shape), used))
        used += box.size
    return parts


def _whole(key: str, shards: list[_Shard], parts: list[Part]) -> TensorSpec:
    shape = shards[0].global_shape
    if shape is None:  # older releases do not state it
        ends = (map(sum, zip(shard.global_offset, shard.local_shape, strict=False)) for shard in shards)
        shape = tuple(map(max, zip(*ends, strict=False)))
    stored = {part.source.tensors[part.tensor].dtype for part in parts}
    # The metadata still knows a float8 that the pickle has turned into int8.
    dtype = shards[0].dtype or min(stored, default="float32")
    if not stored <= {dtype, CARRIERS.get(dtype)}:
        raise _stale(f"{key!r} is {' and '.join(sorted(stored))}, not {dtype}")
    boxes = [part.box for part in parts]
    if not all(box.lies_in(shape) for box in boxes) or not tiles(boxes, shape):
        raise _stale(f"the shards of {key!r} do not make up the shape {list(shape)}")
    return TensorSpec(dtype, shape, framework="paddle")


def _nested(paths: list[tuple[str, ...]]) -> Node:
    def below(tensors: list[int], depth: int) -> Node:
        check_limit("levels of nesting", depth, MAX_NESTING)
        if any(len(paths[tensor]) == depth for tensor in tensors):
            if len(tensors) > 1:
                raise InvalidDataError(f"the checkpoint has two values at {paths[tensors[0]][:depth]}")
            return tensors[0]
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for tensor in tensors:
            groups[paths[tensor][depth]].append(tensor)
        return dict_node(groups, [below(group, depth + 1) for group in groups.values()])

    return below(list(range(len(paths))), 0)
