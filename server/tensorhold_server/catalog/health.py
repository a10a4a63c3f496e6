"""Queries on what the scan has found, in versions and in packs."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, select

from tensorhold_server.catalog import holdings, rules
from tensorhold_server.catalog.schema import Health, VersionState, blobs, holds, versions
from tensorhold_server.catalog.versions import Record

_v = versions.c


def set_verdict(db: Connection, record: Record, health: Health, keys: Sequence[str]) -> None:
    before = db.scalar(select(_v.health).where(_v.id == record.id))
    encoded = msgspec.msgpack.encode(keys) if keys else None
    db.execute(versions.update().where(_v.id == record.id).values(health=health, faulty_keys=encoded))
    rules.stir(db, record.name, upset=before != Health.UNSCANNED)


def findings(db: Connection, key: str) -> dict[str, bytes]:
    encoded = db.scalar(select(blobs.c.findings).where(blobs.c.key == key))
    return msgspec.msgpack.decode(encoded, type=dict[str, bytes]) if encoded else {}


def set_findings(db: Connection, key: str, found: dict[str, bytes]) -> None:
    db.execute(blobs.update().where(blobs.c.key == key).values(findings=msgspec.msgpack.encode(found)))


def suspect(db: Connection, key: str) -> None:
    """A pack may be damaged. It is verified before any reuse, and its healthy versions are scanned again."""
    holdings.set_verified(db, key, None)
    set_findings(db, key, {})
    users = _v.holder.in_(select(holds.c.holder).where(holds.c.key == key))
    trusted = (users, _v.health == Health.HEALTHY, _v.state == VersionState.LIVE)
    for name in db.scalars(select(_v.name).where(*trusted).distinct()).all():
        rules.stir(db, name, upset=True)
    db.execute(versions.update().where(*trusted).values(health=Health.UNSCANNED))
