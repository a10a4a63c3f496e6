"""The seam between those who move tensors and the store, which may be across a network."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import msgspec

from tensorhold.model.boxes import Box
from tensorhold.model.checksums import unseal
from tensorhold.model.errors import ConflictError, some
from tensorhold.model.limits import MAX_PAGE
from tensorhold.model.manifest import Layout, Manifest, PackIndex
from tensorhold.model.places import DeviceList, Sharing
from tensorhold.model.streams import Chunk, Reader
from tensorhold.model.versions import Draft, Keep, Ref, Version
from tensorhold.model.watching import EventPage, Hold, Watch

Ranges = list[tuple[int, int]]
"""The start and stop of each run of bytes in a pack."""

NEW, SCATTERED = -1, -2
"""Why an offered piece must be sent: the store lacks it, or has it in a pack that is mostly unwanted."""


class Upload(msgspec.Struct, frozen=True):
    """One attempt at saving a draft."""

    id: str
    version_id: str


class Reuse(msgspec.Struct, frozen=True):
    """The answer to an offer. The columns have one entry for each piece offered."""

    packs: list[PackIndex]
    pack_column: bytes
    """A position in `packs`, or NEW, or SCATTERED."""
    record_column: bytes


class Receipt(msgspec.Struct, frozen=True):
    """A durable pack's id, and the checksums of the blocks as they arrived."""

    pack_id: str
    digests: bytes


class Opened(msgspec.Struct, frozen=True):
    version: Version
    sealed_manifest: bytes
    packs: dict[str, bytes]
    """The packs of a small version, if it is to be read, which saves a request."""
    skipped: list[Version] = []
    """The newer versions that a healthy reference passed over."""
    lease: str = ""
    """It keeps a placed version in its place, until it is closed or nothing has been read for a while."""

    def manifest(self) -> Manifest:
        return unseal(self.sealed_manifest, Manifest, f"the manifest of {self.version.label}")


class Search(msgspec.Struct, frozen=True):
    """How far the search for a healthy version has come. The caller keeps it between calls."""

    candidate: str = ""
    """The id of the version that is being read."""
    packs_read: int = 0
    rejected: list[int] = []
    found: Version | None = None
    skipped: list[Version] = []


class Cropped(msgspec.Struct, frozen=True):
    """The store has checked the writer's checksums. This one is for the way from there."""

    data: memoryview
    digest: bytes


class NamePage(msgspec.Struct, frozen=True, omit_defaults=True):
    names: list[str]
    next: str | None
    """The `after` that gives the next page, if there is one."""
    keep: dict[str, Keep] = {}
    """The rules of those names that have one."""


class VersionPage(msgspec.Struct, frozen=True, omit_defaults=True):
    versions: list[Version]
    next: int | None
    keep: Keep | None = None


def changed_while_sent(keys: list[str]) -> ConflictError:
    return ConflictError(
        f"{some(keys)} changed while it was being sent, so nothing was saved; "
        "pause whatever writes to it, or save a copy"
    )


class Service(Protocol):
    """All that a store does. Every call but `delete` may be repeated after an unknown outcome."""

    def begin(self, draft: Draft) -> Upload:
        """Open an upload. It expires if nothing is heard of it for a while."""

    def offer(self, upload: Upload, pieces: list[bytes]) -> Reuse:
        """Say which pieces, given by their block checksums, need not be sent, and hold their packs."""

    def put_pack(self, upload: Upload, layout: Layout, data: Iterable[Chunk]) -> Receipt:
        """Store one pack durably under a fresh id. Each iteration of `data` starts from its beginning."""

    def finish(self, upload: Upload, sealed_manifest: bytes) -> Version:
        """Commit, if the manifest agrees with the packs as they arrived. A draft commits at most once."""

    def abort(self, upload: Upload) -> None:
        """Give up an upload. It does nothing to one that has committed."""

    def put_small(self, draft: Draft, sealed_manifest: bytes, pack: bytes) -> Version:
        """`begin`, `put_pack` and `finish` in one call, for a manifest of at most one pack."""

    def open(self, ref: Ref, to_read: bool) -> Opened:
        """Resolve a reference. The version stays readable by its id while it is being read."""

    def close(self, lease: str) -> None:
        """Say that a read is over, so that the version's memory need not wait for it."""

    def share(self, name: str, lease: str, on_gpu: bool) -> Sharing | None:
        """Let the lease's holder have the version's memory. `on_gpu` allows a GPU's, which is writable."""

    def search(self, ref: Ref, search: Search) -> Search:
        """Read on for a moment, in search of a healthy version. It raises once there can be none."""

    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> AbstractContextManager[Reader]:
        """The bytes of these ranges, back to back. The caller checks them against the manifest."""

    def crop(self, version_id: str, boxes: list[tuple[int, Box]]) -> Cropped:
        """Boxes of tensors, cut out by the store, for a reader that would drop most of their blocks."""

    def report_damage(self, version_id: str, pack_id: str) -> None:
        """Have a pack verified before it is reused."""

    def names(self, prefix: str, after: str, limit: int) -> NamePage:
        """The names that have a version, in code point order."""

    def versions(self, name: str, after: int, limit: int) -> VersionPage:
        """A name's versions, oldest first."""

    def delete(self, ref: Ref, everything: bool) -> list[int]:
        """Delete one version, all with a step, or everything of a name. Returns their numbers."""

    def place(self, ref: Ref, place: str) -> Version | None:
        """Move a version to a place. None means that it is on its way, and the call is to be repeated."""

    def devices(self) -> DeviceList: ...

    def rule(self, name: str) -> Keep | None: ...

    def set_rule(self, name: str, keep: Keep | None) -> None:
        """Replace or clear a name's rule. The name need not have a version."""

    def hold(self, ref: Ref, seconds: float) -> Hold:
        """Keep a version from retention. Each call makes a hold of its own."""

    def release(self, name: str, hold_id: str) -> None:
        """End a hold early. It does nothing to one that has ended."""

    def start_watch(self, watch: Watch) -> int:
        """The cursor from which it starts. If it holds, it does so from now on."""

    def events(self, watch: Watch, may_wait: bool) -> EventPage:
        """The commits after the cursor, in order. A transport may hold back an empty page for a moment."""


def open_healthy(service: Service, ref: Ref, to_read: bool) -> Opened:
    """`open` for a healthy reference, in calls that are short however large the versions are."""
    search = Search()
    while search.found is None:
        search = service.search(ref, search)
    return open_found(service, search, to_read)


def open_found(service: Service, search: Search, to_read: bool) -> Opened:
    assert search.found
    opened = service.open(Ref(search.found.name, id=search.found.id), to_read)
    return msgspec.structs.replace(opened, skipped=search.skipped)


def all_versions(service: Service, name: str) -> list[Version]:
    pages = [service.versions(name, 0, MAX_PAGE)]
    while (after := pages[-1].next) is not None:
        pages.append(service.versions(name, after, MAX_PAGE))
    return [version for page in pages for version in page.versions]


def place_version(service: Service, ref: Ref, place: str) -> Version:
    """`place`, in calls that are short however large the version is."""
    pinned = Ref(ref.name, service.open(ref, False).version.version)
    while (placed := service.place(pinned, place)) is None:
        pass
    return placed
