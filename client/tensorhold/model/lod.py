"""LoD: nested sequence offsets over the rows of a tensor, outermost level first."""

import itertools
import operator
from collections.abc import Iterable, Sequence

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import MAX_INTEGER, MAX_LOD_LEVELS, MAX_LOD_OFFSETS, check_limit

Lod = tuple[tuple[int, ...], ...]


def freeze(lod: Iterable[Iterable[int]]) -> Lod:
    try:
        return tuple(tuple(map(operator.index, level)) for level in lod)
    except TypeError:
        raise InvalidDataError("a LoD is a list of lists of whole numbers, such as [[0, 2, 5]]") from None


def fault(lod: Sequence[Sequence[int]], height: int | None = None) -> str | None:
    """Why Paddle would refuse this LoD for a tensor of `height` rows, or None if it is valid."""
    for depth, level in enumerate(lod):
        if len(level) < 2:
            return f"level {depth} has fewer than two offsets"
        if level[0] != 0:
            return f"level {depth} starts at {level[0]}, not at 0"
        if any(itertools.starmap(operator.gt, itertools.pairwise(level))):
            return f"the offsets of level {depth} decrease"
        if depth + 1 < len(lod) and level[-1] != len(lod[depth + 1]) - 1:
            sequences = len(lod[depth + 1]) - 1
            return f"level {depth} ends at {level[-1]}, but level {depth + 1} has {sequences} sequences"
    if lod and height is not None and height > 0 and lod[-1][-1] != height:
        return f"the last level ends at {lod[-1][-1]}, but the tensor has {height} rows"
    return None


def require_valid(lod: Lod, shape: tuple[int, ...]) -> None:
    check_limit("LoD levels", len(lod), MAX_LOD_LEVELS)
    check_limit("LoD offsets", sum(map(len, lod)), MAX_LOD_OFFSETS)
    if why := fault(lod, shape[0]) if shape else "a 0-d tensor has no rows":
        raise InvalidDataError(f"invalid LoD: {why}")
    check_limit("rows in the LoD", lod[-1][-1], MAX_INTEGER)


def take(lod: Lod, sequences: range) -> tuple[Lod, range]:
    """The LoD of some outermost sequences, counted from 0 again, and the rows that they span."""
    levels = []
    for level in lod:
        offsets = level[sequences.start : sequences.stop + 1]
        levels.append(tuple(offset - offsets[0] for offset in offsets))
        sequences = range(offsets[0], offsets[-1])
    return tuple(levels), sequences
