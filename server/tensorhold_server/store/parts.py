"""What every part of the store works with."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

import msgspec
import structlog

from tensorhold.model.checksums import unseal
from tensorhold.model.errors import ConflictError, CorruptError, NotFoundError
from tensorhold.model.manifest import Manifest
from tensorhold.model.places import AUTO
from tensorhold.model.versions import Version
from tensorhold_server.blobs import PACKS, Blob, Blobs
from tensorhold_server.catalog.database import Catalog
from tensorhold_server.catalog.rules import Due
from tensorhold_server.catalog.versions import Entry, Record
from tensorhold_server.placement.memory import Memory
from tensorhold_server.placement.sharing import Lender
from tensorhold_server.settings import Settings
from tensorhold_server.store.activity import Activity
from tensorhold_server.store.signals import Signals

log = structlog.get_logger()


def pack_key(pack_id: str) -> str:
    return f"{PACKS}/{pack_id}"


@dataclass
class Parts:
    settings: Settings
    catalog: Catalog
    blobs: Blobs
    memory: Memory
    lender: Lender
    activity: Activity = field(default_factory=Activity)
    signals: Signals = field(default_factory=Signals)
    garbage_waiting: threading.Event = field(default_factory=threading.Event)
    scan_waiting: threading.Event = field(default_factory=threading.Event)
    placing_waiting: threading.Event = field(default_factory=threading.Event)
    displaced: SimpleQueue[str] = field(default_factory=SimpleQueue)
    """Versions that newer ones replaced. Their tombstones need not delay a save."""
    rotating: dict[str, tuple[Due, list[Entry]]] = field(default_factory=dict)
    """By name, what a rule has chosen and the collector has yet to delete."""
    marks_missing: bool = False
    disagreement: str | None = None
    """How the catalog and storage differ, if they do. Nothing is then written or collected."""

    def require_agreement(self) -> None:
        if self.disagreement:
            raise ConflictError(
                f"the catalog is lost, old or another store's: {self.disagreement}. "
                "Stop the server, or all of a cluster, and run `tensorhold fsck --rebuild`"
            )

    def version(self, record: Record) -> Version:
        """With the place that it is in just now, or that all the servers of a cluster bring it to."""
        copy = self.memory.whole.get(record.holder)
        place = copy.device.name if copy else None
        if self.settings.is_cluster and record.place != AUTO:
            place = record.place
        return msgspec.structs.replace(record.version, place=place) if place else record.version

    @contextlib.contextmanager
    def open_pack(self, holder: str, pack_id: str) -> Iterator[Blob]:
        """From the holder's place."""
        with self.memory.reading(holder, pack_id) as segment:
            if segment:
                yield segment
                return
        with self.blobs.open(pack_key(pack_id)) as blob:
            yield blob

    def sealed_manifest(self, record: Record) -> bytes:
        try:
            return self.blobs.read_bytes(record.manifest)
        except (NotFoundError, CorruptError) as error:
            raise CorruptError(f"{record.version.label} is damaged: {error}") from None

    def manifest(self, record: Record) -> Manifest:
        return unseal(self.sealed_manifest(record), Manifest, f"the manifest of {record.version.label}")


@contextlib.contextmanager
def parts_on(settings: Settings, catalog: Catalog, blobs: Blobs) -> Iterator[Parts]:
    with contextlib.closing(Memory(settings)) as memory, contextlib.closing(Lender(memory)) as lender:
        yield Parts(settings, catalog, blobs, memory, lender)


class Part:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
