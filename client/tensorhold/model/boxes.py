"""Boxes: rectangular parts of a tensor, and how they relate to its row-major order."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import msgspec

Shape = tuple[int, ...]


class Box(msgspec.Struct, frozen=True, gc=False):
    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(start, start + length) for start, length in zip(self.offset, self.shape, strict=True)]

    @property
    def index(self) -> Any:
        """Picks the box out of an array as a view, which a 0-d array needs the ellipsis for."""
        return (*(slice(*span) for span in self.spans), ...)

    def lies_in(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) == len(self.offset) and all(
            0 <= start <= stop <= limit for (start, stop), limit in zip(self.spans, shape, strict=True)
        )

    def overlap(self, other: "Box") -> "Box | None":
        spans = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(self.spans, other.spans, strict=True)]
        if any(start >= stop for start, stop in spans):
            return None
        return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.shape)


def _strides(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def runs(box: Box, shape: Shape) -> Iterator[tuple[int, int]]:
    """The (start, length) of each unbroken run of the box's elements in a row-major tensor, in order."""
    if not box.size:
        return
    strides = _strides(shape)
    inner = max((axis for axis, length in enumerate(box.shape) if length != shape[axis]), default=0)
    corner = sum(start * stride for start, stride in zip(box.offset, strides, strict=True))
    steps = [range(0, box.shape[axis] * strides[axis], strides[axis]) for axis in range(inner)]
    length = prod(box.shape[inner:])
    for moves in itertools.product(*steps):
        yield corner + sum(moves), length


def run_start(box: Box, shape: Shape) -> int | None:
    """Where the box starts in a row-major tensor, if it is a single run."""
    inner = max((axis for axis, length in enumerate(box.shape) if length != shape[axis]), default=0)
    return next(runs(box, shape))[0] if box.size and prod(box.shape[:inner]) == 1 else None


def split(box: Box, most: int) -> Iterator[Box]:
    """Cut a box into boxes of at most `most` elements, which follow each other in its row-major order."""
    if box.size <= most:
        yield box
        return
    axis, stride = next(found for found in enumerate(_strides(box.shape)) if found[1] <= most)
    (first, stop), step = box.spans[axis], most // stride
    for outer in itertools.product(*(range(*span) for span in box.spans[:axis])):
        for start in range(first, stop, step):
            yield Box(
                (*outer, start, *box.offset[axis + 1 :]),
                (*[1] * axis, min(step, stop - start), *box.shape[axis + 1 :]),
            )


def cover(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up the elements from `start` to `stop` of a row-major tensor, in order."""
    if not shape and start < stop:
        yield Box((), ())
        return
    strides = _strides(shape)
    while start < stop:
        corner = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
        axis, stride = next(
            found for found in enumerate(strides) if start % found[1] == 0 and found[1] <= stop - start
        )
        count = min(shape[axis] - corner[axis], (stop - start) // stride)
        yield Box(corner, (*[1] * axis, count, *shape[axis + 1 :]))
        start += count * stride


def tiles(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether the boxes cover every element exactly once."""
    volume = stretched_volume()
    return sum(map(volume, boxes)) == volume(Box.whole(shape))


def stretched_volume() -> Callable[[Box], int]:
    """A measure under which boxes add up to their tensor only if they tile it.

    Each axis is stretched at random and the volumes are compared: a gap or an overlap would have to
    cancel by chance, about once in 2**64. Comparing the boxes in pairs would take quadratic time.
    """
    chance = random.Random()  # the global generator's state may be part of a checkpoint
    places: defaultdict[tuple[int, int], int] = defaultdict(lambda: chance.getrandbits(72))

    def volume(box: Box) -> int:
        return prod(places[axis, stop] - places[axis, start] for axis, (start, stop) in enumerate(box.spans))

    return volume
