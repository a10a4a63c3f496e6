"""Which offered pieces the name's latest version already has.

Checksums guard against accidents, not forgers, so pieces are never shared between names.
"""

import contextlib
import itertools

import numpy as np

from tensorhold.model.checksums import identities_of
from tensorhold.model.errors import CorruptError, InvalidDataError, NotFoundError
from tensorhold.model.manifest import PackIndex, to_column
from tensorhold.model.parallel import run_all
from tensorhold.model.service import NEW, SCATTERED, Reuse, Upload
from tensorhold_server.catalog import clock, health, holdings, uploads, versions
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store.packs import damaged_records
from tensorhold_server.store.parts import Parts, log, pack_key

_TRUST_SECONDS = 24 * 3600
"""A pack that was last verified longer ago, or was written to since, is verified before it is reused."""


def find_reusable(parts: Parts, upload: Upload, pieces: list[bytes]) -> Reuse:
    with parts.catalog.reading() as db:
        draft = uploads.draft_of(db, upload)
        base = versions.latest_alike(db, draft.name, durable=draft.durable)
    try:
        indexes = [use.index for use in parts.manifest(base).packs] if base else []
    except (CorruptError, InvalidDataError) as error:
        log.error("cannot reuse a damaged version", error=str(error))
        indexes = []
    if not (indexes and pieces):
        return Reuse([], to_column(np.full(len(pieces), NEW)), to_column(np.zeros(len(pieces), np.int64)))

    # All in columns with an entry for each distinct piece: there may be a million.
    distinct, positions = np.unique(identities_of(pieces), return_inverse=True)
    homes, records = np.full(len(distinct), NEW), np.zeros(len(distinct), np.int64)
    candidates: list[PackIndex] = []
    for index in indexes:
        keys = identities_of(index.record_digests())
        found = np.searchsorted(distinct, keys).clip(max=len(distinct) - 1)
        wanted = np.flatnonzero((distinct[found] == keys) & (homes[found] < 0))
        # Holding a pack for less than half of it would let waste pile up.
        if 2 * index.layout.sizes[wanted].sum() >= index.layout.sizes.sum():
            homes[found[wanted]], records[found[wanted]] = len(candidates), wanted
            candidates.append(index)
        else:
            homes[found[wanted]] = SCATTERED

    usable = _hold_intact(parts, upload, base, candidates) if base else set()
    is_usable, held = np.array([index.id in usable for index in candidates], bool), homes >= 0
    homes[held] = np.where(is_usable, is_usable.cumsum() - 1, NEW)[homes[held]]
    chosen = list(itertools.compress(candidates, is_usable))
    return Reuse(chosen, to_column(homes[positions]), to_column(records[positions]))


def _hold_intact(parts: Parts, upload: Upload, base: Record, indexes: list[PackIndex]) -> set[str]:
    """Hold these packs for the upload, and return the ids of those that can be trusted."""
    if not indexes:
        return set()
    with parts.catalog.writing() as db:
        uploads.draft_of(db, upload)
        available, held = holdings.held_by(db, base.holder), holdings.held_by(db, upload.id)
        indexes = [index for index in indexes if pack_key(index.id) in available]
        holdings.hold(db, upload.id, {pack_key(index.id) for index in indexes} - held.keys())
    if base.durable:
        intact = run_all(
            lambda it: _is_intact(parts, it, available[pack_key(it.id)].verified),
            indexes,
            parts.blobs.at_once,
        )
        indexes = list(itertools.compress(indexes, intact))
    copy = parts.memory.unfinished.get(upload.id)
    return {it.id for it in indexes if (copy and parts.memory.adopt(copy, it.id)) or base.durable}


def _is_intact(parts: Parts, index: PackIndex, verified: float | None) -> bool:
    if verified is not None and clock.now() - verified < _TRUST_SECONDS:
        with contextlib.suppress(NotFoundError, CorruptError), parts.blobs.open(pack_key(index.id)) as blob:
            if blob.size == index.layout.size and blob.modified <= verified:
                return True
    if damaged_records(parts.blobs, index):
        log.error("found a damaged pack", pack=index.id)
        with parts.catalog.writing() as db:
            health.suspect(db, pack_key(index.id))
        return False
    with parts.catalog.writing() as db:
        holdings.set_verified(db, pack_key(index.id), clock.now())
    return True
