"""The boxes that one rank holds of a DTensor. Finding them takes no collective."""

import functools
import itertools
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor.placement_types import _StridedShard

from tensorhold.frameworks.base import SPEC_CACHE_SIZE, no_shard
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.tensors import Shard, Shards

_Cut = tuple[Any, int, int]
"""A placement, the length of its mesh dimension, and this rank's place on that."""


@functools.lru_cache(SPEC_CACHE_SIZE)
def _runs(length: int, cuts: tuple[_Cut, ...]) -> list[tuple[slice, int]]:
    """Along one axis, each unbroken run of the local tensor, and where it starts in the whole."""
    held = torch.arange(length, device="cpu")
    for placement, count, place in cuts:
        # FSDP2 over tensor parallelism makes strided shards, which take from each of several chunks.
        chunks = held.chunk(int(getattr(placement, "split_factor", 1)))
        held = torch.cat(
            [held[:0], *(it for chunk in chunks for it in chunk.chunk(count)[place : place + 1])]
        )
    if not len(held):
        return [(slice(0, 0), 0)]
    edges = [0, *((held.diff() != 1).nonzero().flatten() + 1).tolist(), len(held)]
    return [(slice(start, stop), int(held[start])) for start, stop in itertools.pairwise(edges)]


def local_part(tensor: Any) -> Any:
    mesh, placements, shape = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    for placement in placements:
        if type(placement) not in (dtensor.Shard, _StridedShard, dtensor.Replicate):
            raise UnsupportedError(f"it is placed as {placement!r}; redistribute() it to Shard or Replicate")
    with torch.no_grad():
        local = tensor.to_local()
    local = (local.wait() if hasattr(local, "wait") else local).detach()
    if (coordinate := mesh.get_coordinate()) is None:
        return no_shard(local.new_empty([0] * len(shape)), shape)
    cuts = [cut for cut in zip(placements, mesh.shape, coordinate, strict=True) if not cut[0].is_replicate()]
    if not cuts:
        return local
    axes = [
        _runs(length, tuple(cut for cut in cuts if cut[0].dim % len(shape) == axis))
        for axis, length in enumerate(shape)
    ]
    if (expected := [runs[-1][0].stop for runs in axes]) != list(local.shape):
        if 0 in expected and not local.numel():
            return no_shard(local.new_empty([0] * len(shape)), shape)
        raise UnsupportedError(f"its local shape is {list(local.shape)}, but {placements} give {expected}")
    return Shards(
        Shard(local[tuple(run for run, _ in runs)], [start for _, start in runs], shape)
        for runs in itertools.product(*axes)
    )
