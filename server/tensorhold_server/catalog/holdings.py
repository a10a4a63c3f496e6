"""Queries on blobs and who holds them. A blob is doomed in the transaction that drops its last hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, select

from tensorhold_server.catalog.schema import BlobState, VersionState, blobs, holds, versions


class Held(NamedTuple):
    state: int
    fingerprint: bytes | None
    verified: float | None


_ADD_BLOB = blobs.insert()
_ADD_HOLD = holds.insert()
_HELD = (
    select(blobs.c.key, blobs.c.state, blobs.c.fingerprint, blobs.c.verified)
    .join(holds, holds.c.key == blobs.c.key)
    .where(holds.c.holder == bindparam("holder"))
)
_COUNT = select(func.count()).where(holds.c.holder == bindparam("holder"))
_UPDATE = blobs.update().where(blobs.c.key == bindparam("of"), blobs.c.state != BlobState.DOOMED)
_DROP_HOLD = holds.delete().where(holds.c.holder == bindparam("holder"), holds.c.key == bindparam("of"))
_DOOM_IF_UNHELD = _UPDATE.where(~exists().where(holds.c.key == blobs.c.key)).values(state=BlobState.DOOMED)
_READABLE = (
    select(holds.c.holder, versions.c.durable)
    .join(versions, versions.c.holder == holds.c.holder)
    .where(versions.c.id == bindparam("id"), holds.c.key == bindparam("key"))
    .where(versions.c.state != VersionState.RELEASED)
)


def register(db: Connection, keys: Sequence[str]) -> None:
    """Announce blobs before they are written, so that a crash leaves none that nobody knows."""
    if keys:
        db.execute(_ADD_BLOB, [{"key": key, "state": BlobState.WRITING} for key in keys])


def hold(db: Connection, holder: str, keys: Iterable[str]) -> None:
    if rows := [{"holder": holder, "key": key} for key in keys]:
        db.execute(_ADD_HOLD, rows)


def held_by(db: Connection, holder: str) -> dict[str, Held]:
    return {key: Held(*rest) for key, *rest in db.execute(_HELD, {"holder": holder})}


def count(db: Connection, holder: str) -> int:
    return db.scalar(_COUNT, {"holder": holder}) or 0


def mark_stored(db: Connection, fingerprints: Mapping[str, bytes | None], verified: float | None) -> None:
    values = {"state": BlobState.STORED, "verified": verified}
    db.execute(_UPDATE, [{"of": key, "fingerprint": found, **values} for key, found in fingerprints.items()])


def set_verified(db: Connection, key: str, verified: float | None) -> None:
    db.execute(_UPDATE, {"of": key, "verified": verified})


def release(db: Connection, holder: str, keys: Iterable[str] | None = None) -> None:
    """Drop some of a holder's holds, or all."""
    keys = list(held_by(db, holder) if keys is None else keys)
    if keys:
        db.execute(_DROP_HOLD, [{"holder": holder, "of": key} for key in keys])
        db.execute(_DOOM_IF_UNHELD, [{"of": key} for key in keys])


def holder_if_readable(db: Connection, version_id: str, key: str) -> tuple[str, int] | None:
    """The holder of a version that has this blob, and whether the version is durable."""
    row = db.execute(_READABLE, {"id": version_id, "key": key}).first()
    return (row.holder, row.durable) if row else None


def all_keys(db: Connection) -> set[str]:
    return set(db.scalars(select(blobs.c.key)))


def doomed(db: Connection, limit: int) -> dict[str, bool]:
    """Their keys, and whether each is known to have been written."""
    query = select(blobs.c.key, blobs.c.verified).where(blobs.c.state == BlobState.DOOMED)
    return {key: verified is not None for key, verified in db.execute(query.limit(limit))}


def forget(db: Connection, keys: Sequence[str]) -> None:
    db.execute(blobs.delete().where(blobs.c.key.in_(keys)))
