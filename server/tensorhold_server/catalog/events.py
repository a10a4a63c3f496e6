"""Queries on the log of commits. Its ids have no gaps, and are in the order of the commits."""

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from tensorhold_server.catalog.schema import events
from tensorhold_server.catalog.versions import Record, lies_within, starts_with

KEPT = 100_000

_e = events.c
_ADD = events.insert()
_FIRST, _LAST = select(func.min(_e.id)), select(func.max(_e.id))
_TRIM = events.delete().where(_e.id <= bindparam("up_to"))
_decode = msgspec.msgpack.Decoder(Record).decode


def last_id(db: Connection) -> int:
    return db.scalar(_LAST) or 0


def forgotten_up_to(db: Connection) -> int:
    return (db.scalar(_FIRST) or 1) - 1


def add(db: Connection, record: Record) -> None:
    event_id, encoded = last_id(db) + 1, msgspec.msgpack.encode(record)
    db.execute(_ADD, {"id": event_id, "name": record.name, "number": record.number, "record": encoded})
    if event_id > KEPT:
        db.execute(_TRIM, {"up_to": event_id - KEPT})


def start_at(db: Connection, event_id: int) -> None:
    """Begin an empty log here, with an entry of no name."""
    db.execute(_ADD, {"id": event_id, "name": "", "number": 0, "record": b""})


def of_name(db: Connection, name: str, after: int, limit: int) -> list[Record]:
    query = select(_e.record).where(_e.name == name, _e.number > after).order_by(_e.number).limit(limit)
    return [_decode(record) for record in db.scalars(query)]


def of_prefix(db: Connection, prefix: str, after: int, limit: int, within: str) -> list[tuple[int, Record]]:
    query = select(_e.id, _e.record).where(_e.id > after, _e.number > 0, starts_with(_e.name, prefix))
    query = query.where(lies_within(_e.name, within))
    return [(at, _decode(record)) for at, record in db.execute(query.order_by(_e.id).limit(limit))]
