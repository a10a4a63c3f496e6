"""How a worker thread reads a request's body and writes its response."""

import asyncio
import contextlib
import os
import select
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from starlette.types import Receive, Send

from tensorhold.model.errors import InvalidDataError, UnavailableError
from tensorhold.model.limits import BLOCK_BYTES
from tensorhold.model.streams import Chunk, ChunkReader
from tensorhold.transports.tls import Session
from tensorhold_server.handling.workers import CHECK_SECONDS, Patience
from tensorhold_server.store.packs import BlobRanges

T = TypeVar("T")


def cut_off() -> InvalidDataError:
    return InvalidDataError("the request's body is cut off")


class Channel(ABC):
    @abstractmethod
    def readinto(self, into: memoryview, /) -> int:
        """Read from the request's body. It raises if the body ends before it should."""

    @abstractmethod
    def write(self, chunk: Chunk) -> None:
        """Write to the response's body. The chunk's memory may be reused afterwards."""

    def close(self) -> None:  # noqa: B027
        """Called when the handler is done."""

    def write_ranges(self, source: BlobRanges) -> None:
        for chunk in source.chunks:
            self.write(chunk)


class SocketChannel(Channel):
    """A lent socket. `start` is what the loop had read of the body, and `length` the whole body's."""

    def __init__(self, connection: socket.socket, start: bytes, length: int, patience: Patience) -> None:
        self._socket = connection
        self._start = ChunkReader([start])
        self._patience = patience
        self.unread = length - len(start)

    def readinto(self, into: memoryview, /) -> int:
        if (count := self._start.readinto(into)) or not (self.unread and into):
            return count
        count = self._receive(into[: self.unread])
        if not count:
            raise cut_off()
        self.unread -= count
        return count

    def _receive(self, into: memoryview) -> int:
        return self._when_ready(select.POLLIN, self._socket.recv_into, into)

    def write(self, chunk: Chunk) -> None:
        rest = memoryview(chunk)
        while rest:
            rest = rest[self._when_ready(select.POLLOUT, self._socket.send, rest) :]

    def write_ranges(self, source: BlobRanges) -> None:
        # Only files go by sendfile: the kernel keeps reading from the pages after the call has returned.
        if source.descriptor is None:
            return super().write_ranges(source)
        for start, stop in source.ranges:
            while start < stop:
                arguments = (self._socket.fileno(), source.descriptor, start, stop - start)
                if not (count := self._when_ready(select.POLLOUT, os.sendfile, *arguments)):
                    raise UnavailableError("a pack became shorter while it was read")
                start += count
        return None

    def close(self) -> None:
        self._socket.close()

    def _when_ready(self, event: int, move: Callable[..., int], *arguments: object) -> int:
        since = time.monotonic()
        while True:
            self._patience.check(since)
            try:
                return move(*arguments)
            except BlockingIOError:
                poll = select.poll()
                poll.register(self._socket, event)
                poll.poll(CHECK_SECONDS * 1000)
            except OSError as error:
                raise UnavailableError(f"the transfer broke off: {error.strerror}") from error


class SecureChannel(SocketChannel):
    """A lent socket with TLS."""

    def __init__(
        self, session: Session, connection: socket.socket, start: bytes, length: int, patience: Patience
    ) -> None:
        super().__init__(connection, start, length, patience)
        self._session = session

    def _receive(self, into: memoryview) -> int:
        with _tls_errors():
            return self._session.receive(into, super()._receive)

    def write(self, chunk: Chunk) -> None:
        with _tls_errors():
            for records in self._session.encrypt(chunk):
                super().write(records)

    def write_ranges(self, source: BlobRanges) -> None:
        Channel.write_ranges(self, source)


@contextlib.contextmanager
def _tls_errors() -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise UnavailableError(f"the transfer broke off: {error.reason}") from error


class LoopChannel(Channel):
    """Plain ASGI, for chunked bodies and pipelined requests. `body` is the whole, if it is here."""

    def __init__(self, receive: Receive, send: Send, patience: Patience, body: bytes | None = None) -> None:
        self._receive, self._send = receive, send
        self._patience = patience
        self._loop = asyncio.get_running_loop()
        self._received = ChunkReader([body or b""])
        self._more = body is None
        self._last_progress = 0.0

    def readinto(self, into: memoryview, /) -> int:
        while not (count := self._received.readinto(into)) and self._more and into:
            self._received = ChunkReader(self.on_loop(self._receive_some(min(len(into), BLOCK_BYTES))))
        return count

    def write(self, chunk: Chunk) -> None:
        # The transport keeps what it cannot send at once, so it needs a copy.
        for start in range(0, len(chunk), BLOCK_BYTES):
            self.on_loop(self._send_body(bytes(chunk[start : start + BLOCK_BYTES])))

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self._last_progress = time.monotonic()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return self._patience.result(future, lambda: self._last_progress)

    async def _receive_some(self, wanted: int) -> list[bytes]:
        chunks = []
        while wanted > 0 and self._more:
            chunk, self._more = await receive_chunk(self._receive)
            self._last_progress = time.monotonic()
            chunks.append(chunk)
            wanted -= len(chunk)
        return chunks

    async def _send_body(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


async def receive_chunk(receive: Receive) -> tuple[bytes, bool]:
    """The next part of a request's body, and whether more follows."""
    message = await receive()
    if message["type"] != "http.request":
        raise cut_off()
    return message["body"], message["more_body"]
