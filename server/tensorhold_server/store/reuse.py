"""Which offered pieces the name's latest version already has.

Checksums guard against accidents, not forgers, so pieces are never shared between names.
"""

import contextlib
import itertools

import numpy as np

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
    homes, records = np.full(len(pieces), NEW), np.zeros(len(pieces), np.int64)
    with parts.catalog.reading() as db:
        draft = uploads.draft_of(db, upload)
        base = versions.latest_alike(db, draft.name, durable=draft.durable)
    try:
        indexes = [use.index for use in parts.manifest(base).packs] if base else []
    except (CorruptError, InvalidDataError) as error:
        log.error("cannot reuse a damaged version", error=str(error))
        indexes = []

    unplaced = set(pieces)
    candidates: list[tuple[PackIndex, dict[bytes, int]]] = []
    scattered: set[bytes] = set()
    for index in indexes:
        digests = index.record_digests()
        if unplaced.isdisjoint(digests):
            continue
        wanted = [record for record, digest in enumerate(digests) if digest in unplaced]
        found = {digests[record]: record for record in wanted}
        # Holding a pack for less than half of it would let waste pile up.
        if 2 * index.layout.sizes[wanted].sum() >= index.layout.sizes.sum():
            candidates.append((index, found))
            unplaced -= found.keys()
        else:
            scattered |= found.keys()

    usable = _hold_intact(parts, upload, base, [index for index, _ in candidates]) if base else set()
    chosen = [(index, found) for index, found in candidates if index.id in usable]
    places = dict.fromkeys(scattered, (SCATTERED, 0))
    for home, (_, found) in enumerate(chosen):
        places.update({digest: (home, record) for digest, record in found.items()})
    if places:
        homes, records = np.array([places.get(piece, (NEW, 0)) for piece in pieces]).T
    return Reuse([index for index, _ in chosen], to_column(homes), to_column(records))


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
