"""The data folder: its lock, its catalog and its blobs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from tensorhold.model.errors import ConflictError
from tensorhold_server.blobs.local import LocalBlobs, make_folder, sync_folder
from tensorhold_server.catalog.database import Catalog
from tensorhold_server.placement.memory import Memory
from tensorhold_server.placement.sharing import Lender
from tensorhold_server.settings import Settings
from tensorhold_server.store.parts import Parts

CATALOG_FILE = "catalog.db"
# A server that was just killed may take a moment to let go.
_LOCK_SECONDS = 1


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    make_folder(folder)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise ConflictError(f"another Tensorhold process is using {folder}") from None
    with lock:
        yield


@contextlib.contextmanager
def open_parts(settings: Settings, catalog_file: str = CATALOG_FILE) -> Iterator[Parts]:
    with (
        contextlib.closing(LocalBlobs(settings.data)) as blobs,
        contextlib.closing(Catalog(settings.data / catalog_file)) as catalog,
        contextlib.closing(Memory(settings)) as memory,
        contextlib.closing(Lender(memory)) as lender,
    ):
        sync_folder(settings.data)
        yield Parts(settings, catalog, blobs, memory, lender)
