"""uvicorn's HTTP protocol, taught to lend a request's socket to a worker thread.

Through ASGI each byte is copied three times on the event loop. A thread with the socket receives into the
disk's buffer and sends with `sendfile`. Every use of uvicorn's internals is in this module.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator
from typing import ClassVar, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorhold.model.limits import KIB
from tensorhold.transports.tls import Session
from tensorhold.transports.tuning import tune
from tensorhold_server.rest.securing import SecureTransport

_EXTENSION = "tensorhold.link"
_MAX_HEAD_BYTES = 64 * KIB
_LINGER_SECONDS = 2


class LendingProtocol(HttpToolsProtocol):
    """It also bounds the time and size of a request's head, which uvicorn does not."""

    tls: ClassVar[ssl.SSLContext | None] = None
    secure: SecureTransport | None = None
    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.secure = SecureTransport(transport, self.tls) if self.tls else None
        super().connection_made(cast(asyncio.Transport, self.secure or transport))
        self.scheme = "https" if self.secure else "http"
        tune(transport.get_extra_info("socket"))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_arrived()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self.secure and not (data := self.secure.decrypted(data)):
            return
        if self.cycle is None or self.cycle.response_complete:
            self._await_head()
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
            is_valid = True
        except httptools.HttpParserError:
            is_valid = False
        if self._head_timer:
            self._head_bytes += len(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's URL and headers are over {_MAX_HEAD_BYTES:,} bytes.")
        elif not is_valid:
            self.send_400_response("This is not a valid HTTP/1.1 request.")

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # `curl --http2` offers an upgrade, at which the parser skips the body. So start over.
                if (method := self.parser.get_method()) == b"CONNECT":
                    raise httptools.HttpParserError from None
                fields = [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
                start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
                data = b"\r\n".join([start, *fields, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_arrived()
        # A head that comes in one read has not been counted.
        if (
            size := len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        ) > _MAX_HEAD_BYTES:
            self._head_bytes = size
            raise httptools.HttpParserError
        super().on_headers_complete()
        self.cycle.scope["extensions"] = {_EXTENSION: {"link": Link(self)}}

    def _await_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _head_arrived(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes = None, 0


def protocol_with(context: ssl.SSLContext | None) -> type[LendingProtocol]:
    class Protocol(LendingProtocol):
        tls = context

    return Protocol


class Link:
    """One request's hold on its connection. Use it on the event loop only."""

    def __init__(self, protocol: LendingProtocol) -> None:
        self._protocol = protocol
        # The protocol's current cycle moves on as soon as a pipelined request arrives.
        self._cycle = protocol.cycle
        self._transport = protocol.transport

    @staticmethod
    def of(scope: Scope) -> "Link":
        link: Link = scope["extensions"][_EXTENSION]["link"]
        return link

    @property
    def body_pending(self) -> bool:
        """Whether some of the request's body has not reached the server yet."""
        return self._cycle.more_body

    @property
    def can_lend(self) -> bool:
        protocol = self._protocol
        alone = protocol.cycle is self._cycle and not protocol.pipeline
        return alone and not self._transport.is_closing()

    @property
    def session(self) -> Session | None:
        """With TLS, what the borrower of the socket needs too."""
        return self._protocol.secure.session if self._protocol.secure else None

    def _duplicate_socket(self) -> socket.socket:
        original = self._transport.get_extra_info("socket")
        duplicate = socket.fromfd(original.fileno(), original.family, socket.SOCK_STREAM)
        duplicate.setblocking(False)
        return duplicate

    def lend(self) -> tuple[socket.socket, bytes]:
        """Stop reading. Returns a socket for the borrower to close, and the body's start if it was read."""
        cycle = self._cycle
        self._protocol.flow.pause_reading()
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        start, cycle.body = bytes(cycle.body), bytearray()
        return self._duplicate_socket(), start

    def take_back(self, *, body_read: bool, response_sent: bool) -> None:
        cycle, protocol = self._cycle, self._protocol
        if response_sent:
            cycle.expected_content_length = 0
        if cycle.more_body and self.session and self.session.has_unread:
            cycle.keep_alive = False  # the borrower has taken the start of a pipelined request
        if cycle.more_body and body_read:
            # The old parser still waits for the bytes that went past it.
            cycle.more_body = False
            protocol.parser = httptools.HttpRequestParser(protocol)
        elif cycle.more_body:
            cycle.keep_alive = False  # the rest of the body must not run as a request

    async def flush(self) -> None:
        """Wait until all that went through the loop has left, so that the borrower's bytes follow it."""
        while not self._transport.is_closing() and self._transport.get_write_buffer_size():
            await asyncio.sleep(0.001)

    def cut(self) -> None:
        """End the connection in mid-response, which is the only way left to tell the client of a failure."""
        self._cycle.disconnected = True
        self._transport.abort()

    @contextlib.contextmanager
    def closing_gently(self) -> Iterator[None]:
        """Close after the response sent inside, discarding the rest of the body for a moment.

        A plain close would reset the connection, and many clients would then never read the response.
        """
        self._cycle.keep_alive = False
        duplicate = self._duplicate_socket() if self.can_lend else None
        try:
            yield
        finally:
            if duplicate:
                task = self._protocol.loop.create_task(self._linger(duplicate))
                self._protocol.tasks.add(task)
                task.add_done_callback(self._protocol.tasks.discard)

    async def _linger(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._protocol in self._protocol.connections:
                    await asyncio.sleep(0.001)
                connection.shutdown(socket.SHUT_WR)
                sink = bytearray(256 * KIB)
                while await self._protocol.loop.sock_recv_into(connection, sink):
                    await asyncio.sleep(0)
