"""The threads on which requests run as plain blocking code, and how long they wait for a client."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import ctypes
import gc
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorhold.model.errors import DeadlineError, UnavailableError

T = TypeVar("T")

CHECK_SECONDS = 0.5
_STOPPING_IDLE_SECONDS = 1.0
_QUICK_THREADS = 32
_TRANSFER_THREADS = 512
_CROWD = 32
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


@dataclass
class Patience:
    """How long a client may be silent. It runs out fast once the server is stopping."""

    idle_seconds: float
    stopping: bool = False
    stopped: bool = False

    def check(self, silent_since: float) -> None:
        silence = time.monotonic() - silent_since
        if self.stopped or (self.stopping and silence > _STOPPING_IDLE_SECONDS):
            raise UnavailableError("the server is stopping")
        if silence > self.idle_seconds:
            raise self._run_out()

    def result(self, future: Future[T], silent_since: Callable[[], float]) -> T:
        """Wait on a thread for what the loop does with the client."""
        try:
            while True:
                self.check(silent_since())
                if concurrent.futures.wait([future], CHECK_SECONDS).done:
                    return future.result()
        finally:
            future.cancel()

    async def wait(self, step: Awaitable[T]) -> T:
        """Wait on the loop for the client."""
        try:
            async with asyncio.timeout(self.idle_seconds):
                return await step
        except TimeoutError:
            raise self._run_out() from None

    def _run_out(self) -> DeadlineError:
        return DeadlineError(f"the client made no progress for {self.idle_seconds:g} s")


class _Threads(ThreadPoolExecutor):
    """What a job logs has the id of its request."""

    def submit(self, job: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        return super().submit(contextvars.copy_context().run, job, *arguments, **options)


def _give_back_memory() -> None:
    gc.collect()  # the error of a broken transfer is in a cycle with the frames that hold its buffers
    _trim_heap(0)  # glibc would keep them, and the next crowd would touch others


class _Transfers(_Threads):
    """A moment after a crowd has left, the memory that it took goes back to the system."""

    def __init__(self) -> None:
        super().__init__(_TRANSFER_THREADS, thread_name_prefix="transfer")
        self._lock = threading.Lock()
        self._running = self._most = 0

    def submit(self, job: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        return super().submit(self._counted, job, *arguments, **options)

    def _counted(self, job: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        with self._lock:
            self._running += 1
            self._most = max(self._most, self._running)
        try:
            return job(*arguments, **options)
        finally:
            with self._lock:
                self._running -= 1
                if has_left := self._most >= _CROWD and self._running <= self._most // _CROWD:
                    self._most = self._running
            if has_left:
                timer = threading.Timer(1, _give_back_memory)
                timer.daemon = True
                timer.start()


class Workers:
    """Transfers wait on clients, so they have threads of their own and cannot starve the quick calls."""

    def __init__(self, idle_seconds: float) -> None:
        self.patience = Patience(idle_seconds)
        self.quick = _Threads(_QUICK_THREADS, thread_name_prefix="quick")
        self.transfers = _Transfers()

    def ask(self, job: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Run a job that waits on no client."""
        return asyncio.get_running_loop().run_in_executor(self.quick, job, *arguments)

    async def close(self) -> None:
        self.patience.stopped = True
        for executor in (self.transfers, self.quick):
            await asyncio.to_thread(executor.shutdown, cancel_futures=True)


async def await_signal(signal: Future[None], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.wrap_future(signal), seconds)
