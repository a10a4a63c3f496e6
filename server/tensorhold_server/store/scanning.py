"""The background scan: each version once, oldest first, giving way to transfers."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from sqlalchemy import Connection

from tensorhold.model.limits import STEPLESS_KEPT
from tensorhold_server.catalog import clock, versions
from tensorhold_server.catalog.schema import Health
from tensorhold_server.catalog.versions import Kind, Record
from tensorhold_server.store.chores import chore
from tensorhold_server.store.examination import Examination
from tensorhold_server.store.measuring import measure_rest
from tensorhold_server.store.parts import Parts

_QUIET_SECONDS = 0.1
"""A transfer is over when nothing has moved for this long."""
_PAUSE_SECONDS = 2.0
_YIELD_SECONDS = 5
_OVERDUE_SECONDS = 600
"""Under traffic a version waits, then gets a twentieth of the time, and when overdue, half of it."""
_UNMEASURED_KEPT = 1000


class _Stopped(Exception):
    pass


class Pacer:
    def __init__(self, parts: Parts, stopping: threading.Event) -> None:
        self._activity = parts.activity
        self._stopping = stopping
        self._working_since = time.monotonic()

    def give_way(self, since: float) -> None:
        """Returns when the store is quiet, or the scan has rested in proportion to the work that it did."""
        began, age = time.monotonic(), max(clock.now() - since, 0)
        worked = min(began - self._working_since, _QUIET_SECONDS)
        until = began + max(_YIELD_SECONDS - age, worked * (19 if age < _OVERDUE_SECONDS else 1))
        while not self._stopping.is_set():
            wait = min(_QUIET_SECONDS - self._activity.quiet_seconds(), until - time.monotonic())
            if wait <= 0:
                self._working_since = time.monotonic()
                return
            self._stopping.wait(wait)
        raise _Stopped


def _next_due(db: Connection) -> tuple[Record, float] | None:
    """The version to scan, and since when it counts as waiting."""
    if (oldest := versions.oldest_unscanned(db)) is None:
        return None
    if Kind.of(oldest) is Kind.STEPLESS:
        entries = versions.entries(db, oldest.name, Kind.STEPLESS)
        if sum(entry.health == Health.UNSCANNED for entry in entries) > STEPLESS_KEPT:
            # They pile up until one is found healthy, which lets all before it go unscanned.
            newest = next(entry for entry in entries if entry.health == Health.UNSCANNED)
            return versions.by_id(db, newest.id) or oldest, 0
    return oldest, oldest.created


def scan_next(
    parts: Parts, give_way: Callable[[float], None], unmeasured: deque[Record] | None = None
) -> bool:
    """Scan a version that needs it. Returns whether there was one.

    It joins `unmeasured` if its verdict came before all its statistics.
    """
    with parts.catalog.reading() as db:
        due = None if parts.disagreement else _next_due(db)
    if due is None:
        return False
    record, since = first = due

    def still_wanted() -> bool:
        give_way(since)
        with parts.catalog.reading() as db:
            is_outranked = since and (_next_due(db) or first)[1] == 0
            return versions.is_unscanned(db, record.id) and not is_outranked

    if still_wanted():
        examination, position = Examination(parts, record, lambda: give_way(since)), 0
        while examination.verdict is None and (not position or still_wanted()):
            examination.read(position, 1)
            position += 1
        is_whole = examination.packs_measured == len(examination.packs)
        if unmeasured is not None and examination.verdict in (Health.HEALTHY, Health.NAN) and not is_whole:
            unmeasured.append(record)
    return True


def measure_backlog(
    parts: Parts, give_way: Callable[[float], None], unmeasured: deque[Record]
) -> Iterator[None]:
    """Take the statistics that had to wait, newest first, with a pause after each pack."""
    while unmeasured:
        record = unmeasured.pop()
        steps = measure_rest(parts, record, functools.partial(give_way, record.created))
        while _is_live(parts, record) and next(steps, True) is None:
            yield


def _is_live(parts: Parts, record: Record) -> bool:
    with parts.catalog.reading() as db:
        return versions.is_live(db, record.id)


def scanner(parts: Parts) -> AbstractContextManager[None]:
    stopping = threading.Event()
    pacer = Pacer(parts, stopping)
    # What a restart loses of these is measured when it is asked for.
    unmeasured: deque[Record] = deque(maxlen=_UNMEASURED_KEPT)
    backlog: Iterator[None] = iter(())

    def work() -> bool:
        nonlocal backlog
        with parts.activity.alone_among_servers("the scan") as alone:
            while alone and scan_next(parts, pacer.give_way, unmeasured):
                parts.garbage_waiting.set()
        if next(backlog, True) is None:
            return True
        backlog = measure_backlog(parts, pacer.give_way, unmeasured)
        return bool(unmeasured)

    return chore("scanner", work, parts.scan_waiting, _PAUSE_SECONDS, stopping)
