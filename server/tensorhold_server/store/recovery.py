"""What a store does at start, before it serves."""

import contextlib

from tensorhold.model.errors import CorruptError, NoSpaceError, NotFoundError
from tensorhold_server.blobs import COMMITS, TERMS, TOMBSTONES
from tensorhold_server.catalog import clock, grants, meetings, rules, uploads, versions
from tensorhold_server.catalog.schema import VersionState
from tensorhold_server.store import marks
from tensorhold_server.store.parts import Parts, log


def recover(parts: Parts) -> None:
    parts.disagreement = find_disagreement(parts)
    if parts.disagreement:
        log.error(
            "the catalog does not match storage; run `tensorhold fsck --rebuild`", why=parts.disagreement
        )
        return
    try:
        marks.mend(parts)
        # Clients that rode out the restart carry on, so the time spent down is not held against them.
        with parts.catalog.writing() as db:
            uploads.extend(db, clock.now() + parts.settings.upload_expiry)
            meetings.touch_all(db, clock.now())
            versions.extend_grace(db, clock.now() + parts.settings.read_grace)
    except NoSpaceError as error:
        log.error("serving from a full disk", error=str(error))


def find_disagreement(parts: Parts) -> str | None:
    """Marks follow the catalog, so storage may be a step behind it but is never ahead.

    Other servers may be at work, so whatever they could have removed meanwhile is looked at again.
    """
    committed, deleted = parts.blobs.ids(COMMITS), parts.blobs.ids(TOMBSTONES)
    with parts.catalog.reading() as db:
        states = versions.states(db)
        live = {version_id for version_id, state in states.items() if state == VersionState.LIVE}
        unmarked = [versions.by_id(db, version_id) for version_id in live - committed]
        # An older rule may delete what the newer one keeps.
        for term_id in parts.blobs.ids(TERMS) - marks.current_terms(db).keys():
            with contextlib.suppress(CorruptError, NotFoundError):
                term = marks.read_term(parts.blobs, term_id)
                if isinstance(term, rules.Rule):
                    known = rules.of(db, term.name)
                    if known is None or known.serial < term.serial:
                        return f"storage has a rule for {term.name!r} that the catalog does not know"
                if isinstance(term, grants.Grant) and grants.is_news(db, term):
                    return "storage has a token or a revocation that the catalog does not know"
    if (unknown := committed - states.keys()) and (unknown := unknown & parts.blobs.ids(COMMITS)):
        return f"storage has {len(unknown):,} versions that the catalog does not know"
    if revived := live & deleted:
        return f"the catalog lists {len(revived):,} versions that were deleted"
    for record in filter(None, unmarked):
        try:
            with parts.blobs.open(record.manifest):
                continue
        except NotFoundError:
            with parts.catalog.reading() as db:
                if versions.is_live(db, record.id):
                    return f"the catalog lists {record.version.label}, of which storage knows nothing"
    return None
