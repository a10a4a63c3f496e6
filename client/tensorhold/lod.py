"""LoD: nested sequences over the rows of a tensor, as offsets, outermost level first."""

import itertools
from collections.abc import Iterable

from tensorhold.model.errors import InvalidDataError
from tensorhold.model.lod import fault, freeze

Levels = Iterable[Iterable[int]]


def check(lod: Levels, height: int | None = None) -> bool:
    """Whether this is a valid LoD, and, if `height` is above 0, for a tensor of that many rows."""
    try:
        return fault(freeze(lod), height) is None
    except InvalidDataError:
        return False


def to_lengths(lod: Levels) -> list[list[int]]:
    """The length of each sequence: [[0, 2, 5]] gives [[2, 3]]."""
    lengths = [[stop - start for start, stop in itertools.pairwise(level)] for level in freeze(lod)]
    return _not_negative(lengths)


def to_offsets(lengths: Levels) -> list[list[int]]:
    """The LoD of sequences with these lengths: [[2, 3]] gives [[0, 2, 5]]."""
    return append([], lengths)


def append(lod: Levels, lengths: Levels) -> list[list[int]]:
    """A new LoD, with sequences of these lengths after those of `lod`."""
    added = _not_negative([list(level) for level in freeze(lengths)])
    levels = freeze(lod) or ((0,),) * len(added)
    if len(levels) != len(added) or not all(levels):
        raise InvalidDataError(
            f"{len(added)} levels of lengths do not fit a LoD of {len(levels)} non-empty levels"
        )
    return [
        [*level[:-1], *itertools.accumulate(more, initial=level[-1])]
        for level, more in zip(levels, added, strict=True)
    ]


def _not_negative(lengths: list[list[int]]) -> list[list[int]]:
    if any(length < 0 for level in lengths for length in level):
        raise InvalidDataError("invalid LoD: a sequence has a negative length")
    return lengths
