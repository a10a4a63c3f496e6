"""TLS on the HTTP port. The event loop's own would keep its state to itself, so no thread could borrow it."""

import asyncio
import ssl
from typing import Any

from tensorhold.model.streams import Chunk, scratch
from tensorhold.transports.tls import BATCH_BYTES, Session

_HANDSHAKE = b"\x16"
_NOT_TLS = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This port speaks TLS; use https://\n"
)
_plain = scratch(BATCH_BYTES)
"""One for all connections, since only the loop uses it."""


class SecureTransport:
    """It stands in for a connection's transport, and is given what arrives there."""

    def __init__(self, transport: asyncio.Transport, context: ssl.SSLContext) -> None:
        self._transport = transport
        self._has_begun = False
        self.session = Session(context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def decrypted(self, records: bytes) -> bytes:
        parts = []
        if not (self._has_begun or records.startswith(_HANDSHAKE)):
            self._transport.write(_NOT_TLS)
            self._transport.close()
            return b""
        self._has_begun = True
        self.session.feed(records)
        try:
            while count := self.session.decrypt(_plain):  # which shakes hands first
                parts.append(bytes(_plain[:count]))
        except ssl.SSLError:
            self.close()
            return b""
        self._transport.write(self.session.unsent())
        if self.session.has_ended and not parts:
            self.close()  # the client may be waiting for our goodbye
        return b"".join(parts)

    def write(self, data: Chunk) -> None:
        if self._transport.is_closing():
            return
        try:
            for records in self.session.encrypt(data):
                self._transport.write(records)
        except ssl.SSLError:  # a borrower has met a fatal alert
            self.close()

    def close(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(self.session.goodbye())
            self._transport.close()
