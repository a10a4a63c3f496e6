"""Threads that stand for the ranks of a job."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorhold
from tensorhold import Shard


def on_ranks(size, work, ranks=None):
    """What each rank returned or raised."""
    with ThreadPoolExecutor(size) as pool:
        futures = [
            pool.submit(work, rank, {"rank": rank, "world_size": size}) for rank in ranks or range(size)
        ]
    return [future.exception() or future.result() for future in futures]


def save(client, name, size, state_of, **options):
    outcomes = on_ranks(size, lambda rank, world: client.save(state_of(rank), name, **world, **options))
    assert isinstance(outcomes[0], tensorhold.Version), outcomes[0]
    assert outcomes == [outcomes[0]] * size
    return outcomes[0]


def shard(array, rank, size, axis=0):
    parts = np.array_split(array, size, axis)
    offset = [sum(part.shape[axis] for part in parts[:rank]) if at == axis else 0 for at in range(array.ndim)]
    return Shard(parts[rank].copy(), offset, array.shape)


def assert_all_failed(outcomes, kind, text):
    assert [(type(outcome), text in str(outcome)) for outcome in outcomes] == [(kind, True)] * len(
        outcomes
    ), outcomes
