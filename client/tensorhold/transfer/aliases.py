"""Targets of a load that share memory, and so may not be able to hold all their stored values."""

from typing import NamedTuple

from tensorhold.buffers.source import BufferSource
from tensorhold.frameworks.base import Memory
from tensorhold.model.boxes import Box
from tensorhold.model.source import Buffer, Source
from tensorhold.transfer.packs import Piece, hash_piece


class Target(NamedTuple):
    key: str
    tensor: int
    box: Box | None
    memory: Memory
    buffer: Buffer


def checksum(source: Source, tensor: int, box: Box | None = None) -> bytes:
    return hash_piece(source, Piece(tensor, box, source.tensors[tensor].size_of(box), None))


def overwritten(source: Source, targets: list[Target]) -> list[str]:
    """The keys of the filled targets that a write to another one has changed.

    Views may interleave without sharing an element, or agree where they do, so only the values can tell.
    """
    spans = sorted((*target.memory.span, at) for at, target in enumerate(targets))
    suspects: set[int] = set()
    reach, furthest = 0, 0
    for start, stop, at in spans:
        if start < min(reach, stop):
            suspects |= {at, furthest}
        if stop > reach:
            reach, furthest = stop, at
    return [
        target.key
        for target in (targets[at] for at in sorted(suspects))
        if checksum(BufferSource(0, [target.memory.spec], [target.buffer]), 0)
        != checksum(source, target.tensor, target.box)
    ]
