"""The box that one rank holds of a distributed tensor of Paddle. Finding it takes no collective."""

from typing import Any

import numpy as np
import paddle

from tensorhold.frameworks.base import no_shard
from tensorhold.model.errors import UnsupportedError
from tensorhold.model.tensors import Shard


def local_part(tensor: paddle.Tensor) -> Any:
    mesh, placements, shape = tensor.process_mesh, tensor.placements, tuple(tensor.shape)
    for placement in placements:
        is_plain_shard = placement.is_shard() and not (
            placement.get_split_factor() > 1 or placement.get_co_shard_order()
        )
        if not (is_plain_shard or placement.is_replicated()):
            raise UnsupportedError(f"it is placed as {placement!r}; reshard() it to Shard or Replicate")
    if (rank := paddle.distributed.get_rank()) not in mesh.process_ids:
        return no_shard(paddle.empty([0] * len(shape), tensor.dtype), shape)
    if all(placement.is_replicated() for placement in placements):
        return tensor._local_value()
    # Paddle's own helper gives negative lengths when some shards are empty.
    offset, lengths = [0] * len(shape), list(shape)
    coordinate = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    for placement, count, place in zip(placements, mesh.shape, coordinate, strict=False):
        if placement.is_shard():
            axis = placement.get_dim()
            most = -(-lengths[axis] // count)
            start = min(most * int(place), lengths[axis])
            offset[axis], lengths[axis] = offset[axis] + start, min(most, lengths[axis] - start)
    if 0 in lengths:
        return no_shard(paddle.empty([0] * len(shape), tensor.dtype), shape)
    if list((local := tensor._local_value()).shape) != lengths:
        raise UnsupportedError(f"its local shape is {list(local.shape)}, but {placements} give {lengths}")
    return Shard(local, offset, shape)
