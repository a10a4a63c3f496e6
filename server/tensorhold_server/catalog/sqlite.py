"""The embedded catalog."""

import contextlib
import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DatabaseError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tensorhold.model.errors import CorruptError, NoSpaceError, UnavailableError
from tensorhold.model.limits import MIB
from tensorhold_server.catalog.database import WAIT_SECONDS, Catalog, busy, migrate

_READERS = 8


def _engine(path: Path, *pragmas: str) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            path, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            for pragma in pragmas:
                connection.execute(f"PRAGMA {pragma}").fetchall()  # a failure may come after the first row
        except BaseException:
            connection.close()
            raise
        return connection

    return sqlalchemy.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sqlalchemy.QueuePool,
        pool_size=_READERS,
        pool_timeout=WAIT_SECONDS,
        pool_use_lifo=True,
    )


@contextlib.contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except PoolTimeoutError as error:
        raise busy() from error
    except DatabaseError as error:
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            raise NoSpaceError("the disk of the server's catalog is full") from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise CorruptError("the catalog is damaged; run `tensorhold fsck --rebuild`") from error
        raise UnavailableError(f"the catalog failed: {error.orig}") from error


def _secure_log(path: Path) -> None:
    """A killed process may have left a commit in the kernel's cache alone, and SQLite would build on it.

    The log is written again, because a sync passes over the pages of one that failed.
    """
    with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
        descriptor = file.fileno()
        try:
            for offset in range(0, os.fstat(descriptor).st_size, MIB):
                os.pwrite(descriptor, os.pread(descriptor, MIB, offset), offset)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full store must still start
                raise
        os.fsync(descriptor)


class SqliteCatalog(Catalog):
    """One connection writes, because SQLite before 3.51.3 has a race between connections that write."""

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        _secure_log(path.with_name(f"{path.name}-wal"))
        self._write_engine = _engine(path, "journal_mode=WAL", "synchronous=FULL")
        self._read_engine = _engine(path, "query_only=ON")
        self._write_lock = threading.Lock()
        with _database_errors():
            self._writer = self._write_engine.connect()
        try:
            with self.writing() as db:
                migrate(db)
        except BaseException:
            self.close()
            raise

    def checkpoint(self) -> None:
        """Move the log into the main file. Closing does that too, but is silent if it fails."""
        with self._write_lock, _database_errors(), self._writer.begin():
            self._writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    @contextlib.contextmanager
    def reading(self, *, at_one_moment: bool = False) -> Iterator[Connection]:
        with _database_errors(), self._read_engine.connect() as connection:
            if at_one_moment:
                connection.exec_driver_sql("BEGIN")
            yield connection

    @contextlib.contextmanager
    def writing(self, *, alone: bool = True) -> Iterator[Connection]:
        if not self._write_lock.acquire(timeout=WAIT_SECONDS):
            raise busy()
        try:
            with _database_errors(), self._writer.begin():
                self._writer.exec_driver_sql("BEGIN IMMEDIATE")
                yield self._writer
        finally:
            self._write_lock.release()

    def close(self) -> None:
        self._read_engine.dispose()
        self._writer.close()
        self._write_engine.dispose()
