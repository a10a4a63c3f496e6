"""One server of a cluster: its parts on S3 and PostgreSQL, and keeping in touch with the others."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from sqlalchemy import Connection

from tensorhold.model.errors import ConflictError, Error, NotFoundError
from tensorhold.model.versions import fresh_id
from tensorhold_server.blobs import COMMITS, IDENTITY, Blobs
from tensorhold_server.blobs.s3 import S3Blobs
from tensorhold_server.catalog import clock, servers
from tensorhold_server.catalog.postgres import PostgresCatalog
from tensorhold_server.catalog.session import Session
from tensorhold_server.settings import Settings
from tensorhold_server.store.chores import chore
from tensorhold_server.store.parts import Parts, log, parts_on
from tensorhold_server.store.peers import SharedActivity, SharedSignals
from tensorhold_server.store.recovery import recover

_REPORT_SECONDS = 1.0
_LEAST_SILENCE_SECONDS = 3.0
"""A server counts as dead when it has been silent for the read grace, or for this long if that is less."""


@contextlib.contextmanager
def _connected(settings: Settings, *, to_check: bool) -> Iterator[tuple[PostgresCatalog, Blobs]]:
    with (
        contextlib.closing(PostgresCatalog(settings.catalog or "")) as catalog,
        contextlib.closing(S3Blobs(settings.storage or "")) as blobs,
    ):
        blobs.probe()
        if to_check and not (blobs.ids(IDENTITY) or blobs.ids(COMMITS)):
            raise NotFoundError(f"{settings.storage} is not a Tensorhold store")
        yield catalog, blobs


def _tie_together(db: Connection, blobs: Blobs) -> None:
    """A server that was given another bucket than its peers would scatter the packs of a save."""
    known, found = servers.storage_id(db), blobs.ids(IDENTITY)
    if known is None:
        known = min(found, default=fresh_id())
        blobs.write_bytes(f"{IDENTITY}/{known}", b"")
        servers.set_storage_id(db, known)
    elif known not in found:
        raise ConflictError(
            "the catalog belongs to other storage; give all servers the same bucket and prefix"
        )


@contextlib.contextmanager
def open_parts(settings: Settings, *, to_check: bool = False) -> Iterator[Parts]:
    """Unless they are only `to_check` the store, the other servers wait for this one's reports."""
    with contextlib.ExitStack() as stack:
        catalog, blobs = stack.enter_context(_connected(settings, to_check=to_check))
        session = stack.enter_context(contextlib.closing(Session(catalog)))
        catalog.upgrade()
        with catalog.writing() as db:
            _tie_together(db, blobs)
        parts = stack.enter_context(parts_on(settings, catalog, blobs))
        parts.activity = activity = SharedActivity(catalog, session)
        parts.signals = signals = SharedSignals(session)
        pause = min(_REPORT_SECONDS, settings.read_grace / 4, settings.upload_expiry / 4)
        stack.enter_context(chore("listener", signals.listen, threading.Event(), pause, threading.Event()))
        if not to_check:
            activity.report()
            stack.callback(_leave, parts, activity)
            recover(parts)
            stack.enter_context(
                chore(
                    "reporter",
                    lambda: _keep_in_touch(parts, catalog, activity),
                    threading.Event(),
                    pause,
                    threading.Event(),
                )
            )
        yield parts


def _keep_in_touch(parts: Parts, catalog: PostgresCatalog, activity: SharedActivity) -> bool:
    if catalog.is_in_doubt:
        with catalog.checking():
            activity.report()  # which waits for a commit that may still be under way
            recover(parts)
        log.info("the catalog is back")
    activity.report()
    if activity.give_up_on_silent(clock.now() - max(parts.settings.read_grace, _LEAST_SILENCE_SECONDS)):
        log.warning("a server has gone silent")
        parts.marks_missing = True  # it may have died between a commit and its mark
    return False


def _leave(parts: Parts, activity: SharedActivity) -> None:
    """A server with work undone goes as if it had died, so that the others mend it."""
    if not parts.marks_missing:
        with contextlib.suppress(Error):
            activity.leave()


def replace_catalog(settings: Settings, fill: Callable[[Parts, Connection], None]) -> None:
    with (
        _connected(settings, to_check=True) as (catalog, blobs),
        parts_on(settings, catalog, blobs) as parts,
        catalog.replacing() as db,
    ):
        _tie_together(db, blobs)
        fill(parts, db)
