"""Queries on leases, which users know as holds on versions. The table `holds` is about blobs."""

from collections.abc import Callable
from datetime import UTC, datetime

import msgspec
from sqlalchemy import Connection, bindparam, select

from tensorhold.model.limits import MAX_INTEGER
from tensorhold.model.watching import Hold
from tensorhold_server.catalog.schema import leases


class Lease(msgspec.Struct, frozen=True, tag="hold"):
    id: str
    name: str
    number: int
    onward: int
    """1 for a watcher's lease, which covers all later versions too."""
    until: float

    @property
    def hold(self) -> Hold:
        return Hold(self.id, self.name, self.number, datetime.fromtimestamp(self.until, UTC))


_l = leases.c
_LEASES = select(*(_l[field] for field in Lease.__struct_fields__))
_OF_NAME = select(_l.number, _l.onward).where(_l.name == bindparam("name"), _l.until > bindparam("now"))


def put(db: Connection, lease: Lease) -> None:
    remove(db, lease.name, lease.id)
    db.execute(leases.insert(), msgspec.structs.asdict(lease))


def remove(db: Connection, name: str, lease_id: str) -> None:
    db.execute(leases.delete().where(_l.id == lease_id, _l.name == name))


def by_id(db: Connection, lease_id: str) -> Lease | None:
    row = db.execute(_LEASES.where(_l.id == lease_id)).first()
    return Lease(*row) if row else None


def single(db: Connection) -> list[Lease]:
    return [Lease(*row) for row in db.execute(_LEASES.where(_l.onward == 0))]


def due(db: Connection, now: float, limit: int) -> list[Lease]:
    return [Lease(*row) for row in db.execute(_LEASES.where(_l.until <= now).limit(limit))]


def covering(db: Connection, name: str, now: float) -> Callable[[int], bool]:
    """Whether the name's version with a number is held."""
    rows = db.execute(_OF_NAME, {"name": name, "now": now}).all()
    numbers = {number for number, _ in rows}
    first = min((number for number, onward in rows if onward), default=MAX_INTEGER)
    return lambda number: number >= first or number in numbers
