"""The store at a glance: its names with their latest versions, the saves under way, and the disk."""

import itertools

import msgspec
from sqlalchemy import Connection

from tensorhold.model.access import covers
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.meetings import Stage
from tensorhold.model.versions import Ref, Version
from tensorhold_server.blobs import Disk
from tensorhold_server.catalog import census, holdings, meetings, uploads, versions
from tensorhold_server.catalog.meetings import Meeting
from tensorhold_server.store import seating
from tensorhold_server.store.listings import check_page
from tensorhold_server.store.parts import Part


class Summary(msgspec.Struct, frozen=True):
    name: str
    versions: int
    nbytes: int
    """The sum over its versions, which may share bytes."""
    with_nan: int
    latest: Version


class SummaryPage(msgspec.Struct, frozen=True):
    names: list[Summary]
    next: str | None


class Ranks(msgspec.Struct, frozen=True):
    world_size: int
    arrived: bool
    """Whether all are there, so that the awaited ones are those that have yet to finish."""
    awaited: list[tuple[int, int]]
    """The first and last rank of each run."""
    since: float


class OpenUpload(msgspec.Struct, frozen=True):
    name: str
    what: str
    nbytes: int | None
    """About how large it will be, once that is known."""
    packs: int
    """How many have arrived, are arriving or are reused."""
    ranks: Ranks | None


class StorageUse(msgspec.Struct, frozen=True):
    versions: int
    nbytes: int
    """The sum over the versions, which may share bytes."""
    disk: Disk | None
    """None for a bucket."""


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    groups = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda it: it[1] - it[0]))
    return [(run[0][1], run[-1][1]) for run in groups]


def _ranks(db: Connection, meeting: Meeting) -> Ranks:
    arrived, awaited = seating.awaited(db, meeting)
    return Ranks(meeting.world_size, arrived, _runs(awaited), meeting.changed)


class Overview(Part):
    def summaries(self, prefix: str, contains: str, after: str, limit: int, within: str = "") -> SummaryPage:
        check_page(limit)
        if not f"{prefix}{contains}{after}".isprintable():
            raise InvalidDataError("the search has a character that no name has")
        self.parts.require_agreement()
        with self.parts.catalog.reading(at_one_moment=True) as db:
            names = versions.name_page(db, prefix, after, limit + 1, within, contains)
            found = [
                Summary(name, *census.of_name(db, name), self.parts.version(latest))
                for name in names[:limit]
                if (latest := versions.find(db, Ref(name)))
            ]
        return SummaryPage(found, names[limit - 1] if len(names) > limit else None)

    def open_uploads(self, prefix: str, within: str = "") -> list[OpenUpload]:
        """The saves under way to names with this prefix. One that died stays until it expires."""

        def wanted(name: str) -> bool:
            return name.startswith(prefix) and covers(within, name)

        with self.parts.catalog.reading(at_one_moment=True) as db:
            drafts = {key: it for key, it in uploads.drafts(db).items() if wanted(it.name)}
            found = []
            for meeting in meetings.in_stages(db, Stage.GATHERING, Stage.WORKING):
                if wanted(meeting.name) and not seating.is_for_loading(meeting):
                    draft = drafts.pop(meeting.subject or "", None)
                    nbytes, packs = draft.nbytes if draft else None, holdings.count(db, meeting.subject or "")
                    found.append(OpenUpload(meeting.name, meeting.key, nbytes, packs, _ranks(db, meeting)))
            for key, draft in drafts.items():
                what = "a save" if draft.step is None else f"a save of step {draft.step}"
                found.append(
                    OpenUpload(draft.name, what, draft.nbytes or None, holdings.count(db, key), None)
                )
        return sorted(found, key=lambda it: (it.name, it.what))

    def storage_use(self) -> StorageUse:
        with self.parts.catalog.reading() as db:
            found = census.take(db, "")
        return StorageUse(sum(found.versions.values()), found.nbytes, self.parts.blobs.disk())
