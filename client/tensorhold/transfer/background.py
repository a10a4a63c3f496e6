"""Saves that go on in the background.

A signal handler may call in here while the thread that it interrupted is in here too. So no lock guards
the lists, which change only by single operations, and nobody waits for what that thread has yet to do.
"""

import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from tensorhold.model.errors import DeadlineError, InvalidDataError
from tensorhold.model.source import Source
from tensorhold.model.versions import Version
from tensorhold.transfer.exiting import ExitCheck
from tensorhold.transfer.saving import Save
from tensorhold.transfer.snapshot import Snapshot

_CALLBACK_SECONDS = 1.0
_RECHECK_SECONDS = 0.2


class _Flag:
    """An event whose setter never blocks, as that of `threading.Event` does on an interrupted waiter."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._lock.release()

    def wait(self, deadline: float = math.inf) -> bool:
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._lock.acquire(timeout=min(left, _RECHECK_SECONDS)):
                self._lock.release()
        return self.is_set


class _WatchedFuture(Future[Version]):
    """Notes whether anyone has looked at the outcome."""

    seen = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self.seen = True
        return failure

    def result(self, timeout: float | None = None) -> Version:
        self.exception(timeout)
        return super().result()


class _Job:
    def __init__(self, save: Save) -> None:
        self._save = save
        self._rank = save.rank
        self.name = save.draft.name
        step = "" if save.draft.step is None else f"step {save.draft.step} of "
        self.label = f"the background save of {step}{save.draft.name!r}"
        self.caller = threading.current_thread()
        self.worker = threading.Thread(target=self.run, name="tensorhold-save", daemon=False)
        self.snapshot: Snapshot | None = None
        self.failure: BaseException | None = None
        self.handed_over, self._ended, self._announced = _Flag(), _Flag(), _Flag()
        self.future = _WatchedFuture()
        self.future.set_running_or_notify_cancel()
        self.future.add_done_callback(self._on_done)

    def _on_done(self, _: object) -> None:
        # The user's callbacks are waited for only after a failure, which they may be about to see.
        if self.failure is None:
            self._announced.set()

    def goes_before(self, save: Save) -> bool:
        """Where threads stand for ranks, one rank's part in a save must not wait for another's."""
        return save.rank == self._rank or (
            None in (save.rank, self._rank) and self.caller is threading.current_thread()
        )

    def run(self) -> None:
        self.handed_over.wait()
        if (snapshot := self.snapshot) is None:
            return
        try:
            version = self._save.commit(snapshot.source())
        except BaseException as failure:
            failure.add_note(f"This was {self.label}.")
            self.failure = failure
        snapshot.release()
        self.snapshot = snapshot = None
        self._ended.set()
        try:
            if self.failure is None:
                self.future.set_result(version)
                _forget(self)
            else:
                self.future.set_exception(self.failure)
        finally:
            self._announced.set()

    def call_off(self) -> None:
        _forget(self)
        self._ended.set()
        self._announced.set()

    def wait(self, deadline: float = math.inf) -> bool:
        if threading.current_thread() is self.worker:
            return True
        if not self._ended.wait(deadline):
            return False
        # Only briefly: a callback may be slow, and an interrupted thread may hold the future's lock.
        self._announced.wait(time.monotonic() + _CALLBACK_SECONDS)
        return True


_jobs: list[_Job] = []
"""In call order: the saves under way, and those that failed."""

os.register_at_fork(after_in_child=_jobs.clear)


def submit(save: Save, describe: Callable[[], Source]) -> Future[Version]:
    """Wait for the save before this one, copy the state, and commit the copy on another thread."""
    _exit_check.arm()
    job, threaded = _Job(save), False
    try:
        with save.preparing():
            _jobs.append(job)
            queue = _jobs.copy()
            earlier = queue[: queue.index(job)]
            if any(it.caller is job.caller and not it.handed_over.is_set for it in earlier):
                earlier = _handed_over()  # this is a signal handler
            _drain([it for it in earlier if it.goes_before(save)])
            # A thread runs at once when it is started, but when it is woken it first waits for the GIL.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or out of threads
                job.worker.start()
                threaded = True
            job.snapshot = Snapshot(describe())
    finally:
        if job.snapshot is None:
            job.call_off()
        job.handed_over.set()
    if not threaded:
        job.worker = job.caller
        job.run()
    return job.future


def wait_before(save: Save) -> None:
    """`wait`, for just the saves that must commit before this synchronous one."""
    _drain([job for job in _handed_over() if job.goes_before(save)])


def wait_for_own(name: str) -> None:
    """A thread that loads a name sees what it has saved to it."""
    if _jobs:
        _drain(
            [job for job in _handed_over() if job.name == name and job.caller is threading.current_thread()]
        )


def wait(timeout: float | None = None) -> None:
    """Wait for the background saves under way, and raise a failure that nobody has seen.

    After `timeout` seconds it raises DeadlineError, and the saves go on.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidDataError(f"timeout is a number of seconds from 0, not {timeout!r}")
    _drain(_handed_over(), math.inf if timeout is None else timeout)


def _handed_over() -> list[_Job]:
    return [job for job in _jobs.copy() if job.handed_over.is_set]


def _drain(jobs: list[_Job], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    for job in jobs:
        if not job.wait(deadline):
            raise DeadlineError(f"{job.label} is still under way after {seconds:g} s")
    for job in jobs:
        if job.failure is not None and _forget(job) and not job.future.seen:
            raise job.failure


def _forget(job: _Job) -> bool:
    """True for only one of the threads that try."""
    with contextlib.suppress(ValueError):
        _jobs.remove(job)
        return True
    return False


def _all_went_well() -> bool:
    well = True
    while True:
        try:
            wait()
            return well
        except BaseException as failure:
            traceback.print_exception(failure)
            if not isinstance(failure, Exception):  # the user will wait no longer
                return False
            well = False


_exit_check = ExitCheck(_all_went_well)
