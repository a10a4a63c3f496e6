"""Reclaiming deleted versions and abandoned uploads.

Blobs are doomed in a transaction, and only doomed blobs are deleted. A blob that the catalog does not
know is never touched. Other servers collect too, so what is due is read again under the write lock.
"""

import contextlib
import threading
from collections.abc import Iterator

from tensorhold.model.errors import Error
from tensorhold.model.meetings import Stage
from tensorhold_server.catalog import clock, holdings, meetings, uploads, versions
from tensorhold_server.catalog.schema import VersionState
from tensorhold_server.store import marks, retention
from tensorhold_server.store.chores import chore
from tensorhold_server.store.parts import Parts

REMEMBER_SECONDS = 3600
"""For how long after its release a version's id still stops a retry from committing it again."""
_BATCH = 200
_MAX_PAUSE_SECONDS = 2.0


def collect(parts: Parts, now: float) -> bool:
    """Do one batch of each kind of work. Returns whether there may be more."""
    if parts.disagreement:
        return False
    counts = [_delete_doomed(parts)]
    marks.catch_up(parts)
    known = parts.activity.known_until(now)
    counts += [
        retention.expire_holds(parts, now),
        retention.enforce_rules(parts, now),
        _expire_meetings(parts, known),
        _expire_uploads(parts, known),
        _release_deleted(parts, known),
        _forget_released(parts, now),
    ]
    parts.activity.forget_before(known - max(parts.settings.read_grace, parts.settings.upload_expiry))
    return any(counts)


def _expire_meetings(parts: Parts, now: float) -> int:
    silent_since = now - parts.settings.upload_expiry
    with parts.catalog.reading() as db:
        due = meetings.unchanged_since(db, silent_since, _BATCH)
    if due:
        with parts.catalog.writing() as db:
            for meeting in meetings.unchanged_since(db, silent_since, _BATCH):
                subjects = [meeting.id, *[meeting.subject or ""] * (meeting.stage == Stage.WORKING)]
                if (seen := max(map(parts.activity.last_seen, subjects))) > silent_since:
                    stage = Stage.FAILED if meeting.stage == Stage.FAILING else meeting.stage
                    meetings.update(db, meeting, changed=seen, stage=stage)
                else:
                    meetings.remove(db, meeting.id)
    return len(due)


def _expire_uploads(parts: Parts, now: float) -> int:
    with parts.catalog.reading() as db:
        due = uploads.due(db, now, _BATCH)
    if due:
        with parts.catalog.writing() as db:
            for upload_id in uploads.due(db, now, _BATCH):
                if (until := parts.activity.last_seen(upload_id) + parts.settings.upload_expiry) > now:
                    uploads.extend(db, until, upload_id)
                elif uploads.remove(db, upload_id):
                    holdings.release(db, upload_id)
    return len(due)


def _release_deleted(parts: Parts, now: float) -> int:
    with parts.catalog.reading() as db:
        due = versions.due(db, VersionState.DELETED, now, _BATCH)
    if due:
        with parts.catalog.writing() as db:
            for record in versions.due(db, VersionState.DELETED, now, _BATCH):
                if (until := parts.activity.last_seen(record.id) + parts.settings.read_grace) > now:
                    versions.move(db, [record.id], VersionState.DELETED, until)
                else:
                    versions.move(db, [record.id], VersionState.RELEASED, now + REMEMBER_SECONDS)
                    holdings.release(db, record.holder)
    return len(due)


def _forget_released(parts: Parts, now: float) -> int:
    with parts.catalog.reading() as db:
        ids = [record.id for record in versions.due(db, VersionState.RELEASED, now, _BATCH)]
    if ids:
        marks.remove(parts.blobs, ids)
        with parts.catalog.writing() as db:
            versions.forget(db, ids)
    return len(ids)


def _delete_doomed(parts: Parts) -> int:
    with parts.catalog.reading() as db:
        doomed = holdings.doomed(db, _BATCH)
    # A blob that is still being written would appear after its deletion, and be unknown for ever.
    if keys := parts.activity.at_rest(doomed):
        parts.blobs.delete(keys)
        with parts.catalog.writing() as db:
            holdings.forget(db, keys)
    return len(keys)


@contextlib.contextmanager
def collecting(parts: Parts) -> Iterator[None]:
    pause = min(_MAX_PAUSE_SECONDS, parts.settings.read_grace / 2, parts.settings.upload_expiry / 2)
    try:
        with chore(
            "collector", lambda: collect(parts, clock.now()), parts.garbage_waiting, pause, threading.Event()
        ):
            yield
    finally:
        with contextlib.suppress(Error):  # the next start mends them too
            marks.catch_up(parts)
