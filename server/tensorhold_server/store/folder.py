"""The data folder: its lock, its catalog and its blobs."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import filelock
from sqlalchemy import Connection

from tensorhold.local.durable import make_folder, sync_folder
from tensorhold.model.errors import ConflictError
from tensorhold_server.blobs.local import LocalBlobs
from tensorhold_server.catalog.sqlite import SqliteCatalog
from tensorhold_server.settings import Settings
from tensorhold_server.store.parts import Parts, parts_on

CATALOG_FILE = "catalog.db"
_REBUILT = f"{CATALOG_FILE}.after-"
_SQLITE_SUFFIXES = ("", "-wal", "-shm")
# A server that was just killed may take a moment to let go.
_LOCK_SECONDS = 1


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    make_folder(folder, 0o700)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise ConflictError(f"another Tensorhold process is using {folder}") from None
    with lock:
        _swap_catalogs(folder)
        yield


@contextlib.contextmanager
def open_parts(settings: Settings, catalog_file: str = CATALOG_FILE) -> Iterator[Parts]:
    with (
        contextlib.closing(LocalBlobs(settings.data)) as blobs,
        contextlib.closing(SqliteCatalog(settings.data / catalog_file)) as catalog,
        parts_on(settings, catalog, blobs) as parts,
    ):
        sync_folder(settings.data)
        yield parts


def replace_catalog(settings: Settings, fill: Callable[[Parts, Connection], None]) -> None:
    """Build a catalog beside the old one, which is then moved aside and not deleted."""
    folder, fresh = settings.data, f"{CATALOG_FILE}.new"
    for suffix in _SQLITE_SUFFIXES:
        (folder / f"{fresh}{suffix}").unlink(missing_ok=True)
    with open_parts(settings, fresh) as parts:
        with parts.catalog.writing() as db:
            fill(parts, db)
        cast(SqliteCatalog, parts.catalog).checkpoint()
    os.rename(folder / fresh, folder / f"{_REBUILT}{time.time_ns()}")
    _swap_catalogs(folder)


def _swap_catalogs(folder: Path) -> None:
    """Put a rebuilt catalog in its place. That takes several renames, so after a crash a start ends it."""
    for rebuilt in sorted(folder.glob(f"{_REBUILT}*")):
        sync_folder(folder)
        old = rebuilt.name.replace("after", "before")
        for suffix in _SQLITE_SUFFIXES:
            if (path := folder / f"{CATALOG_FILE}{suffix}").exists():
                os.rename(path, folder / f"{old}{suffix}")
        sync_folder(folder)
        os.rename(rebuilt, folder / CATALOG_FILE)
        sync_folder(folder)
