"""Run a few long jobs at once."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_INTERRUPT_GRACE_SECONDS = 2.0


def run_all(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """Start the jobs in order. After a failure no more start, and those under way end first.

    The threads are the call's own, and the caller is one of them: an executor would not survive a fork,
    and refuses work in an exit handler, where a last checkpoint is often saved.
    """
    if len(jobs) <= 1 or workers <= 1:
        return [work(job) for job in jobs]
    pending = iter(list(enumerate(jobs)))
    results: dict[int, Result] = {}
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            while not failures and (taken := next(pending, None)):
                results[taken[0]] = work(taken[1])
        except BaseException as failure:
            failures.append(failure)

    threads = []
    for _ in range(min(workers, len(jobs)) - 1):
        thread = threading.Thread(target=drain, name="tensorhold-transfer", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or out of threads
            break
        threads.append(thread)
    drain()
    interrupt = next((failure for failure in failures if not isinstance(failure, Exception)), None)
    for thread in threads:
        thread.join(_INTERRUPT_GRACE_SECONDS if interrupt else None)
    if failures:
        raise interrupt or failures[0]
    return [results[position] for position in range(len(jobs))]
