"""Queries on what has been worked out from tensors, and on the versions to work on."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, bindparam, select

from tensorhold_server.catalog.schema import VersionState, analyses, blobs, versions

_KEPT = 128
_a, _v = analyses.c, versions.c
_MOMENTS = select(blobs.c.moments).where(blobs.c.key == bindparam("key"))
_NUMBERS = select(_v.number).where(_v.name == bindparam("name"), _v.state == VersionState.LIVE)

Moments = dict[str, tuple[bytes, bytes]]
"""For each dtype that a pack was read as: the numbers of some records in order, and a row for each."""


def moments(db: Connection, key: str) -> Moments:
    encoded = db.scalar(_MOMENTS, {"key": key})
    return msgspec.msgpack.decode(encoded, type=Moments) if encoded else {}


def set_moments(db: Connection, key: str, found: Moments) -> None:
    db.execute(blobs.update().where(blobs.c.key == key).values(moments=msgspec.msgpack.encode(found)))


def progress(db: Connection, analysis: str) -> tuple[int, bytes] | None:
    row = db.execute(select(_a.position, _a.totals).where(_a.id == analysis)).first()
    return (row.position, row.totals) if row else None


def advance(db: Connection, analysis: str, position: int, totals: bytes, now: float) -> None:
    """Keep this unless another server has come further, and drop the oldest analyses."""
    if (db.scalar(select(_a.position).where(_a.id == analysis)) or 0) < position:
        oldest = db.scalars(select(_a.id).order_by(_a.changed.desc()).offset(_KEPT - 1)).all()
        db.execute(analyses.delete().where(_a.id.in_([analysis, *oldest])))
        db.execute(analyses.insert().values(id=analysis, changed=now, position=position, totals=totals))


def version_numbers(db: Connection, name: str) -> Sequence[int]:
    return db.scalars(_NUMBERS.order_by(_v.number), {"name": name}).all()


def number_before(db: Connection, name: str, number: int) -> int | None:
    earlier = _NUMBERS.where(_v.number < number).order_by(_v.number.desc()).limit(1)
    found: int | None = db.scalar(earlier, {"name": name})
    return found
