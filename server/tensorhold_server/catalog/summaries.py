"""Queries that add up live versions."""

from sqlalchemy import Connection, bindparam, func, select

from tensorhold_server.catalog.schema import Health, VersionState, versions

_v = versions.c
_TOTALS = select(func.count(), func.coalesce(func.sum(_v.nbytes), 0)).where(_v.state == VersionState.LIVE)
_OF_NAME = _TOTALS.add_columns(func.count().filter(_v.health == Health.NAN)).where(_v.name == bindparam("name"))


def of_name(db: Connection, name: str) -> tuple[int, int, int]:
    """How many versions, their bytes, and how many have NaN."""
    count, nbytes, with_nan = db.execute(_OF_NAME, {"name": name}).one()
    return count, int(nbytes), with_nan  # PostgreSQL's sum is a decimal


def of_durable(db: Connection) -> tuple[int, int]:
    """How many versions, and their bytes."""
    count, nbytes = db.execute(_TOTALS.where(_v.durable == 1)).one()
    return count, int(nbytes)
