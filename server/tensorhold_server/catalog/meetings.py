"""Queries on meetings of ranks and their seats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from tensorhold.model.meetings import Stage
from tensorhold_server.catalog.schema import meeting_plans, meetings, seats


class Meeting(NamedTuple):
    id: str
    key: str
    name: str
    world_size: int
    stage: int
    joined: int
    delivered: int
    changed: float
    subject: str | None
    """The upload of a save, or the version of a load."""
    outcome: bytes | None
    searched: int = 0
    """How many rounds the search for a healthy version has had."""


class SeatRow(NamedTuple):
    nonce: str
    meeting: str
    rank: int
    stage: int


_m, _s = meetings.c, seats.c
_MEETINGS = select(*(_m[field] for field in Meeting._fields))
_SEATS = select(*(_s[field] for field in SeatRow._fields))
_BY_ID = _MEETINGS.where(_m.id == bindparam("id"))
_OPEN = _MEETINGS.where(
    _m.name == bindparam("name"), _m.stage.in_([Stage.GATHERING, Stage.WORKING, Stage.FAILING])
)
_BY_NONCE = _SEATS.where(_s.nonce == bindparam("nonce"))
_BY_RANK = _SEATS.where(_s.meeting == bindparam("meeting"), _s.rank == bindparam("rank"))
_MESSAGE = select(_s.message).where(_s.nonce == bindparam("nonce"))
_UPDATE = meetings.update().where(_m.id == bindparam("of"))
_UPDATE_SEAT = seats.update().where(_s.nonce == bindparam("of"))
_ADD_SEAT = seats.insert()


def by_id(db: Connection, meeting_id: str) -> Meeting:
    return Meeting(*db.execute(_BY_ID, {"id": meeting_id}).one())


def open_on(db: Connection, name: str) -> list[Meeting]:
    return [Meeting(*row) for row in db.execute(_OPEN, {"name": name})]


def in_stages(db: Connection, *stages: Stage) -> list[Meeting]:
    return [Meeting(*row) for row in db.execute(_MEETINGS.where(_m.stage.in_(stages)))]


def add(db: Connection, meeting: Meeting) -> None:
    db.execute(meetings.insert(), meeting._asdict())


def update(db: Connection, meeting: Meeting, **changes: Any) -> Meeting:
    db.execute(_UPDATE, {"of": meeting.id, **changes})
    return meeting._replace(**changes)


def seat(db: Connection, nonce: str) -> SeatRow | None:
    row = db.execute(_BY_NONCE, {"nonce": nonce}).first()
    return SeatRow(*row) if row else None


def seat_of_rank(db: Connection, meeting_id: str, rank: int) -> SeatRow | None:
    row = db.execute(_BY_RANK, {"meeting": meeting_id, "rank": rank}).first()
    return SeatRow(*row) if row else None


def all_seats(db: Connection, meeting_id: str) -> list[SeatRow]:
    return [SeatRow(*row) for row in db.execute(_SEATS.where(_s.meeting == meeting_id).order_by(_s.rank))]


def add_seat(db: Connection, row: SeatRow, message: bytes) -> None:
    db.execute(_ADD_SEAT, {**row._asdict(), "message": message})


def move_seat(db: Connection, nonce: str, stage: Stage, message: bytes) -> None:
    db.execute(_UPDATE_SEAT, {"of": nonce, "stage": stage, "message": message})


def message(db: Connection, nonce: str) -> bytes:
    """What the rank brought, then its task, then its delivery."""
    return db.scalar(_MESSAGE, {"nonce": nonce}) or b""


def set_plan(db: Connection, meeting_id: str, plan: bytes) -> None:
    db.execute(meeting_plans.delete().where(meeting_plans.c.meeting == meeting_id))
    db.execute(meeting_plans.insert(), {"meeting": meeting_id, "plan": plan})


def plan(db: Connection, meeting_id: str) -> bytes:
    return db.scalar(select(meeting_plans.c.plan).where(meeting_plans.c.meeting == meeting_id)) or b""


def drop_bulk(db: Connection, meeting_id: str) -> None:
    db.execute(meeting_plans.delete().where(meeting_plans.c.meeting == meeting_id))
    db.execute(seats.update().where(_s.meeting == meeting_id).values(message=b""))


def unchanged_since(db: Connection, moment: float, limit: int) -> Sequence[Meeting]:
    return [Meeting(*row) for row in db.execute(_MEETINGS.where(_m.changed < moment).limit(limit))]


def touch_all(db: Connection, now: float) -> None:
    db.execute(meetings.update().where(_m.stage != Stage.FAILING).values(changed=now))


def remove(db: Connection, meeting_id: str) -> None:
    drop_bulk(db, meeting_id)
    db.execute(seats.delete().where(_s.meeting == meeting_id))
    db.execute(meetings.delete().where(_m.id == meeting_id))
