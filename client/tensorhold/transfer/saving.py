"""A save to a store, alone or as one of several ranks."""

import contextlib
from contextlib import AbstractContextManager

from tensorhold.model.checksums import seal
from tensorhold.model.meetings import HeldPiece, Holding, Meetings, SaveTask, World
from tensorhold.model.source import Source
from tensorhold.model.versions import Draft, Version
from tensorhold.transfer.history import history_of
from tensorhold.transfer.meeting import Meeting
from tensorhold.transfer.packs import cut, plan_packs
from tensorhold.transfer.progress import NO_BAR, Bar
from tensorhold.transfer.snapshot import Snapshot
from tensorhold.transfer.upload import Attempt, hash_pieces, manifest_of, upload


class Save:
    """One rank's part in one save. Making it takes its turn among the name's saves, and sends nothing."""

    def __init__(
        self, service: Meetings, server: str, draft: Draft, world: World | None, patience: float, workers: int
    ) -> None:
        self._service = service
        self.draft = draft
        self.rank = world.rank if world and world.size > 1 else None
        """None for a save that no other rank takes part in."""
        self._workers = workers
        self._meeting: Meeting | None = None
        if world and world.size > 1:
            self._meeting = Meeting(
                service, history_of(server, draft.name, world).seat_for(draft, world), patience
            )

    @property
    def is_shared(self) -> bool:
        """Whether other ranks may complete this one's shards."""
        return self._meeting is not None

    def preparing(self) -> AbstractContextManager[None]:
        """A failure in here fails the other ranks too, who would otherwise wait for this one."""
        return self._meeting.failing_for_all() if self._meeting else contextlib.nullcontext()

    def commit(self, source: Source, bar: Bar = NO_BAR) -> Version:
        """Returns once the version is durable, which is when every rank has done its part."""
        if (meeting := self._meeting) is None:
            return upload(source, bar.sending(self._service, source), self.draft, self._workers)
        if source.on_device:
            # Every checksum is needed before any byte is sent, and the bytes should cross the bus once.
            with self.preparing():
                snapshot = Snapshot(source)
            try:
                return self.commit(snapshot.source(), bar)
            finally:
                snapshot.release()
        with self.preparing():
            manifest, pieces = manifest_of(source), cut(source)
            hash_pieces(source, plan_packs(source, pieces), self._workers)
            held = [HeldPiece(piece.tensor, piece.box, piece.digests) for piece in pieces]
            sealed = seal(Holding(manifest, held, list(source.shards), source.by_parameter))

        def take_part() -> Version:
            task = meeting.join(sealed, SaveTask)
            plans = [
                plan for group in task.groups for plan in plan_packs(source, [pieces[at] for at in group])
            ]
            service = bar.sending(self._service, sum(plan.layout.size for plan in plans))
            packs = Attempt(source, manifest, service, task.upload).put_all(plans, self._workers)
            return meeting.deliver([pack.index for pack in packs], Version)

        return meeting.attend(take_part)
