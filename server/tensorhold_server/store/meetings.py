"""Distributed saves and loads: `Meetings` on the store."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import msgspec
from sqlalchemy import Connection

from tensorhold.model.checksums import decoded, seal_uncopied
from tensorhold.model.errors import ConflictError, DeadlineError, Error, InvalidDataError, UnavailableError
from tensorhold.model.held import pieces_in
from tensorhold.model.manifest import PackIndex
from tensorhold.model.meetings import Failure, SaveTask, Seat, Stage, Standing
from tensorhold.model.service import Search, Upload
from tensorhold.model.versions import Draft, Ref
from tensorhold_server.catalog import clock, meetings, versions
from tensorhold_server.catalog.meetings import Meeting, SeatRow
from tensorhold_server.store import seating
from tensorhold_server.store.assembly import Plan, assemble, gather, share_out
from tensorhold_server.store.reads import Reads
from tensorhold_server.store.uploads import Uploads

_encode = msgspec.msgpack.encode


def _decode(message: bytes, kind: Any) -> Any:
    return decoded(message, kind, "a rank's message")


def _seated(db: Connection, nonce: str) -> tuple[SeatRow, Meeting]:
    if (row := meetings.seat(db, nonce)) is None:
        raise ConflictError("the meeting of the ranks has expired")
    return row, meetings.by_id(db, row.meeting)


def _joint(drafts: list[Draft], version_id: str) -> Draft:
    metrics = {name: value for draft in reversed(drafts) for name, value in draft.metrics.items()}
    keeps = {draft.keep for draft in drafts if draft.keep}
    if len(keeps) > 1:
        raise InvalidDataError(f"the ranks give different rules: {', '.join(sorted(map(repr, keeps))[:3])}")
    if len(places := {f"place={draft.place!r}, durable={draft.durable}" for draft in drafts}) > 1:
        raise InvalidDataError(f"the ranks give different places: {'; '.join(sorted(places)[:3])}")
    return msgspec.structs.replace(drafts[0], id=version_id, metrics=metrics, keep=next(iter(keeps), None))


class RankMeetings(Uploads, Reads):
    def join(self, seat: Seat, sealed_holding: bytes) -> Standing:
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            _, ended = seating.take_seat(db, seat, _encode((seat, sealed_holding)))
        return self._after(seat.nonce, *ended)

    def meeting_of(self, nonce: str) -> str:
        """The topic on which a change of this seat's stage is signalled."""
        with self.parts.catalog.reading() as db:
            return _seated(db, nonce)[0].meeting

    def wait(self, nonce: str, stage: Stage) -> Standing:
        return self._after(nonce)

    def deliver(self, nonce: str, message: bytes) -> Standing:
        with self.parts.catalog.writing() as db:
            row, meeting = _seated(db, nonce)
            if row.stage == meeting.stage == Stage.WORKING:
                meetings.move_seat(db, nonce, Stage.DELIVERED, message)
                meetings.update(db, meeting, delivered=meeting.delivered + 1)
        return self._after(nonce)

    def leave(self, seat: Seat, failure: Failure | None) -> Standing:
        self.parts.require_agreement()
        with self.parts.catalog.writing() as db:
            row, ended = seating.take_seat(db, seat, b"")
            meeting = meetings.by_id(db, row.meeting)
            stage = (
                Stage.FAILING
                if failure and failure.stays and meeting.joined < meeting.world_size
                else Stage.FAILED
            )
            seating.end(db, meeting, stage, _encode(failure or seating.overdue(db, meeting)))
        self.parts.garbage_waiting.set()
        return self._after(seat.nonce, meeting.id, *ended)

    def _after(self, nonce: str, *changed: str) -> Standing:
        """Whoever finds a meeting ready moves it on, so that a restart of the server strands none."""
        parts = self.parts
        for meeting_id in changed:
            parts.signals.notify(meeting_id)
        with parts.catalog.reading() as db:
            row, meeting = _seated(db, nonce)
        done = {Stage.GATHERING: meeting.joined, Stage.WORKING: meeting.delivered}.get(Stage(meeting.stage))
        with parts.activity.on(meeting.id, meeting.subject or meeting.id):
            if done == meeting.world_size:
                with parts.activity.alone_among_servers(f"meeting {meeting.id}") as alone:
                    if alone:
                        self._advance(meeting)
            with parts.catalog.reading(at_one_moment=True) as db:
                return seating.standing(db, *_seated(db, row.nonce))

    def _advance(self, meeting: Meeting) -> None:
        with self.parts.catalog.reading(at_one_moment=True) as db:
            if meetings.by_id(db, meeting.id).stage != meeting.stage:
                return
            rows = meetings.all_seats(db, meeting.id)
        try:
            if meeting.stage == Stage.GATHERING:
                self._hand_out(meeting, rows)
            elif meeting.outcome:
                self._end(meeting, Stage.FAILED, msgspec.Raw(meeting.outcome))
            else:
                self._end(meeting, Stage.DONE, self._conclude(meeting, rows))
        except (UnavailableError, DeadlineError):
            raise
        except Error as error:
            failure = Failure(error.code, str(error))
            if meeting.stage == Stage.GATHERING:
                # A dead job's seat may be the cause, so every rank must answer before any is told.
                self._start_work(meeting, rows, [_encode(None)] * len(rows), b"", outcome=_encode(failure))
            else:
                self._end(meeting, Stage.FAILED, failure)
        self.parts.signals.notify(meeting.id)

    def _end(self, meeting: Meeting, stage: Stage, outcome: object) -> None:
        with self.parts.catalog.writing() as db:
            seating.end(db, meetings.by_id(db, meeting.id), stage, _encode(outcome))
        self.close(meeting.id)

    def _messages(self, rows: Iterable[SeatRow], kind: Any) -> Iterator[Any]:
        """One at a time. If the meeting ends meanwhile they are malformed, which then changes nothing."""
        for row in rows:
            with self.parts.catalog.reading() as db:
                message = meetings.message(db, row.nonce)
            yield _decode(message, kind)

    def _plan(self, meeting: Meeting, kind: Any) -> Any:
        with self.parts.catalog.reading() as db:
            plan = meetings.plan(db, meeting.id)
        return _decode(plan, kind) if plan else None

    def _hand_out(self, meeting: Meeting, rows: list[SeatRow]) -> None:
        seats = [seat for seat, _ in self._messages(rows, tuple[Seat, bytes])]
        first, upload = seats[0], None
        if first.ref:
            if (search := self._choose(meeting, first.ref)).found is None:
                return
            subject, plan, tasks = search.found.id, b"", [_encode(search)] * len(rows)
            self._lease_for(meeting, subject)
        else:
            merged, held = gather(sealed for _, sealed in self._messages(rows, tuple[Seat, bytes]))
            draft = _joint([seat.draft for seat in seats if seat.draft], meeting.id)
            upload = self.begin(draft.sized(merged.manifest.nbytes, len(merged.manifest.tensors)))
            reuse = self.offer(upload, [piece.digests for piece in pieces_in(merged.pieces)])
            tasks = [_encode(SaveTask(upload, groups)) for groups in share_out(held, merged, reuse)]
            subject, plan = upload.id, _encode(Plan(merged, reuse.packs))
            del merged, held, reuse  # the catalog is about to copy the plan
        if not self._start_work(meeting, rows, tasks, plan, subject=subject) and upload:
            self.abort(upload)

    def _lease_for(self, meeting: Meeting, version_id: str) -> None:
        """A version in memory only must stay until every rank has opened it."""
        with self.parts.catalog.reading() as db:
            if record := versions.by_id(db, version_id):
                self.parts.memory.lease(record.holder, meeting.id)

    def _choose(self, meeting: Meeting, ref: Ref) -> Search:
        """An unfinished search is kept as the meeting's plan, and the next rank that asks carries it on."""
        if not ref.healthy:
            return Search(found=self.open(ref, False).version)
        search = self.search(ref, self._plan(meeting, Search) or Search())
        if search.found is None:
            with self.parts.catalog.writing() as db:
                if (meeting := meetings.by_id(db, meeting.id)).stage == Stage.GATHERING:
                    meetings.set_plan(db, meeting.id, _encode(search))
                    meetings.update(db, meeting, searched=meeting.searched + 1)
        return search

    def _start_work(
        self, meeting: Meeting, rows: list[SeatRow], tasks: list[bytes], plan: bytes, **changes: Any
    ) -> bool:
        with self.parts.catalog.writing() as db:
            if meetings.by_id(db, meeting.id).stage != Stage.GATHERING:
                return False
            meetings.update(db, meeting, stage=Stage.WORKING, changed=clock.now(), **changes)
            meetings.set_plan(db, meeting.id, plan)
            for row, task in zip(rows, tasks, strict=True):
                meetings.move_seat(db, row.nonce, Stage.WORKING, task)
        return True

    def _conclude(self, meeting: Meeting, rows: list[SeatRow]) -> object:
        if (plan := self._plan(meeting, Plan)) is None:
            first, *others = self._messages(rows, list[str])
            spare = set(first).intersection(*others)
            return [key for key in first if key in spare]
        indexes = (index for delivery in self._messages(rows, list[PackIndex]) for index in delivery)
        manifest = assemble(plan, indexes)
        del plan  # of a million pieces, each of these takes the room that the next one needs
        sealed = seal_uncopied(manifest)
        del manifest
        return self.finish(Upload(meeting.subject or "", meeting.id), cast(bytes, sealed))
