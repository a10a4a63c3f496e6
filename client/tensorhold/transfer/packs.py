"""Cut tensors into pieces, and lay the pieces out in packs."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import msgspec
import numpy as np

from tensorhold.formats import dense
from tensorhold.model.boxes import Box, split
from tensorhold.model.checksums import BlockHasher, digest
from tensorhold.model.limits import BLOCK_BYTES, KIB, PACK_BYTES
from tensorhold.model.manifest import Layout, to_column
from tensorhold.model.source import Source
from tensorhold.model.streams import Chunk
from tensorhold.model.tensors import TensorSpec

_GATHER_BYTES = 64 * KIB
"""Smaller pieces are copied together, because a system call for each would cost more."""


class Piece(msgspec.Struct, gc=False):
    tensor: int
    box: Box | None
    """None for the whole tensor."""
    size: int
    view: memoryview | None
    digests: bytes = b""


def cut(source: Source, first: int = 0) -> list[Piece]:
    """One piece for each tensor that has elements, or several for one that is larger than a pack."""
    pieces = []
    for tensor, (spec, view) in enumerate(
        zip(source.tensors[first:], source.views(first), strict=True), first
    ):
        if spec.nbytes > PACK_BYTES or tensor in source.shards:
            for held in source.boxes(tensor):
                for box in split(held, PACK_BYTES // spec.width):
                    pieces.append(
                        Piece(tensor, None if box.shape == spec.shape else box, spec.size_of(box), None)
                    )
        elif spec.nbytes:
            pieces.append(Piece(tensor, None, spec.nbytes, view))
    return pieces


def hash_piece(source: Source, piece: Piece) -> bytes:
    if (view := piece.view) is not None:
        if piece.size <= BLOCK_BYTES:
            return digest(view)
        return b"".join([digest(view[at : at + BLOCK_BYTES]) for at in range(0, piece.size, BLOCK_BYTES)])
    hasher = BlockHasher(np.array([0]), np.array([piece.size]))
    for chunk in source.chunks(piece.tensor, piece.box):
        hasher.feed(memoryview(chunk))
    return hasher.digests


def _record_header(spec: TensorSpec, piece: Piece, position: int) -> bytes:
    if not dense.can_hold(spec.dtype, spec.shape):
        return dense.encode_header("uint8", [piece.size], align_from=position)
    if piece.box is not None:
        return dense.encode_header(spec.dtype, [piece.box.size], align_from=position)
    return dense.encode_header(spec.dtype, spec.shape, spec.lod, align_from=position)


class PackPlan:
    """A pack that is yet to be written. Iterating reads its bytes from the source."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.pieces: list[Piece] = []
        self.headers: list[bytes] = []

    @cached_property
    def layout(self) -> Layout:
        sizes = np.array([piece.size for piece in self.pieces])
        stops = (sizes + list(map(len, self.headers))).cumsum()
        return Layout(int(stops[-1]), to_column(stops - sizes), to_column(sizes))

    def __iter__(self) -> Iterator[Chunk]:
        gathered: list[Chunk] = []
        gathered_bytes = 0
        for header, piece in zip(self.headers, self.pieces, strict=True):
            if piece.size <= _GATHER_BYTES:
                gathered += (header, piece.view or self._copy_of(piece))
                gathered_bytes += len(header) + piece.size
                if gathered_bytes < BLOCK_BYTES:
                    continue
                yield b"".join(gathered)
            else:
                yield b"".join([*gathered, header])
                yield from [piece.view] if piece.view else self._source.chunks(piece.tensor, piece.box)
            gathered, gathered_bytes = [], 0
        if gathered:
            yield b"".join(gathered)

    def _copy_of(self, piece: Piece) -> bytes:
        return b"".join(map(bytes, self._source.chunks(piece.tensor, piece.box)))


def plan_packs(source: Source, pieces: Iterable[Piece]) -> list[PackPlan]:
    """Fill packs with the pieces, in order."""
    plans: list[PackPlan] = []
    plan, position = None, 0
    known: dict[tuple[int, int, int], bytes] = {}
    specs = source.tensors
    for piece in pieces:
        if plan is None or position + piece.size > PACK_BYTES:
            plans.append(plan := PackPlan(source))
            position = 0
        spec = specs[piece.tensor]
        alike = (id(spec), piece.size, position % dense.ALIGNMENT)
        header = known.get(alike) or known.setdefault(alike, _record_header(spec, piece, position))
        plan.pieces.append(piece)
        plan.headers.append(header)
        position += len(header) + piece.size
    return plans
