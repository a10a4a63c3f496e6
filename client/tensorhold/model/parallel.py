"""Run a few long jobs at once, and stop them all when one fails or the user interrupts."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import TypeVar

from tensorhold.model.errors import Error

Job = TypeVar("Job")
Result = TypeVar("Result")

_INTERRUPT_GRACE_SECONDS = 2.0


class _Group:
    def __init__(self) -> None:
        self.failures: list[BaseException] = []
        self.stopped = threading.Event()
        self.wakers: set[Callable[[], None]] = set()

    def stop(self, failure: BaseException) -> None:
        self.failures.append(failure)
        self.stopped.set()
        for wake in list(self.wakers):
            wake()


_group: ContextVar[_Group | None] = ContextVar("group", default=None)


def pause(seconds: float) -> None:
    """Sleep, or raise as soon as the job that runs on this thread is called off."""
    if (group := _group.get()) is None:
        time.sleep(seconds)
    elif group.stopped.wait(seconds):
        raise Error("the transfer was called off")


@contextlib.contextmanager
def interruptible(wake: Callable[[], None]) -> Iterator[None]:
    """If the job is called off meanwhile, another thread calls `wake` to break what this one waits on."""
    if (group := _group.get()) is None:
        yield
        return
    group.wakers.add(wake)
    try:
        pause(0)
        yield
    finally:
        group.wakers.discard(wake)


def run_all(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """Start the jobs in order. None of them touches anything once this has returned or raised.

    The threads are the call's own, and the caller is one of them: an executor would not survive a fork,
    and refuses work in an exit handler, where a last checkpoint is often saved.
    """
    if len(jobs) <= 1 or workers <= 1:
        return [work(job) for job in jobs]
    group, pending = _Group(), iter(list(enumerate(jobs)))
    results: dict[int, Result] = {}
    finished: list[threading.Event] = []

    def drain(done: threading.Event) -> None:
        _group.set(group)
        try:
            while not group.failures and (taken := next(pending, None)):
                results[taken[0]] = work(taken[1])
        except BaseException as failure:
            group.stop(failure)
        finally:
            done.set()

    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or out of threads
            for _ in range(min(workers, len(jobs)) - 1):
                done = threading.Event()
                threading.Thread(target=drain, args=(done,), name="tensorhold-transfer", daemon=True).start()
                finished.append(done)
        copy_context().run(drain, threading.Event())
        if all(isinstance(failure, Exception) for failure in group.failures):
            for done in finished:
                done.wait()
    except BaseException as interrupt:
        group.stop(interrupt)
    if group.failures:
        # Only a thread that is still connecting can take longer, and it will find that it was called off.
        deadline = time.monotonic() + _INTERRUPT_GRACE_SECONDS
        for done in finished:
            done.wait(deadline - time.monotonic())
        raise next((it for it in group.failures if not isinstance(it, Exception)), group.failures[0])
    return [results[position] for position in range(len(jobs))]
