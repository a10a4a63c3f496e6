"""Reading boxes that the store cuts out, such as some columns of a tensor that is stored by rows."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorhold.model.boxes import Box, split
from tensorhold.model.checksums import digest
from tensorhold.model.errors import CorruptError
from tensorhold.model.limits import CROP_BYTES, TRIES_IF_GARBLED
from tensorhold.model.parallel import run_all
from tensorhold.model.service import Service
from tensorhold.model.source import Want
from tensorhold.model.tensors import TensorSpec


class _Window(NamedTuple):
    want: Want
    box: Box
    offset: int
    size: int


def read_cropped(
    service: Service, version_id: str, tensors: Sequence[TensorSpec], wants: list[Want], workers: int
) -> None:
    batches: list[list[_Window]] = []
    room = 0
    for want in wants:
        spec, offset = tensors[want.tensor], 0
        for box in split(want.box or Box.whole(spec.shape), CROP_BYTES // spec.width):
            if (size := spec.size_of(box)) > room:
                batches.append([])
                room = CROP_BYTES
            batches[-1].append(_Window(want, box, offset, size))
            offset, room = offset + size, room - size

    def fetch(batch: list[_Window]) -> None:
        for _ in range(TRIES_IF_GARBLED):
            cropped = service.crop(version_id, [(window.want.tensor, window.box) for window in batch])
            if digest(cropped.data) == cropped.digest:
                break
        else:
            raise CorruptError("what the server sends is damaged on the way, again and again")
        rest = cropped.data
        for window in batch:
            window.want.into.copy_in(window.offset, rest[: window.size])
            rest = rest[window.size :]

    run_all(fetch, batches, workers)
