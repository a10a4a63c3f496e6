"""States that a seed determines, so that whoever loads one can tell whether it is whole."""

import contextlib
from unittest import mock

import numpy as np

from tensorhold import Shard
from tensorhold.model.service import all_versions
from tensorhold.model.versions import Ref
from tensorhold_server.blobs import MANIFESTS, PACKS

SMALL_BYTES = 2048


@contextlib.contextmanager
def small_packs(pack_bytes):
    """A few KiB then take the paths of a large save: many packs, reuse, and direct I/O."""
    with (
        mock.patch("tensorhold.transfer.packs.PACK_BYTES", pack_bytes),
        mock.patch("tensorhold.transfer.upload.SMALL_BYTES", SMALL_BYTES),
        mock.patch("tensorhold_server.blobs.local.SMALL_BYTES", SMALL_BYTES),
    ):
        yield


def state_of(seed, size):
    """Two tensors of `size` bytes, of which one is the same for every seed."""
    frozen, moving = (np.random.default_rng(it).integers(0, 256, size, "uint8") for it in (0, [1, seed]))
    return {"seed": seed, "frozen": frozen, "moving": moving}


def share_of(seed, size, rank, world_size):
    state, start, stop = state_of(seed, size), size * rank // world_size, size * (rank + 1) // world_size
    return state | {"moving": Shard(state["moving"][start:stop], [start], [size])}


def seed_of(loaded):
    """It fails unless the state is that seed's, bit for bit."""
    expected = state_of(loaded["seed"], loaded["frozen"].size)
    assert list(loaded) == list(expected)
    assert all(np.array_equal(loaded[key], value) for key, value in expected.items()), "a version is torn"
    return loaded["seed"]


def live_versions(service):
    return [it for name in service.names("", "", 1000).names for it in all_versions(service, name)]


def needed_blobs(service):
    """The packs of the listed versions, and how many manifests."""
    versions = live_versions(service)
    opened = (service.open(Ref(it.name, it.version), False) for it in versions)
    return {use.index.id for it in opened for use in it.manifest().packs}, len(versions)


def stored_blobs(ids_in):
    return ids_in(PACKS), len(ids_in(MANIFESTS))
