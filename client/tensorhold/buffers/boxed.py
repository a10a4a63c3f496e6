"""Flat bytes over a tensor that can only be reached box by box."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tensorhold.model.boxes import Box, Shape, cover


def boxes_in(shape: Shape, width: int, offset: int, data: memoryview) -> Iterator[tuple[Box, memoryview]]:
    """Cut the bytes that lie at `offset` of a row-major tensor into boxes."""
    used = 0
    for box in cover(shape, offset // width, (offset + len(data)) // width):
        start, used = used, used + box.size * width
        yield box, data[start:used]


class BoxedBuffer(ABC):
    view = None

    def __init__(self, shape: Shape, width: int) -> None:
        self._shape = shape
        self._width = width

    @abstractmethod
    def read_box(self, box: Box, into: memoryview) -> None: ...

    @abstractmethod
    def write_box(self, box: Box, data: memoryview) -> None: ...

    def copy_in(self, offset: int, data: memoryview) -> None:
        for box, part in boxes_in(self._shape, self._width, offset, data):
            self.write_box(box, part)

    def copy_out(self, offset: int, into: memoryview) -> None:
        for box, part in boxes_in(self._shape, self._width, offset, into):
            self.read_box(box, part)
