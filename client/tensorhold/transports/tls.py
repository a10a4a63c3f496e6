"""TLS apart from its socket, for both ends of a connection.

`ssl.SSLSocket` makes up to three system calls for each record of 16 KiB, which cost more than the cipher.
Here one call moves many records.
"""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorhold.model.limits import KIB
from tensorhold.model.streams import Chunk, scratch

BATCH_BYTES = 256 * KIB
"""So much stays in the processor's cache between the cipher and the socket."""


class Session:
    """Without a `hostname` it is the server's end. Its methods raise `ssl.SSLError`."""

    def __init__(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)
        self._lock = threading.Lock()  # a server may close a connection that a thread is still using
        self._arriving: memoryview | None = None
        self.has_ended = False
        """Whether the other side has said that it sends no more."""

    @property
    def has_unread(self) -> bool:
        return bool(self._incoming.pending or self._tls.pending())

    def feed(self, records: Chunk) -> None:
        with self._lock:
            self._incoming.write(records)

    def feed_from(self, receive: Callable[[memoryview], int]) -> bool:
        """Returns False at the connection's end."""
        self._arriving = arriving = self._arriving or scratch(BATCH_BYTES)
        self.feed(arriving[: (count := receive(arriving))])
        return count > 0

    def shake_hands(self) -> bool:
        """Returns whether that is done."""
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
            return True
        return False

    def decrypt(self, into: memoryview) -> int:
        """Fill `into` from what has been fed, as far as that goes."""
        read: Any = self._tls.read
        filled, size = 0, len(into)
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            while filled < size and not self.has_ended:
                filled += (count := read(size - filled, into[filled:]))
                self.has_ended = not count
        return filled

    def receive(self, into: memoryview, receive: Callable[[memoryview], int]) -> int:
        """As `decrypt`, but it waits for something. 0 is the end."""
        while not (count := self.decrypt(into)) and into and not self.has_ended and self.feed_from(receive):
            pass
        return count

    def encrypt(self, data: Chunk) -> Iterator[bytes]:
        view = memoryview(data)
        while view:
            with self._lock:
                view = view[self._tls.write(view[:BATCH_BYTES]) :]
            yield self.unsent()

    def unsent(self) -> bytes:
        with self._lock:
            return self._outgoing.read()

    def goodbye(self) -> bytes:
        with self._lock, contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        return self.unsent()


class ClientSocket(socket.socket):
    """It takes over a connected socket, and has just what `http.client` uses."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, hostname: str) -> None:
        timeout = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout)
        self._session = Session(context, hostname)

    def shake_hands(self) -> None:
        while not self._session.shake_hands():
            super().sendall(self._session.unsent())
            if not self._session.feed_from(super().recv_into):
                raise ConnectionResetError("the connection ended in the TLS handshake")

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        for records in self._session.encrypt(data):
            super().sendall(records)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        return self._session.receive(memoryview(buffer), super().recv_into)
