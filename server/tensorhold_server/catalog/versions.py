"""Queries on names and versions. Statements on the path of a save or load are built once."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, exists, func, select

from tensorhold.model.versions import Metrics, Ref, Version
from tensorhold_server.catalog.schema import VersionState, names, versions


class Record(msgspec.Struct, frozen=True):
    """A committed version: its row in the catalog, and its mark in storage."""

    id: str
    name: str
    number: int
    step: int | None
    metrics: bytes
    created: float
    nbytes: int
    tensor_count: int
    manifest: str
    """The key of a blob."""
    holder: str

    @property
    def version(self) -> Version:
        metrics = msgspec.msgpack.decode(self.metrics, type=Metrics)
        created = datetime.fromtimestamp(self.created, UTC)
        return Version(
            self.name,
            self.number,
            self.id,
            self.step,
            metrics,
            created,
            self.nbytes,
            self.tensor_count,
            "disk",
        )


_v = versions.c
_RECORDS = select(*(_v[field] for field in Record.__struct_fields__))
_LIVE = _RECORDS.where(_v.name == bindparam("name"), _v.state == VersionState.LIVE)
_NEWEST = _LIVE.order_by(_v.number.desc())
_BY_ID = _RECORDS.where(_v.id == bindparam("id"))
_READABLE = _BY_ID.where(_v.name == bindparam("name"), _v.state != VersionState.RELEASED)
_BY_NUMBER = _LIVE.where(_v.number == bindparam("number"))
_LATEST = _NEWEST.limit(1)
_LATEST_OF_STEP = _NEWEST.where(_v.step == bindparam("step")).limit(1)
_STEPLESS = _NEWEST.with_only_columns(_v.id).where(_v.step.is_(None))
_LAST_NUMBER = select(names.c.last_number).where(names.c.name == bindparam("name"))
_SET_LAST_NUMBER = names.update().where(names.c.name == bindparam("of"))
_ADD_NAME = names.insert()
_ADD = versions.insert()
_MOVE = versions.update().where(_v.id == bindparam("of"))


def _record(row: Sequence[Any] | None) -> Record | None:
    return None if row is None else Record(*row)


def by_id(db: Connection, version_id: str) -> Record | None:
    """A version in any state."""
    return _record(db.execute(_BY_ID, {"id": version_id}).first())


def find(db: Connection, ref: Ref) -> Record | None:
    if ref.id:
        return _record(db.execute(_READABLE, {"id": ref.id, "name": ref.name}).first())
    query = _BY_NUMBER if ref.version is not None else _LATEST if ref.step is None else _LATEST_OF_STEP
    return _record(db.execute(query, {"name": ref.name, "number": ref.version, "step": ref.step}).first())


def matching(db: Connection, ref: Ref) -> list[Record]:
    """The live versions with the reference's number or step, or all of its name."""
    query = _LIVE if ref.version is None else _LIVE.where(_v.number == ref.version)
    query = query if ref.step is None else query.where(_v.step == ref.step)
    return [Record(*row) for row in db.execute(query.order_by(_v.number), {"name": ref.name})]


def page(db: Connection, name: str, after: int, limit: int) -> list[Record]:
    query = _LIVE.where(_v.number > after).order_by(_v.number).limit(limit)
    return [Record(*row) for row in db.execute(query, {"name": name})]


def all_live(db: Connection) -> list[Record]:
    query = _RECORDS.where(_v.state == VersionState.LIVE).order_by(_v.name, _v.number)
    return [Record(*row) for row in db.execute(query)]


def states(db: Connection) -> dict[str, int]:
    return dict(db.execute(select(_v.id, _v.state)).all())


def name_page(db: Connection, prefix: str, after: str, limit: int) -> Sequence[str]:
    name = names.c.name
    in_use = exists().where(_v.name == name, _v.state == VersionState.LIVE)
    # A range, since LIKE would ignore case and treat % and _ in the prefix as wildcards.
    query = select(name).where(name > after, name >= prefix, name < f"{prefix}\U0010ffff", in_use)
    return db.scalars(query.order_by(name).limit(limit)).all()


def last_number(db: Connection, name: str) -> int:
    return db.scalar(_LAST_NUMBER, {"name": name}) or 0


def is_only_match_ever(db: Connection, ref: Ref) -> bool:
    saved = last_number(db, ref.name)
    if ref.step is None:
        return saved == 1
    counts = select(func.count(), func.count().filter(_v.step == ref.step)).where(_v.name == ref.name)
    # A version that has been forgotten may have had the step too.
    return tuple(db.execute(counts).one()) == (saved, 1)


def add(db: Connection, record: Record) -> None:
    """Add a live version, whose number is above all that its name has had."""
    if not db.execute(_SET_LAST_NUMBER, {"of": record.name, "last_number": record.number}).rowcount:
        db.execute(_ADD_NAME, {"name": record.name, "last_number": record.number})
    db.execute(_ADD, {**msgspec.structs.asdict(record), "state": VersionState.LIVE})


def stepless(db: Connection, name: str) -> Sequence[str]:
    """The ids of a name's live versions that have no step, newest first."""
    return db.scalars(_STEPLESS, {"name": name}).all()


def move(db: Connection, ids: Iterable[str], state: VersionState, expires: float) -> None:
    if rows := [{"of": version_id, "state": state, "expires": expires} for version_id in ids]:
        db.execute(_MOVE, rows)


def due(db: Connection, state: VersionState, now: float, limit: int) -> list[Record]:
    query = _RECORDS.where(_v.state == state, _v.expires < now)
    if state == VersionState.RELEASED:
        # The marks of a name's last version are what tells a rebuild which numbers are used up.
        query = query.where(
            _v.number < select(names.c.last_number).where(names.c.name == _v.name).scalar_subquery()
        )
    return [Record(*row) for row in db.execute(query.limit(limit))]


def forget(db: Connection, ids: Sequence[str]) -> None:
    db.execute(versions.delete().where(_v.id.in_(ids)))


def extend_grace(db: Connection, until: float) -> None:
    db.execute(versions.update().where(_v.state == VersionState.DELETED).values(expires=until))
