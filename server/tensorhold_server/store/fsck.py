"""Checking every stored byte, and rebuilding the catalog from storage.

Only a cluster may be checked while it serves, so anything may be deleted under the check.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection

from tensorhold.model.errors import CorruptError, Error, InvalidDataError, NotFoundError, some
from tensorhold_server.blobs import COMMITS, MANIFESTS, PACKS, TERMS, TOMBSTONES
from tensorhold_server.catalog import events, grants, health, holdings, leases, rules, versions
from tensorhold_server.catalog.schema import Health, VersionState
from tensorhold_server.catalog.versions import Record
from tensorhold_server.settings import Settings
from tensorhold_server.store import marks
from tensorhold_server.store.folder import CATALOG_FILE, locked, open_parts, replace_catalog
from tensorhold_server.store.packs import damaged_records
from tensorhold_server.store.parts import Parts, pack_key
from tensorhold_server.store.recovery import find_disagreement


class Finding(NamedTuple):
    text: str
    is_damage: bool = True


def fsck(settings: Settings, *, rebuild: bool) -> Iterator[Finding]:
    with _opened(settings, rebuild) as parts:
        parts.disagreement = find_disagreement(parts)
        parts.require_agreement()
        yield from map(Finding, _verify(parts))
        for notice in itertools.chain(_mend_marks(parts), _unknown_blobs(parts)):
            yield Finding(notice, is_damage=False)


@contextlib.contextmanager
def _opened(settings: Settings, rebuild: bool) -> Iterator[Parts]:
    if settings.is_cluster:
        from tensorhold_server.store import cluster  # its libraries are an extra

        if rebuild:
            cluster.replace_catalog(settings, _fill_from_marks)
        with cluster.open_parts(settings, to_check=True) as parts:
            yield parts
        return
    if not (settings.data / COMMITS).is_dir():
        raise NotFoundError(f"{settings.data} is not a Tensorhold data folder")
    with locked(settings.data):
        if rebuild:
            _mark_what_the_catalog_knows(settings)
            replace_catalog(settings, _fill_from_marks)
        with open_parts(settings) as parts:
            yield parts


def _mark_what_the_catalog_knows(settings: Settings) -> None:
    """As a start would. A save, delete or revocation whose mark failed is in the old catalog alone."""
    if (settings.data / CATALOG_FILE).exists():
        with contextlib.ExitStack() as stack:
            try:
                parts = stack.enter_context(open_parts(settings))
                is_sound = not find_disagreement(parts)
            except (Error, OSError):
                return
            if is_sound:
                with contextlib.suppress(CorruptError):
                    marks.mend(parts)


def _mend_marks(parts: Parts) -> Iterator[str]:
    with parts.catalog.reading() as db:
        terms = marks.current_terms(db)
    for term_id in parts.blobs.ids(TERMS) & terms.keys():
        try:
            marks.read_term(parts.blobs, term_id)
        except NotFoundError:
            continue
        except CorruptError as error:
            marks.write(parts.blobs, (), (), [terms[term_id]])
            yield f"{error}; it has been written again"
    for version_id in parts.blobs.ids(COMMITS):
        try:
            marks.read_commit(parts.blobs, version_id)
        except NotFoundError:
            continue
        except CorruptError as error:
            with parts.catalog.reading() as db:
                record = versions.by_id(db, version_id)
            marks.write(parts.blobs, filter(None, [record]), ())
            yield f"{error}; it has been written again"


def _unknown_blobs(parts: Parts) -> Iterator[str]:
    def stored() -> set[str]:
        return {f"{folder}/{it}" for folder in (PACKS, MANIFESTS) for it in parts.blobs.ids(folder)}

    # A blob is known from before its write until after its deletion.
    before = stored()
    with parts.catalog.reading() as db:
        unknown = before - holdings.all_keys(db)
    for key in sorted(unknown and unknown & stored()):
        yield f"{key} belongs to no version, and is never collected; you may remove it"


def _is_live(parts: Parts, record: Record) -> bool:
    with parts.catalog.reading() as db:
        return versions.is_live(db, record.id)


def _verify(parts: Parts) -> Iterator[str]:
    with parts.catalog.reading() as db:
        records = versions.all_live(db)
    damage: dict[str, list[int]] = {}
    for record in records:
        try:
            manifest = parts.manifest(record)
        except (CorruptError, InvalidDataError) as error:
            if _is_live(parts, record):
                with parts.catalog.writing() as db:
                    health.set_verdict(db, record, Health.DAMAGED, [])
                yield str(error)
            continue
        keys = []
        for use in manifest.packs if record.durable else ():
            if use.index.id not in damage:
                damage[use.index.id] = damaged_records(parts.blobs, use.index)
            if damage[use.index.id]:
                keys += manifest.keys_in(use, damage[use.index.id])
        if keys and _is_live(parts, record):
            yield f"{record.version.label} is damaged in {some(keys)}"
    with parts.catalog.writing() as db:
        for pack_id in [pack_id for pack_id, records in damage.items() if records]:
            health.suspect(db, pack_key(pack_id))


def _fill_from_marks(parts: Parts, db: Connection) -> None:
    records: list[Record] = []
    for version_id in parts.blobs.ids(COMMITS):
        try:
            records.append(marks.read_commit(parts.blobs, version_id))
        except CorruptError as error:
            raise CorruptError(
                f"{error}. Run fsck without --rebuild to mend it or, if the catalog is lost, "
                "move it away to go without its version"
            ) from None
    deleted, known = parts.blobs.ids(TOMBSTONES), set[str]()
    for record in sorted(records, key=lambda record: record.number):
        versions.add(db, record)
        blobs: dict[str, bytes | None] = {record.manifest: None}
        # Without a manifest it was released already, or else the check that follows reports it.
        with contextlib.suppress(CorruptError, InvalidDataError):
            indexes = [use.index for use in parts.manifest(record).packs]
            blobs |= {pack_key(index.id): index.fingerprint for index in indexes}
        holdings.register(db, [key for key in blobs if key not in known])
        holdings.hold(db, record.holder, blobs)
        holdings.mark_stored(db, blobs, None)
        known |= blobs.keys()
    versions.move(db, deleted, VersionState.DELETED, 0)
    _restore_terms(parts, db)
    # Above any id of the lost log, so that a watcher with one of those learns of the gap.
    events.start_at(db, time.time_ns() // 1000)


def _restore_terms(parts: Parts, db: Connection) -> None:
    """Without its mark a rule deletes nothing and a token opens nothing, so damage stops no rebuild."""
    for term_id in parts.blobs.ids(TERMS):
        with contextlib.suppress(CorruptError):
            term = marks.read_term(parts.blobs, term_id)
            if isinstance(term, leases.Lease):
                leases.put(db, term)
            elif isinstance(term, grants.Grant):
                if grants.is_news(db, term):
                    grants.put(db, term)
            elif (known := rules.of(db, term.name)) is None or known.serial < term.serial:
                rules.put(db, term)
