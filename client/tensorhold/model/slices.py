"""Shapes, and parts of a tensor, as users write them: NumPy's basic indexes, as objects or as text."""

import re
from numbers import Integral
from typing import Any, NamedTuple

from tensorhold.model import lod as lods
from tensorhold.model.boxes import Box, Shape
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.tensors import TensorSpec

Index = tuple[Any, ...]
"""Integers, slices and at most one ellipsis."""

_DIMENSIONS = r"(?:0|[1-9][0-9]{0,18})(?:(?: *[,xX*\u00d7] *| +)(?:0|[1-9][0-9]{0,18}))*(?: *,)?"
_SHAPE = re.compile(rf"{_DIMENSIONS}|\( *({_DIMENSIONS} *)?\)|\[ *({_DIMENSIONS} *)?\]")


class Region(NamedTuple):
    """The positions taken on each axis of a tensor, and which axes an integer did not drop."""

    positions: tuple[range, ...]
    kept: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(len(self.positions[axis]) for axis in self.kept)

    def part(self, box: Box | None) -> tuple[range, ...]:
        """The positions of a box of the result."""
        positions = list(self.positions)
        for axis, (start, stop) in zip(self.kept, box.spans, strict=True) if box else ():
            positions[axis] = positions[axis][start:stop]
        return tuple(positions)


def parse_shape(text: str) -> Shape:
    """Take "2,3", "2x3", "(2, 3)" or "[2 3]". A 0-d tensor's is "()"."""
    if not _SHAPE.fullmatch(text.strip()):
        raise InvalidDataError(f"{text!r} is not a shape; write it as 2,3 or 2x3, or () for a lone number")
    return tuple(map(int, re.findall("[0-9]+", text)))


def parse_index(index: object) -> Index:
    """Take `numpy.s_[0:4, :]`, or the text "0:4,:"."""
    try:
        if isinstance(index, str):
            items = [
                _parse_item(item.strip()) for item in index.strip().strip("[]").removesuffix(",").split(",")
            ]
        else:
            items = list(index) if isinstance(index, tuple) else [index]
        for item in items:
            if isinstance(item, slice):
                item.indices(0)
            elif item is not ... and (isinstance(item, bool) or not isinstance(item, Integral)):
                raise TypeError
        if sum(item is ... for item in items) > 1:
            raise ValueError
    except (TypeError, ValueError):
        raise InvalidDataError(f"{index!r} is not a slice; write it as for NumPy, such as 0:4,::2") from None
    return tuple(items)


def _parse_item(text: str) -> object:
    if text == "...":
        return ...
    return (
        slice(*(int(part) if part.strip() else None for part in text.split(":")))
        if ":" in text
        else int(text)
    )


def parse_sequences(sequences: object) -> slice:
    """Take a slice, a pair, one number, or the text "i:j"."""
    if isinstance(sequences, tuple | list) and len(sequences) == 2:
        sequences = slice(*sequences)
    chosen, *more = parse_index(sequences) or (...,)
    if more or chosen is ... or (isinstance(chosen, slice) and chosen.step not in (None, 1)):
        raise InvalidDataError(
            f"sequences are chosen as i:j, which is i up to but not j, not as {sequences!r}"
        )
    return chosen if isinstance(chosen, slice) else slice(chosen, chosen + 1 or None)


def region_of(index: Index, shape: Shape) -> Region:
    explicit = sum(item is not ... for item in index)
    if explicit > len(shape):
        raise InvalidDataError(f"the slice has {explicit} axes, but the shape is {list(shape)}")
    at = next((position for position, item in enumerate(index) if item is ...), len(index))
    items = [*index[:at], *[slice(None)] * (len(shape) - explicit), *index[at + 1 :]]
    positions = []
    for item, length in zip(items, shape, strict=True):
        try:
            taken = range(length)[item]
        except IndexError:
            raise InvalidDataError(f"the index {item} lies outside the shape {list(shape)}") from None
        positions.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return Region(tuple(positions), tuple(axis for axis, item in enumerate(items) if isinstance(item, slice)))


def sliced(spec: TensorSpec, index: Index | None, sequences: slice | None) -> tuple[TensorSpec, Region]:
    """Describe a part of a tensor. With both given, the index counts within the sequences' rows."""
    lod, rows = spec.lod, range(spec.shape[0] if spec.shape else 0)
    if sequences is not None:
        lod, rows = _sequences_of(spec, sequences)
    region = region_of(index or (), (len(rows), *spec.shape[1:]) if spec.shape else ())
    if (lod or spec.rows is not None) and (0 not in region.kept or region.positions[0] != range(len(rows))):
        what = "LoD; choose sequences= instead" if lod else "row numbers"
        raise InvalidDataError(f"a slice of its rows would lose its {what}")
    if sequences is not None:
        region = Region((rows, *region.positions[1:]), region.kept)
    return spec.replace(shape=region.shape, lod=lod), region


def _sequences_of(spec: TensorSpec, chosen: slice) -> tuple[lods.Lod, range]:
    if not spec.lod:
        raise InvalidDataError("it has no LoD, and so no sequences")
    count = len(spec.lod[0]) - 1
    sequences = range(count)[chosen]
    if not sequences or any(abs(bound) > count for bound in (chosen.start, chosen.stop) if bound):
        raise InvalidDataError(f"it has {count} sequences; choose at least one, within 0:{count}")
    lod, rows = lods.take(spec.lod, sequences)
    if rows.stop > spec.shape[0]:
        raise InvalidDataError("its LoD names rows that it does not have")
    return lod, rows
