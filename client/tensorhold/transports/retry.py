"""Retries, wrapped once around any transport."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity

from tensorhold.model.errors import DeadlineError, UnavailableError
from tensorhold.model.parallel import pause
from tensorhold.model.service import Ranges
from tensorhold.model.streams import Reader
from tensorhold.transports.remote import RemoteService

T = TypeVar("T")

_PASSING = (UnavailableError, DeadlineError)
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.05, max=2)
# A repeated delete could take a version that was saved in between. The others only tidy up.
_ONE_TRY = ("delete", "abort", "close", "report_damage")
_log = logging.getLogger("tensorhold")


class RetryingService(RemoteService):
    """`patience` gives the seconds for which to go on after a failure."""

    def __init__(self, inner: RemoteService, patience: Callable[[Exception], float]) -> None:
        self._inner = inner
        self._patience = patience

    def call(self, name: str, *arguments: Any) -> Any:
        if name in _ONE_TRY or (name == "leave" and arguments[-1]):
            return self._inner.call(name, *arguments)
        return self._retry(lambda: self._inner.call(name, *arguments))

    @contextlib.contextmanager
    def read(self, version_id: str, pack_id: str, ranges: Ranges) -> Iterator[Reader]:
        reader = _ResumingReader(
            lambda rest: self._inner.read(version_id, pack_id, rest), ranges, self._retry
        )
        try:
            self._retry(reader.connect)
            yield reader
        finally:
            reader.close()

    def _retry(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except _PASSING as failure:
            pause(0)  # a job that is called off has its connection broken, and must not make another
            deadline = time.monotonic() + self._patience(failure)
            _log.info("trying again: %s", failure)
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PASSING),
            wait=_BACKOFF,
            sleep=pause,
            stop=lambda _: time.monotonic() >= deadline,
            reraise=True,
        )(action)


class _ResumingReader:
    """Carries on where a broken read left off."""

    def __init__(
        self,
        read: Callable[[Ranges], contextlib.AbstractContextManager[Reader]],
        ranges: Ranges,
        retry: Callable[[Callable[[], int]], int],
    ) -> None:
        self._read = read
        self._ranges = ranges
        self._retry = retry
        self._delivered = 0
        self._open = contextlib.ExitStack()
        self._reader: Reader | None = None

    def connect(self) -> Reader:
        if self._reader is None:
            rest, skip = [], self._delivered
            for start, stop in self._ranges:
                if skip < stop - start:
                    rest.append((start + skip, stop))
                skip = max(skip - (stop - start), 0)
            self._reader = self._open.enter_context(self._read(rest))
        return self._reader

    def close(self) -> None:
        self._reader = None
        self._open.close()

    def readinto(self, into: memoryview, /) -> int:
        def attempt() -> int:
            try:
                return self.connect().readinto(into)
            except _PASSING as failure:
                self._reader = None
                self._open.__exit__(type(failure), failure, None)
                raise

        count = self._retry(attempt)
        self._delivered += count
        return count
