"""What the servers of a cluster know of each other: their activity, a little late, and their signals."""

import contextlib
from collections.abc import Iterator

from tensorhold.model.versions import fresh_id
from tensorhold_server.catalog import clock, servers
from tensorhold_server.catalog.database import Catalog
from tensorhold_server.catalog.session import Session
from tensorhold_server.store.activity import Activity
from tensorhold_server.store.signals import Signals


class SharedActivity(Activity):
    """Each server reports its own now and then, and collection lags behind the oldest report."""

    def __init__(self, catalog: Catalog, session: Session) -> None:
        super().__init__()
        self._catalog, self._session = catalog, session
        self._server = fresh_id()
        self._reported: dict[str, float] = {}
        self._doomed_by: dict[str, float] = {}

    def report(self) -> None:
        with self._lock:
            now = clock.now()
            seen = self._last_seen | dict.fromkeys(self._busy, now)
        news = {subject: at for subject, at in seen.items() if self._reported.get(subject) != at}
        with self._catalog.writing(alone=False) as db:
            servers.report(db, self._server, now, news)
        self._reported = seen

    def leave(self) -> None:
        self.report()
        with self._catalog.writing(alone=False) as db:
            servers.remove(db, self._server)

    def give_up_on_silent(self, since: float) -> bool:
        """Stop waiting for servers that have not reported since then. Returns whether there were any."""
        if self.known_until(since) == since:
            return False
        with self._catalog.writing() as db:
            servers.remove_silent(db, since)
        return True

    @contextlib.contextmanager
    def alone_among_servers(self, subject: str) -> Iterator[bool]:
        with self.alone_on(subject) as alone, contextlib.ExitStack() as stack:
            yield alone and stack.enter_context(self._session.claim(subject))

    def known_until(self, now: float) -> float:
        with self._catalog.reading() as db:
            return min(now, servers.oldest_report(db, self._server) or now)

    def last_seen(self, subject: str) -> float:
        with self._catalog.reading() as db:
            return max(super().last_seen(subject), servers.last_seen(db, subject, self._server))

    def at_rest(self, doomed: dict[str, bool]) -> list[str]:
        """A write begins before its blob is doomed, so any report made since then would tell of it."""
        now = clock.now()
        self._doomed_by = {key: self._doomed_by.get(key, now) for key in doomed}
        known = self.known_until(now) if doomed else now
        return [
            key
            for key in super().at_rest(doomed)
            if doomed[key] or (self._doomed_by[key] <= known and self.last_seen(key) < known)
        ]

    def forget_before(self, moment: float) -> None:
        super().forget_before(moment)
        with self._catalog.reading() as db:
            oldest = servers.oldest_sighting(db)
        if oldest is not None and oldest < moment:
            with self._catalog.writing() as db:
                servers.forget_sightings(db, moment)


class SharedSignals(Signals):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def notify(self, topic: str) -> None:
        super().notify(topic)
        self._session.tell(topic)

    def listen(self) -> bool:
        self._session.listen(super().notify)
        return True
