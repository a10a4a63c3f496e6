"""The catalog of a cluster. One advisory lock gives its transactions the order that SQLite's have."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import psycopg
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tensorhold.model.errors import ConflictError, Error, InvalidDataError, NoSpaceError, UnavailableError
from tensorhold_server.catalog.database import WAIT_SECONDS, Catalog, busy, migrate
from tensorhold_server.catalog.schema import metadata

_WRITING, _SERVING = (f"{0x74686F6C}, {number}" for number in (1, 2))
"""Keys of advisory locks."""
_CONNECTIONS = 6
"""For reading, and as many for writing."""
_OLDEST_VERSION = 14
_LINK = {
    "application_name": "tensorhold",
    "connect_timeout": 5,
    "target_session_attrs": "read-write",  # a standby answers too, but is behind and takes no saves
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
# A server that has frozen or is cut off must lose the lock before the others give up waiting for it.
_SET_UP = f"""
SET lock_timeout = '{WAIT_SECONDS}s'; SET statement_timeout = '{2 * WAIT_SECONDS}s';
SET idle_in_transaction_session_timeout = '20s'; SET tcp_keepalives_idle = 10; SET tcp_user_timeout = '20s';
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_INCARNATION = "SELECT pg_postmaster_start_time(), oid FROM pg_database WHERE datname = current_database()"
_TAKE_YOUR_TIME = "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
_SORTED_BY_LOCALE = sqlalchemy.text(
    "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = current_schema() "
    "AND table_name = ANY(:tables) AND data_type = 'text' AND collation_name IS DISTINCT FROM 'C'"
)


def _explain(error: BaseException | None) -> Error:
    said = str(error).strip().partition("\n")[0]
    if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.QueryCanceled):
        return busy()
    if isinstance(error, psycopg.errors.DiskFull):
        return NoSpaceError("the disk of the cluster's catalog is full")
    if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
        return InvalidDataError(f"the catalog cannot hold this value: {said}")
    return UnavailableError(f"the catalog failed: {said}")


@contextlib.contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except PoolTimeoutError as error:
        raise busy() from error
    except DBAPIError as error:
        raise _explain(error.orig) from error
    except psycopg.Error as error:
        raise _explain(error) from error


def _parameters(url: str) -> dict[str, Any]:
    """No message may quote the URL, nor a part of a password that was taken for something else."""
    with contextlib.suppress(psycopg.Error, UnicodeError):
        given = conninfo_to_dict(url)
        is_misread = any("@" in str(given.get(part)) for part in ("host", "port", "dbname"))
        if url.startswith(("postgresql://", "postgres://")) and not is_misread:
            return {**_LINK, **given, "client_encoding": "utf8"}
    raise InvalidDataError(
        "the catalog's URL looks like postgresql://USER:PASSWORD@HOST:5432/DATABASE, "
        "with any @, / or % in the password percent-encoded"
    )


def _bring_up_to_date(db: Connection) -> None:
    """Listings need text in the order of its code points, whatever the database's locale."""
    migrate(db)
    for table, column in db.execute(_SORTED_BY_LOCALE, {"tables": list(metadata.tables)}).all():
        db.exec_driver_sql(f'ALTER TABLE "{table}" ALTER COLUMN "{column}" TYPE text COLLATE "C"')


def mark_as_serving(connection: psycopg.Connection[Any]) -> None:
    """For as long as this connection lasts, the catalog cannot be replaced."""
    if connection.execute(f"SELECT pg_try_advisory_lock_shared({_SERVING})").fetchone() != (True,):
        raise ConflictError("`tensorhold fsck --rebuild` is at work on the catalog")


class PostgresCatalog(Catalog):
    """After a restart or a failover the database may have lost commits, so it is in doubt until checked."""

    def __init__(self, url: str) -> None:
        self._parameters = _parameters(url)
        self._read_engine, self._write_engine = self._engine(), self._engine()
        self._write_lock = threading.Lock()
        self._checker: int | None = None
        self._doubts = self._doubts_settled = 0
        self._incarnation: object = None

    def _engine(self) -> Engine:
        return sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=self.connect,
            pool_size=_CONNECTIONS,
            max_overflow=0,
            pool_timeout=WAIT_SECONDS,
            pool_use_lifo=True,
            pool_pre_ping=True,
            use_native_hstore=False,
        )

    def connect(self) -> psycopg.Connection[Any]:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(psycopg.connect(autocommit=True, **self._parameters))
            encoding = connection.info.parameter_status("server_encoding")
            if connection.info.server_version < _OLDEST_VERSION * 10_000 or encoding != "UTF8":
                raise InvalidDataError(f"the catalog needs PostgreSQL {_OLDEST_VERSION} or later, in UTF8")
            connection.execute(_SET_UP)
            incarnation = connection.execute(_INCARNATION).fetchone()
            if self._incarnation not in (None, incarnation):
                self.doubt()
            self._incarnation = incarnation
            on_failure.pop_all()
        return connection

    def doubt(self) -> None:
        self._doubts += 1

    @property
    def is_in_doubt(self) -> bool:
        return self._doubts != self._doubts_settled

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Only this thread may use a catalog that is in doubt. If it ends well, the doubt is settled."""
        self._checker, doubts = threading.get_ident(), self._doubts
        yield
        self._doubts_settled = doubts

    @contextlib.contextmanager
    def _transaction(self, engine: Engine, begin: str | None) -> Iterator[Connection]:
        with database_errors(), engine.connect() as db:
            if self.is_in_doubt and threading.get_ident() != self._checker:
                raise UnavailableError("the catalog was out of reach, and is being checked against storage")
            if begin:
                db.exec_driver_sql(begin)
            yield db
            try:
                db.commit()
            except DBAPIError:
                self.doubt()  # it may have committed all the same, and then its marks are missing
                raise

    def reading(self, *, at_one_moment: bool = False) -> contextlib.AbstractContextManager[Connection]:
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if at_one_moment else None
        return self._transaction(self._read_engine, begin)

    @contextlib.contextmanager
    def writing(self, *, alone: bool = True) -> Iterator[Connection]:
        with contextlib.ExitStack() as stack:
            if alone:  # they would only wait for each other, each with a connection
                if not self._write_lock.acquire(timeout=WAIT_SECONDS):
                    raise busy()
                stack.callback(self._write_lock.release)
            lock = "pg_advisory_xact_lock" if alone else "pg_advisory_xact_lock_shared"
            yield stack.enter_context(
                self._transaction(self._write_engine, f"BEGIN; SELECT {lock}({_WRITING})")
            )

    def upgrade(self) -> None:
        with self.writing() as db:
            db.exec_driver_sql(_TAKE_YOUR_TIME)
            _bring_up_to_date(db)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Connection]:
        """A transaction on empty tables. The old ones move to a schema of their own, and are not deleted."""
        with self.writing() as db:
            if not db.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_SERVING})").scalar():
                raise ConflictError("servers are using this catalog; stop them all first")
            db.exec_driver_sql(_TAKE_YOUR_TIME)
            ours = {*metadata.tables, "alembic_version"}.intersection(
                sqlalchemy.inspect(db).get_table_names()
            )
            if ours:
                db.exec_driver_sql(f"CREATE SCHEMA {(aside := f'before_{time.time_ns()}')}")
                for table in ours:
                    db.exec_driver_sql(f'ALTER TABLE "{table}" SET SCHEMA {aside}')
            _bring_up_to_date(db)
            yield db

    def close(self) -> None:
        self._read_engine.dispose()
        self._write_engine.dispose()
