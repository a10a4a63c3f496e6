"""The moves of a meeting, each inside a transaction that its caller holds."""

import msgspec
from sqlalchemy import Connection

from tensorhold.model.errors import ConflictError, DeadlineError
from tensorhold.model.meetings import FAILURE_NOTICE_SECONDS, Failure, Seat, Stage, Standing
from tensorhold.model.versions import fresh_id
from tensorhold_server.catalog import clock, holdings, meetings, uploads, versions
from tensorhold_server.catalog.meetings import Meeting, SeatRow

_encode = msgspec.msgpack.encode
_RANKS_SHOWN = 20
_LOAD = "a load"
_SUPERSEDED = _encode(Failure(ConflictError.code, "a newer process has taken this rank's place"))


def _purpose(seat: Seat) -> tuple[str, str]:
    """The name, and in words all else that ranks must share to be of one meeting."""
    if seat.draft:
        name, step = seat.draft.name, seat.draft.step
        what = f"save number {seat.count + 1} without a step" if step is None else f"a save of step {step}"
    else:
        assert seat.ref
        chosen = {
            field: value
            for field, value in msgspec.structs.asdict(seat.ref).items()
            if value not in (None, "") and value is not False
        }
        name, what = chosen.pop("name"), f"{_LOAD}{f' with {chosen}' * bool(chosen)}"
    return (
        name,
        f"{what} by {seat.world.size} ranks{f' of run {seat.world.launch!r}' * bool(seat.world.launch)}",
    )


def is_for_loading(meeting: Meeting) -> bool:
    return meeting.key.startswith(_LOAD)


def take_seat(db: Connection, seat: Seat, message: bytes) -> tuple[SeatRow, list[str]]:
    """Returns the seat, and the meetings that this has ended."""
    if row := meetings.seat(db, seat.nonce):
        return row, []
    (name, key), rank, ended = _purpose(seat), seat.world.rank, []
    meeting = next((found for found in meetings.open_on(db, name) if found.key == key), None)
    taken = meeting and meetings.seat_of_rank(db, meeting.id, rank)
    if meeting and meeting.stage == Stage.FAILING and (taken or _notice_is_over(meeting)):
        meetings.update(db, meeting, stage=Stage.FAILED)
        ended, meeting = [meeting.id], None
    elif meeting and taken:
        if seat.returning:
            raise msgspec.msgpack.decode(_SUPERSEDED, type=Failure).error()
        if end(db, meeting, Stage.DISCARDED, b"").stage == Stage.DISCARDED:
            meetings.move_seat(db, taken.nonce, Stage.FAILED, _SUPERSEDED)
        ended, meeting = [meeting.id], None
    if meeting is None:
        meeting = Meeting(
            fresh_id(), key, name, seat.world.size, Stage.GATHERING, 0, 0, clock.now(), None, None
        )
        meetings.add(db, meeting)
    row, joined = SeatRow(seat.nonce, meeting.id, rank, Stage.GATHERING), meeting.joined + 1
    meetings.add_seat(db, row, message if meeting.stage == Stage.GATHERING else b"")
    if meeting.stage == Stage.FAILING and joined == meeting.world_size:
        meetings.update(db, meeting, joined=joined, stage=Stage.FAILED)
        ended.append(meeting.id)
    else:
        # A dead job's meeting may be about to expire. A failing one counts its notice from that time.
        changed = meeting.changed if meeting.stage == Stage.FAILING else clock.now()
        meetings.update(db, meeting, joined=joined, changed=changed)
    return row, ended


def _notice_is_over(meeting: Meeting) -> bool:
    return clock.now() - meeting.changed > FAILURE_NOTICE_SECONDS


def end(db: Connection, meeting: Meeting, stage: Stage, outcome: bytes) -> Meeting:
    """End an open meeting, and its upload with it. If that has committed, the meeting is done after all."""
    if meeting.stage > Stage.WORKING:
        return meeting
    if record := versions.by_id(db, meeting.id):
        stage, outcome = Stage.DONE, outcome if stage == Stage.DONE else _encode(record.version)
    elif meeting.subject and uploads.remove(db, meeting.subject):
        holdings.release(db, meeting.subject)
    meetings.drop_bulk(db, meeting.id)
    return meetings.update(db, meeting, stage=stage, outcome=outcome, changed=clock.now())


def awaited(db: Connection, meeting: Meeting) -> tuple[bool, list[int]]:
    """Whether all ranks have arrived, and those that have yet to arrive, or else to finish."""
    rows = meetings.all_seats(db, meeting.id)
    absent = sorted(set(range(meeting.world_size)) - {row.rank for row in rows})
    return not absent, absent or [row.rank for row in rows if row.stage != Stage.DELIVERED]


def overdue(db: Connection, meeting: Meeting) -> Failure:
    """Who the meeting is waiting for, and where they may be instead."""
    arrived, late = awaited(db, meeting)
    ranks = ", ".join(map(str, late[:_RANKS_SHOWN])) + f" and {len(late) - _RANKS_SHOWN} more" * (
        len(late) > _RANKS_SHOWN
    )
    who = (
        f"rank{'s' * (len(late) > 1)} {ranks} to {'finish' if arrived else 'arrive'}"
        if late
        else "the server"
    )
    others = [
        f"{other.joined} at {other.key}"
        for other in meetings.open_on(db, meeting.name)
        if other.id != meeting.id
    ]
    elsewhere = f"; also waiting on this name: {'; '.join(others[:3])}" * bool(others and not arrived)
    return Failure(
        DeadlineError.code, f"timed out waiting for {who} in {meeting.key} on {meeting.name!r}{elsewhere}"
    )


def standing(db: Connection, row: SeatRow, meeting: Meeting) -> Standing:
    if row.stage == Stage.FAILED:
        return Standing(Stage.FAILED, message=_SUPERSEDED)
    if meeting.stage > Stage.WORKING:
        over = meeting.stage == Stage.FAILING and _notice_is_over(meeting)
        completed = meeting.id if meeting.delivered == meeting.world_size else ""
        return Standing(Stage.FAILED if over else Stage(meeting.stage), 0, meeting.outcome or b"", completed)
    progress = (
        meeting.joined + meeting.searched + meeting.delivered + holdings.count(db, meeting.subject or "")
    )
    return Standing(
        Stage(row.stage), progress, meetings.message(db, row.nonce) if row.stage == Stage.WORKING else b""
    )
