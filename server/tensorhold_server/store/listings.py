"""Listing names and versions, and deleting versions."""

import shutil

from sqlalchemy import Connection

from tensorhold.model.errors import InvalidDataError, NotFoundError, NoVersionError
from tensorhold.model.limits import MAX_INTEGER, MAX_PAGE
from tensorhold.model.service import NamePage, VersionPage
from tensorhold.model.versions import Ref, Version
from tensorhold_server.catalog import census, clock, rules, versions
from tensorhold_server.catalog.schema import VersionState
from tensorhold_server.store import marks
from tensorhold_server.store.parts import Part, log
from tensorhold_server.store.placer import prune


class UnknownNameError(NoVersionError):
    """It suggests no other name, since the store does not know which ones the asker may see."""

    def __init__(self, name: str) -> None:
        super().__init__(f"nothing is stored under the name {name!r}")
        self.name = name


def not_found(db: Connection, ref: Ref) -> NotFoundError:
    if ref.id:
        return NotFoundError(f"that version of {ref.name!r} was deleted and has been reclaimed")
    # Without a number or a step there was no latest, whatever has been committed since.
    latest = None if ref == Ref(ref.name) else versions.find(db, Ref(ref.name))
    if latest is None:
        return UnknownNameError(ref.name)
    wanted = f"version {ref.version}" if ref.step is None else f"version with step {ref.step}"
    step = "" if latest.step is None else f", with step {latest.step}"
    return NotFoundError(f"{ref.name!r} has no {wanted}; its latest is version {latest.number}{step}")


def lost(version: Version) -> NotFoundError:
    return NotFoundError(
        f"{version.label} was in memory only (durable=False), and was lost when the server stopped; "
        "save it again, or ask for an earlier version by its number"
    )


def check_page(limit: int, after: int = 0) -> None:
    if not (0 < limit <= MAX_PAGE and 0 <= after <= MAX_INTEGER):
        raise InvalidDataError(f"a page has from 1 to {MAX_PAGE:,} entries, and starts after 0 or a version")


class Listings(Part):
    def names(self, prefix: str, after: str, limit: int, within: str = "") -> NamePage:
        check_page(limit)
        self.parts.require_agreement()
        with self.parts.catalog.reading() as db:
            found = list(versions.name_page(db, prefix, after, limit + 1, within))
            keeps = rules.keeps_of(db, found[:limit])
        return NamePage(found[:limit], found[limit - 1] if len(found) > limit else None, keeps)

    def census(self, within: str = "") -> census.Census:
        with self.parts.catalog.reading() as db:
            return census.take(db, within)

    def free_bytes(self) -> int | None:
        settings = self.parts.settings
        return None if settings.is_cluster else shutil.disk_usage(settings.data).free

    def versions(self, name: str, after: int, limit: int) -> VersionPage:
        check_page(limit, after)
        self.parts.require_agreement()
        ref = Ref(name)
        with self.parts.catalog.reading() as db:
            found = [self.parts.version(record) for record in versions.page(db, name, after, limit + 1)]
            if not found and not after:
                raise not_found(db, ref)
            keep = rules.keep_of(db, name)
        return VersionPage(found[:limit], found[limit - 1].version if len(found) > limit else None, keep)

    def delete(self, ref: Ref, everything: bool) -> list[int]:
        if everything == (ref.version is not None or ref.step is not None):
            raise InvalidDataError("say what to delete with exactly one of version, step and all")
        parts = self.parts
        parts.require_agreement()
        with parts.catalog.writing() as db:
            records = versions.matching(db, ref)
            if not records:
                raise not_found(db, ref)
            ids = [record.id for record in records]
            versions.move(db, ids, VersionState.DELETED, clock.now() + parts.settings.read_grace)
            rules.stir(db, ref.name, upset=True)
            # The name leaves the listings, where an unseen rule would lie in wait for its next user.
            cleared = rules.change(db, ref.name, None) if everything else []
        marks.leave(parts, deleted=ids, terms=cleared)
        prune(parts, ref.name)
        log.info("deleted", name=ref.name, versions=len(records), last=records[-1].number)
        return [record.number for record in records]
