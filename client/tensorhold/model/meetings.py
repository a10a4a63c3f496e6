"""How ranks meet at the server, with no collectives, to save or load one version.

Each rank joins. When all are there, each gets its task, and delivers. That delivery also proves that the
rank is alive now, so a seat left by a dead job can never complete its restart's meeting.
"""

from enum import IntEnum
from typing import Protocol

import msgspec

from tensorhold.model.boxes import Box
from tensorhold.model.errors import BY_CODE, Error, InvalidDataError
from tensorhold.model.limits import MAX_WORLD_SIZE
from tensorhold.model.manifest import Manifest
from tensorhold.model.service import Service, Upload
from tensorhold.model.versions import Draft, Ref, whole_number

FAILURE_NOTICE_SECONDS = 5.0
"""For how long a rank that failed early stays to tell those who have not arrived."""


class World(msgspec.Struct):
    rank: int
    size: int
    launch: str = ""
    """What the launcher calls this start of the job, if that is known to be the same on every rank."""

    def __post_init__(self) -> None:
        rank, size = whole_number("rank", self.rank, 0), whole_number("world_size", self.size, 1)
        if rank is None or size is None or not rank < size <= MAX_WORLD_SIZE:
            raise InvalidDataError(
                f"give a rank below a world_size of at most {MAX_WORLD_SIZE:,}, not {rank} of {size}"
            )
        self.rank, self.size = rank, size


class Seat(msgspec.Struct):
    """One rank's place at a meeting. It has either a draft to save or a reference to load."""

    nonce: str
    world: World
    draft: Draft | None = None
    ref: Ref | None = None
    count: int = 0
    """For saves without a step, how many this rank has made of the name before."""
    returning: bool = False
    """Whether its last meeting was discarded. It then gives way to a newer process."""

    def __post_init__(self) -> None:
        if (self.draft is None) == (self.ref is None):
            raise InvalidDataError("a seat is for either a save or a load")


class Stage(IntEnum):
    GATHERING = 0
    WORKING = 1
    """All are there, and this rank has yet to deliver."""
    DELIVERED = 2
    DONE = 3
    DISCARDED = 4
    """A newer process took a seat. Those who are alive join afresh."""
    FAILING = 5
    """Failed, and still open so that ranks which arrive late learn of it."""
    FAILED = 6


class Failure(msgspec.Struct, frozen=True):
    code: str
    detail: str
    stays: bool = False
    """Whether the rank stays a moment, so that those who arrive meanwhile are of the same attempt."""

    def error(self) -> Error:
        return BY_CODE.get(self.code, Error)(self.detail)


class Standing(msgspec.Struct, frozen=True):
    stage: Stage
    progress: int = 0
    """It grows whenever any rank gets further."""
    message: bytes = b""
    """In MessagePack: the task while WORKING, the outcome when DONE, or a `Failure`."""
    completed: str = ""
    """The meeting's id, if it has ended with every rank's delivery."""


class HeldPiece(msgspec.Struct, array_like=True, gc=False):
    tensor: int
    box: Box | None
    digests: bytes


class Holding(msgspec.Struct):
    """What one rank has to save: a manifest without packs, and its pieces."""

    manifest: Manifest
    pieces: list[HeldPiece]
    sharded: list[int] = []
    """The tensors of which the rank has only some boxes, or none."""
    by_parameter: list[str] = []
    """As in `Source`."""


class SaveTask(msgspec.Struct):
    upload: Upload
    groups: list[list[int]]
    """Which of its pieces the rank is to send. Groups do not share packs. It delivers their indexes."""


class Meetings(Service, Protocol):
    """For a load the task is a finished `Search`, and each rank delivers the keys that it has no place for.
    The outcome is the keys that no rank has a place for. That of a save is the `Version`.
    """

    def join(self, seat: Seat, sealed_holding: bytes) -> Standing: ...

    def wait(self, nonce: str, stage: Stage) -> Standing:
        """A transport may hold back the answer for a moment while the stage is still this one."""

    def deliver(self, nonce: str, message: bytes) -> Standing: ...

    def leave(self, seat: Seat, failure: Failure | None) -> Standing:
        """Fail the meeting for all, unless it has ended. None means that this rank is tired of waiting."""
