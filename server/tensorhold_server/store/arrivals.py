"""Where an upload's packs go: to the disk, into memory, or both."""

import contextlib
from collections.abc import Iterable

from tensorhold.model.errors import ConflictError, Error, NoSpaceError
from tensorhold.model.manifest import Layout, Manifest, PackIndex
from tensorhold.model.streams import Chunk, Reader, as_reader
from tensorhold_server import metrics
from tensorhold_server.catalog.versions import Record
from tensorhold_server.placement.memory import given_up
from tensorhold_server.store import placer
from tensorhold_server.store.packs import BlobRanges, fill_segment, garbled_in_memory, write_pack
from tensorhold_server.store.parts import Parts

_PLACING_SECONDS = 10.0
"""For how long a commit waits for unchanged packs to come from the disk. The placer does the rest."""


def take_pack(
    parts: Parts, holder: str, pack_id: str, layout: Layout, data: Iterable[Chunk] | Reader, *, durable: bool
) -> PackIndex:
    metrics.RECEIVED_BYTES.inc(layout.size)
    with contextlib.ExitStack() as stack:
        copy, segment = parts.memory.unfinished.get(holder), None
        try:
            segment = stack.enter_context(parts.memory.adding(copy, pack_id, layout.size)) if copy else None
        except (ConflictError, NoSpaceError) as error:
            assert copy
            if not durable or (isinstance(error, NoSpaceError) and not copy.is_auto):
                raise
            parts.memory.drop(copy)
        if copy is None or segment is None:
            if not durable:
                raise given_up()
            return write_pack(parts.blobs, pack_id, layout, data)
        index = fill_segment(
            segment, pack_id, layout, as_reader(data), read_back=copy.device.is_gpu and not durable
        )
        if durable:
            placed = stack.enter_context(contextlib.closing(BlobRanges(segment, [(0, layout.size)])))
            if write_pack(parts.blobs, pack_id, layout, placed).digests != index.digests:
                raise garbled_in_memory()
        return index


def require_whole_in_memory(parts: Parts, holder: str, manifest: Manifest) -> None:
    copy = parts.memory.newest_copy(holder)
    if copy is None or not parts.memory.settle(copy, {use.index.id for use in manifest.packs}):
        raise given_up()


def settle_in(parts: Parts, record: Record, manifest: Manifest) -> None:
    """After a commit: complete the version's copy, and drop those that it has displaced."""
    if copy := parts.memory.unfinished.get(record.holder):
        with contextlib.suppress(Error):  # the save has succeeded, and the placer tries again and logs why
            placer.complete(parts, copy, manifest, _PLACING_SECONDS)
    placer.prune(parts, record.name)
    if record.place and not placer.is_in_place(parts, record):
        parts.placing_waiting.set()
