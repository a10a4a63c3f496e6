"""Run a request's handler on a worker thread, where it reads and writes as plain blocking code."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tensorhold.model.limits import KIB
from tensorhold_server.handling.workers import Workers, await_signal
from tensorhold_server.rest.channels import (
    Channel,
    LoopChannel,
    SecureChannel,
    SocketChannel,
    cut_off,
    receive_chunk,
)
from tensorhold_server.rest.protocol import Link

_SMALL_BODY_BYTES = 256 * KIB
"""Up to this size the loop reads a body, so that a slow client holds no thread."""


class Exchange:
    """One request, as its handler sees it."""

    def __init__(self, channel: Channel, length: int | None, start: Callable[[Response], None]) -> None:
        self.body = channel
        self.length = length
        """The size of the request's body, unless it is chunked."""
        self._start = start

    def respond(self, length: int, headers: Mapping[str, str], status: int = 200) -> Channel:
        """Send the head of a response, whose body the handler then writes to the channel."""
        self._start(Response(None, status, {**headers, "content-length": str(length)}))
        return self.body


Handler = Callable[[Exchange], Response | None]


class Threaded(Response):
    """A response that a handler makes on a thread. One that `streams` calls `respond` and returns None."""

    def __init__(self, workers: Workers, handler: Handler, *, streams: bool = False) -> None:
        super().__init__()
        self._workers = workers
        self._handler = handler
        self._streams = streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        workers, link, headers = self._workers, Link.of(scope), Headers(scope=scope)
        length = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        small = length is not None and length <= _SMALL_BODY_BYTES
        body = await self._small_body(receive, length) if small else None
        through_loop = LoopChannel(receive, send, workers.patience, body)
        is_transfer = self._streams or not small

        async def send_head(head: Response) -> None:
            await send(
                {"type": "http.response.start", "status": head.status_code, "headers": head.raw_headers}
            )
            await link.flush()

        def handle(channel: Channel) -> Response | None:
            # The thread closes the socket: at a forced stop it outlives this task.
            with contextlib.closing(channel):
                return self._handler(
                    Exchange(channel, length, lambda head: through_loop.on_loop(send_head(head)))
                )

        def run(channel: Channel) -> Awaitable[Response | None]:
            executor = workers.transfers if is_transfer else workers.quick
            return asyncio.get_running_loop().run_in_executor(executor, handle, channel)

        if is_transfer and length is not None and link.can_lend:
            connection, start = link.lend()
            lent = (connection, start if body is None else body, length, workers.patience)
            channel = SecureChannel(link.session, *lent) if link.session else SocketChannel(*lent)
            try:
                response = await run(channel)
            finally:
                link.take_back(body_read=not channel.unread, response_sent=self._streams)
        else:
            response = await run(through_loop)
        if response is None:
            await send({"type": "http.response.body"})
        else:
            await response(scope, receive, send)

    async def _small_body(self, receive: Receive, length: int | None) -> bytes:
        chunks, more = [], bool(length)
        while more:
            chunk, more = await self._workers.patience.wait(receive_chunk(receive))
            chunks.append(chunk)
        if len(body := b"".join(chunks)) != length:
            raise cut_off()
        return body


class Delayed(Response):
    """Holds an answer back, without a thread, until a signal comes or some seconds have passed."""

    def __init__(self, answer: Response, signal: Future[None], seconds: float) -> None:
        super().__init__()
        self._answer = answer
        self._signal = signal
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await await_signal(self._signal, self._seconds)
        await self._answer(scope, receive, send)
