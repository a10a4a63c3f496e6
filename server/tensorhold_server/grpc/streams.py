"""One gRPC call, as the loop and a worker thread see it. Its messages are serialized."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from tensorhold.model.errors import UnavailableError
from tensorhold_server.handling.workers import Workers

T = TypeVar("T")


class Stream:
    def __init__(self, context: Any, workers: Workers) -> None:
        self.metadata: dict[str, str] = dict(context.invocation_metadata() or ())
        self._context = context
        self._workers = workers
        self._loop = asyncio.get_running_loop()
        self.is_over = False
        """Set when the handler ends, which a cancelled one does before its thread."""

    async def receive(self) -> bytes | None:
        """None is the end of the request, or that it was cancelled: gRPC does not tell them apart."""
        return await self._workers.patience.wait(self._read())

    async def send(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            await self._workers.patience.wait(self._write(message))

    async def work(self, job: Callable[[], T], *, is_transfer: bool) -> T:
        executor = self._workers.transfers if is_transfer else self._workers.quick
        return await self._loop.run_in_executor(executor, job)

    def while_wanted(self, call: Callable[..., T]) -> Callable[..., T]:
        """For a thread that repeats a call without sending anything, and so would not notice a cancel."""

        def checked(*arguments: object) -> T:
            if self.is_over:
                raise UnavailableError("the call was cancelled")
            return call(*arguments)

        return checked

    def incoming(self) -> Iterator[bytes]:
        """For a thread: the rest of the request. Each message arrives while the one before is used."""
        ahead = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
        while (message := self._result(ahead)) is not None:
            ahead = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
            yield message

    def write(self, messages: Iterable[bytes]) -> None:
        """For a thread. Each message leaves while the next is made."""
        behind: Future[None] | None = None
        try:
            for message in messages:
                if behind:
                    previous, behind = behind, None
                    self._result(previous)
                behind = asyncio.run_coroutine_threadsafe(self._write(message), self._loop)
        finally:
            if behind:
                self._result(behind)

    def _result(self, future: Future[T]) -> T:
        since = time.monotonic()
        return self._workers.patience.result(future, lambda: since)

    async def _read(self) -> bytes | None:
        message = await self._while_connected(self._context.read)
        return message if isinstance(message, bytes) else None

    async def _write(self, message: bytes) -> None:
        await self._while_connected(self._context.write, message)

    async def _while_connected(self, step: Callable[..., Awaitable[T]], *arguments: bytes) -> T:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            if not self.is_over:
                outcome = await step(*arguments)
                if not self.is_over:
                    return outcome
        raise UnavailableError("the transfer broke off")
