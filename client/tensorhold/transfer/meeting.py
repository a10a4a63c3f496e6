"""One rank's side of a meeting."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import msgspec

from tensorhold.model.errors import ConflictError, Error
from tensorhold.model.meetings import Failure, Meetings, Seat, Stage, Standing
from tensorhold.model.versions import fresh_id

T = TypeVar("T")


class _Discarded(Exception):
    pass


class Meeting:
    """`patience` is for how many seconds to wait while no rank gets any further."""

    def __init__(self, service: Meetings, seat: Seat, patience: float) -> None:
        self._service = service
        self._seat = seat
        self._patience = patience
        self._ended = False
        self.completed = ""
        """The meeting's id, once every rank has seen it through."""

    def attend(self, take_part: Callable[[], T]) -> T:
        """Run `take_part` until a meeting ends. Should it fail first, the other ranks fail too."""
        while True:
            try:
                with self.failing_for_all():
                    return take_part()
            except _Discarded:
                self._seat = msgspec.structs.replace(self._seat, nonce=fresh_id(), returning=True)
                self._ended = False

    def join(self, sealed_holding: bytes, kind: type[T]) -> T:
        """Wait for all ranks, and return this one's task."""
        task: T | None = self._await(
            self._service.join(self._seat, sealed_holding), Stage.WORKING, kind | None
        )
        # No task means that the meeting will fail, once it is sure that a dead job's seat was not the cause.
        return self.deliver(None, kind) if task is None else task

    def deliver(self, message: object, kind: type[T]) -> T:
        """Wait for all ranks to deliver, and return the outcome."""
        standing = self._service.deliver(self._seat.nonce, msgspec.msgpack.encode(message))
        return cast(T, self._await(standing, Stage.DONE, kind))

    def _await(self, standing: Standing, goal: Stage, kind: Any) -> Any:
        progress, since = standing.progress, time.monotonic()
        while standing.stage < goal:
            if standing.progress != progress:
                progress, since = standing.progress, time.monotonic()
            if time.monotonic() - since > self._patience:
                standing = self._service.leave(self._seat, None)
            else:
                standing = self._service.wait(self._seat.nonce, standing.stage)
        self._raise_unless_well(standing)
        return msgspec.msgpack.decode(standing.message, type=kind)

    def _raise_unless_well(self, standing: Standing) -> None:
        self._ended = standing.stage >= Stage.DONE
        self.completed = standing.completed
        if standing.stage == Stage.DISCARDED:
            raise _Discarded
        if standing.stage > Stage.DISCARDED:
            raise msgspec.msgpack.decode(standing.message, type=Failure).error() from None

    @contextlib.contextmanager
    def failing_for_all(self) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            if self._ended:
                raise
            code = cause.code if isinstance(cause, Error) else ConflictError.code
            detail = f"rank {self._seat.world.rank} failed: {str(cause) or repr(cause)}"
            failure = Failure(code, detail[:4000], stays=isinstance(cause, Exception))
            standing = None
            with contextlib.suppress(Error):
                standing = self._service.leave(self._seat, failure)
                while standing.stage == Stage.FAILING and failure.stays:
                    standing = self._service.wait(self._seat.nonce, standing.stage)
            # An upload that was closed under this rank is only the echo of what happened to another.
            if (
                standing
                and isinstance(cause, ConflictError)
                and standing.message != msgspec.msgpack.encode(failure)
            ):
                self._raise_unless_well(standing)
            raise
