"""A server's standing connections to PostgreSQL: for news, claims and the time. They end when it dies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import psycopg

from tensorhold.model.errors import UnavailableError
from tensorhold_server.catalog import clock
from tensorhold_server.catalog.postgres import PostgresCatalog, database_errors, mark_as_serving

_CHANNEL = "tensorhold"
_LISTEN_SECONDS = 0.25


def _ask(connection: psycopg.Connection[Any], expression: str, *values: str) -> Any:
    with database_errors():
        return connection.execute(f"SELECT {expression}", values).fetchall()[0][0]


class Session:
    """One thread opens it and listens. Any may tell and claim."""

    _asking: psycopg.Connection[Any]
    _listening: psycopg.Connection[Any]

    def __init__(self, catalog: PostgresCatalog) -> None:
        self._catalog = catalog
        self._opened = contextlib.ExitStack()
        self._open()

    def _open(self) -> None:
        with database_errors(), contextlib.ExitStack() as stack:
            asking, listening = (
                stack.enter_context(contextlib.closing(self._catalog.connect())) for _ in range(2)
            )
            mark_as_serving(asking)
            asking.execute("SET idle_session_timeout = '20s'")  # which frees a frozen server's claims
            listening.execute(f"LISTEN {_CHANNEL}")
            self._asking, self._listening, self._own_pid = asking, listening, asking.info.backend_pid
            self._set_clock()
            self._opened = stack.pop_all()

    def _set_clock(self) -> None:
        before = clock.now()
        moment = _ask(self._asking, "extract(epoch FROM clock_timestamp())::float8")
        # The answer may have been slow, so it says only that the clock read this at some time since.
        if not before <= moment <= clock.now():
            clock.set_to(moment)

    def listen(self, hear: Callable[[str], None]) -> None:
        """Pass on, for a moment, what other servers tell."""
        if self._asking.closed or self._listening.closed:
            self._catalog.doubt()
            self.close()
            self._open()
        self._set_clock()
        with database_errors():
            for news in self._listening.notifies(timeout=_LISTEN_SECONDS):
                if news.pid != self._own_pid:
                    hear(news.payload)

    def tell(self, topic: str) -> None:
        with contextlib.suppress(UnavailableError):  # those who wait look again within a second
            _ask(self._asking, "pg_notify(%s, %s)", _CHANNEL, topic)

    @contextlib.contextmanager
    def claim(self, subject: str) -> Iterator[bool]:
        """Yields whether no other server has it. It is lost with the connection, so it only spares work."""
        connection = self._asking
        is_ours = _ask(connection, "pg_try_advisory_lock(hashtextextended(%s, 0))", subject)
        try:
            yield is_ours
        finally:
            if is_ours:
                with contextlib.suppress(UnavailableError):
                    _ask(connection, "pg_advisory_unlock(hashtextextended(%s, 0))", subject)

    def close(self) -> None:
        self._opened.close()
