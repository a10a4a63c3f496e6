"""One pass over some records of a pack, in bounded memory, for whatever looks at their elements."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from tensorhold.model.checksums import Integers, digest
from tensorhold.model.errors import CorruptError, NotFoundError
from tensorhold.model.limits import MIB
from tensorhold.model.manifest import PackIndex
from tensorhold_server.blobs.aligned import ALIGNMENT, aligned
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.parts import Parts, pack_key

_WINDOW_BYTES = 4 * MIB
_WINDOW_BLOCKS = 512
"""Tiny tensors cost time by their number."""


def checked_blocks(
    parts: Parts, version: Record, index: PackIndex, records: Integers, pace: Callable[[], None] | None
) -> Iterator[tuple[int, memoryview | None]]:
    """Each block's record, and its bytes until the next block, or None if they are not the writer's.

    Background work gives a `pace`, which is called before each read, and then leaves the page cache alone.
    """
    layout = index.layout
    owners = np.repeat(np.arange(len(layout.sizes)), np.diff(layout.first_blocks))
    chosen = np.flatnonzero(np.isin(owners, records))
    starts, stops, owned_by = (column[chosen].tolist() for column in (*layout.blocks, owners))
    digests, first = index.block_digests(chosen), 0
    window = aligned(min(_WINDOW_BYTES, _whole_pages(layout.size)))
    if version.durable:  # the disk's copy is the one that must last
        opened = parts.blobs.open(pack_key(index.id), cached=pace is None)
    else:
        opened = parts.open_pack(version.holder, index.id)
    try:
        with opened as blob:
            if blob.size < layout.size:  # a reader may ask for more than these records
                raise CorruptError("the pack is cut off")
            while first < len(starts):
                if pace:
                    pace()
                base = starts[first] - starts[first] % ALIGNMENT
                last = min(bisect_right(stops, base + len(window), first), first + _WINDOW_BLOCKS)
                read = window[: blob.read_at(base, window[: _whole_pages(stops[last - 1] - base)])]
                for at in range(first, last):
                    block = read[starts[at] - base : stops[at] - base]
                    yield owned_by[at], block if digest(block) == digests[at] else None
                first = last
    except (NotFoundError, CorruptError):
        yield from ((record, None) for record in owned_by[first:])


def _whole_pages(size: int) -> int:
    return size + -size % ALIGNMENT
