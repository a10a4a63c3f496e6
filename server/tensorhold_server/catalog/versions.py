"""Queries on names and versions. Statements on the path of a save or load are built once."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, and_, bindparam, exists, func, or_, select, true

from tensorhold.model.places import DISK, LOST
from tensorhold.model.versions import Metrics, Ref, Version
from tensorhold_server.catalog.schema import Health, VersionState, names, versions


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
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
    health: int = 0
    faulty_keys: bytes | None = None
    place: str | None = None
    """Where in memory it belongs."""
    durable: int = 1

    @property
    def as_committed(self) -> "Record":
        return msgspec.structs.replace(
            self, health=0, faulty_keys=None, place=None if self.durable else self.place
        )

    @property
    def version(self) -> Version:
        """As it is without a copy in memory."""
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
            DISK if self.durable else LOST,
            cast(Any, Health(self.health).name.lower()),
            msgspec.msgpack.decode(self.faulty_keys, type=tuple[str, ...]) if self.faulty_keys else (),
            bool(self.durable),
        )


class Kind(Enum):
    """Versions of one kind never displace those of another."""

    STEPPED = auto()
    STEPLESS = auto()
    MEMORY_ONLY = auto()

    @staticmethod
    def of(record: Record) -> "Kind":
        return (
            Kind.MEMORY_ONLY if not record.durable else Kind.STEPLESS if record.step is None else Kind.STEPPED
        )


class Entry(NamedTuple):
    """What retention needs to know of a version."""

    id: str
    number: int
    step: Any
    health: int
    metrics: bytes


_v = versions.c
_RECORDS = select(*(_v[field] for field in Record.__struct_fields__))
_LIVE = _RECORDS.where(_v.name == bindparam("name"), _v.state == VersionState.LIVE)
_NEWEST = _LIVE.order_by(_v.number.desc())
_BY_ID = _RECORDS.where(_v.id == bindparam("id"))
_READABLE = _BY_ID.where(_v.name == bindparam("name"), _v.state != VersionState.RELEASED)
_BY_NUMBER = _LIVE.where(_v.number == bindparam("number"))
_LATEST = _NEWEST.limit(1)
_LATEST_OF_STEP = _NEWEST.where(_v.step == bindparam("step")).limit(1)
_ENTRIES = _NEWEST.with_only_columns(*(_v[field] for field in Entry._fields))
# They all have a place. Ordered by the bare number, they would be looked for among all the name's.
_MEMORY_ONLY = _LIVE.where(_v.place > "", _v.durable == 0).order_by(-_v.number)
_OF_KIND = {
    Kind.STEPPED: _ENTRIES.where(_v.durable == 1, _v.step.is_not(None)),
    Kind.STEPLESS: _ENTRIES.where(_v.durable == 1, _v.step.is_(None)),
    Kind.MEMORY_ONLY: _MEMORY_ONLY.with_only_columns(*_ENTRIES.selected_columns),
}
_LATEST_ALIKE = {True: _NEWEST.where(_v.durable == 1).limit(1), False: _MEMORY_ONLY.limit(1)}
# The order makes SQLite take the index of placed versions, and not read every live one.
_PLACED = _RECORDS.where(_v.place > "", _v.state == VersionState.LIVE).order_by(_v.name)
_PLACED_OF_NAME = _PLACED.where(_v.name == bindparam("name"))
_UNSCANNED = _RECORDS.where(_v.health == Health.UNSCANNED, _v.state == VersionState.LIVE)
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


def latest_alike(db: Connection, name: str, *, durable: bool) -> Record | None:
    return _record(db.execute(_LATEST_ALIKE[durable], {"name": name}).first())


def placed(db: Connection, name: str | None = None) -> list[Record]:
    """The live versions that belong in memory, of one name or of all."""
    return [Record(*row) for row in db.execute(_PLACED if name is None else _PLACED_OF_NAME, {"name": name})]


def set_place(db: Connection, ids: Iterable[str], place: str | None) -> None:
    if rows := [{"of": version_id, "place": place} for version_id in ids]:
        db.execute(_MOVE, rows)


def is_live(db: Connection, version_id: str) -> bool:
    return bool(db.scalar(select(_v.state).where(_v.id == version_id)) == VersionState.LIVE)


def _matching(ref: Ref) -> Select[*tuple[Any, ...]]:
    query = _LIVE if ref.version is None else _LIVE.where(_v.number == ref.version)
    return query if ref.step is None else query.where(_v.step == ref.step)


def matching(db: Connection, ref: Ref) -> list[Record]:
    """The live versions with the reference's number or step, or all of its name."""
    return [Record(*row) for row in db.execute(_matching(ref).order_by(_v.number), {"name": ref.name})]


def newest_without_nan(db: Connection, ref: Ref, but: Sequence[int]) -> Record | None:
    query = _matching(ref).where(_v.health != Health.NAN, _v.number.not_in(but))
    return _record(db.execute(query.order_by(_v.number.desc()).limit(1), {"name": ref.name}).first())


def unhealthy(db: Connection, ref: Ref, after: int, limit: int) -> list[Record]:
    query = _matching(ref).where(_v.health >= Health.NAN, _v.number > after).order_by(_v.number.desc())
    return [Record(*row) for row in db.execute(query.limit(limit), {"name": ref.name})]


def oldest_unscanned(db: Connection) -> Record | None:
    return _record(db.execute(_UNSCANNED.order_by(_v.created).limit(1)).first())


def is_unscanned(db: Connection, version_id: str) -> bool:
    return db.execute(_UNSCANNED.where(_v.id == version_id)).first() is not None


def in_any_state(db: Connection, name: str, after: int, limit: int) -> list[Record]:
    query = _RECORDS.where(_v.name == name, _v.state.in_(list(VersionState)), _v.number > after)
    return [Record(*row) for row in db.execute(query.order_by(_v.number).limit(limit))]


def page(db: Connection, name: str, after: int, limit: int) -> list[Record]:
    query = _LIVE.where(_v.number > after).order_by(_v.number).limit(limit)
    return [Record(*row) for row in db.execute(query, {"name": name})]


def all_live(db: Connection) -> list[Record]:
    query = _RECORDS.where(_v.state == VersionState.LIVE).order_by(_v.name, _v.number)
    return [Record(*row) for row in db.execute(query)]


def states(db: Connection) -> dict[str, int]:
    return dict(db.execute(select(_v.id, _v.state)).all())


def starts_with(name: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    # A range, since LIKE would ignore case and treat % and _ in the prefix as wildcards.
    return and_(name >= prefix, name < f"{prefix}\U0010ffff")


def lies_within(name: ColumnElement[str], scope: str) -> ColumnElement[bool]:
    """As `covers`, for a token's prefix. The first range lets an index skip all other names."""
    if not scope:
        return true()
    return and_(starts_with(name, scope), or_(name == scope, starts_with(name, f"{scope}/")))


def name_page(
    db: Connection, prefix: str, after: str, limit: int, within: str, contains: str = ""
) -> Sequence[str]:
    name = names.c.name
    in_use = exists().where(_v.name == name, _v.state == VersionState.LIVE)
    query = select(name).where(name > after, starts_with(name, prefix), lies_within(name, within), in_use)
    if contains:
        query = query.where(name.icontains(contains, autoescape=True))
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


def entries(db: Connection, name: str, kind: Kind) -> list[Entry]:
    """A name's live versions of one kind, newest first."""
    return [Entry(*row) for row in db.execute(_OF_KIND[kind], {"name": name})]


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
