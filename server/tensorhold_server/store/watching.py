"""Telling watchers of commits. The watcher has the cursor, and the catalog has the events."""

from concurrent.futures import Future

import msgspec
from sqlalchemy import Connection

from tensorhold.model.errors import MissedEventsError
from tensorhold.model.limits import MAX_INTEGER
from tensorhold.model.watching import Event, EventPage, Watch
from tensorhold_server.catalog import clock, events, leases, rules, versions
from tensorhold_server.catalog.leases import Lease
from tensorhold_server.catalog.versions import Record
from tensorhold_server.store import marks
from tensorhold_server.store.parts import Part, Parts
from tensorhold_server.store.retention import lease_on

_PAGE = 100


def announce(parts: Parts, name: str) -> None:
    for topic in (_topic(name), _topic(None)):
        parts.signals.notify(topic)


def _topic(name: str | None) -> str:
    return f"commits to {name or ''}"


class Watching(Part):
    def next_commit(self, watch: Watch) -> Future[None]:
        """Take it before asking for events, so that no commit falls in between."""
        return self.parts.signals.next_on(_topic(watch.name))

    def start_watch(self, watch: Watch) -> int:
        self.parts.require_agreement()
        catalog = self.parts.catalog
        with catalog.writing() if watch.hold else catalog.reading(at_one_moment=True) as db:
            after = _cursor(db, watch)
            _after(db, watch, after, 1)  # which raises if it is too far behind
            _hold_onward(db, watch, after)
        return after

    def events(self, watch: Watch, may_wait: bool, within: str = "") -> EventPage:
        parts = self.parts
        parts.require_agreement()
        with parts.catalog.reading(at_one_moment=True) as db:
            # One at a time, so that each hold begins when its version is told.
            told, cursor = _after(db, watch, _cursor(db, watch), 1 if watch.hold else _PAGE, within)
            if not (watch.hold and (told or _is_running_out(db, watch))):
                return EventPage([_event(parts, db, *each) for each in told], cursor)
        with parts.catalog.writing() as db:
            held = {at: lease_on(db, it, watch.hold) for at, it in told if versions.is_live(db, it.id)}
            _hold_onward(db, watch, cursor)
            page = EventPage([_event(parts, db, at, record, held.get(at)) for at, record in told], cursor)
        marks.leave(parts, terms=list(held.values()))
        return page


def _cursor(db: Connection, watch: Watch) -> int:
    if watch.after is not None:
        return watch.after
    return events.last_id(db) if watch.name is None else versions.last_number(db, watch.name)


def _after(
    db: Connection, watch: Watch, after: int, limit: int, within: str = ""
) -> tuple[list[tuple[int, Record]], int]:
    """The next commits with their cursors, and the cursor to go on from."""
    if (name := watch.name) is None:
        oldest, last = events.forgotten_up_to(db), events.last_id(db)
        if not oldest <= after <= last:
            raise MissedEventsError(
                f"the events after {after} are not known, only those from {oldest + 1} to {last}; "
                "list the versions, and watch from now on"
            )
        told = events.of_prefix(db, watch.prefix, after, limit, within)
        return told, told[-1][0] if len(told) == limit else last
    if after >= versions.last_number(db, name):
        return [], after
    # The versions' own rows serve where the log does not reach, as after a rebuild.
    for source in (events.of_name, versions.in_any_state):
        found = enumerate(source(db, name, after, limit), after + 1)
        if told := [(number, record) for number, record in found if record.number == number]:
            return told, told[-1][0]
    raise MissedEventsError(
        f"the commit of version {after + 1} of {name!r} has been forgotten; "
        "list the versions, and watch after the last"
    )


def _event(parts: Parts, db: Connection, cursor: int, record: Record, lease: Lease | None = None) -> Event:
    version = msgspec.structs.asdict(parts.version(versions.by_id(db, record.id) or record))
    deleted = not versions.is_live(db, record.id)
    return Event(**version, cursor=cursor, deleted=deleted, hold=lease.hold if lease else None)


def _hold_onward(db: Connection, watch: Watch, after: int) -> None:
    """Hold what is committed while the watcher is busy with the version before."""
    if watch.hold and watch.name is not None:
        leases.put(db, Lease(watch.id, watch.name, min(after + 1, MAX_INTEGER), 1, clock.now() + watch.hold))
        rules.stir(db, watch.name)


def _is_running_out(db: Connection, watch: Watch) -> bool:
    if watch.name is None or watch.hold is None:
        return False
    lease = leases.by_id(db, watch.id)
    return lease is None or lease.until - clock.now() < watch.hold / 2
