"""Counts of what the catalog holds under a token's prefix."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from tensorhold.model.access import covers
from tensorhold_server.catalog import uploads
from tensorhold_server.catalog.schema import Health, VersionState, versions
from tensorhold_server.catalog.versions import lies_within

_v = versions.c


class Census(NamedTuple):
    versions: dict[Health, int]
    nbytes: int
    last_commit: float
    """Of the versions that are left."""
    open_uploads: int


def take(db: Connection, within: str) -> Census:
    query = select(_v.health, func.count(), func.sum(_v.nbytes), func.max(_v.created)).group_by(_v.health)
    rows = db.execute(query.where(_v.state == VersionState.LIVE, lies_within(_v.name, within))).all()
    return Census(
        dict.fromkeys(Health, 0) | {Health(health): count for health, count, _, _ in rows},
        sum(int(nbytes) for _, _, nbytes, _ in rows),
        max((last for *_, last in rows), default=0),
        sum(covers(within, draft.name) for draft in uploads.drafts(db).values()),
    )


def of_name(db: Connection, name: str) -> tuple[int, int, int]:
    """How many versions it has, their bytes, and how many have NaN."""
    query = select(func.count(), func.sum(_v.nbytes), func.count().filter(_v.health == Health.NAN))
    count, nbytes, with_nan = db.execute(query.where(_v.state == VersionState.LIVE, _v.name == name)).one()
    return count, int(nbytes or 0), with_nan
