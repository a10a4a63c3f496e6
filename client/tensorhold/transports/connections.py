"""A pool of HTTP connections to one server, safe across threads and forks."""

import collections
import contextlib
import http.client
import os
import re
import select
import socket
import ssl
import time
import urllib.parse
import weakref
from dataclasses import dataclass

from tensorhold.model.errors import DeniedError, InvalidDataError, UnavailableError
from tensorhold.transports import tokens
from tensorhold.transports.tuning import tune

_MAX_IDLE_SECONDS = 30
"""Less than the server's, and than that of the usual load balancers, which drop connections silently."""


@dataclass
class Connection:
    http: http.client.HTTPConnection
    token: str | None
    idle_since: float = 0
    pid: int = 0

    def hang_up(self) -> None:
        """Wake the thread that is using the connection."""
        if (link := self.http.sock) is not None:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(
                    link, socket.SHUT_RDWR
                )  # not TLS's own, which is not for other threads


def _close_all(idle: collections.deque[Connection]) -> None:
    while (connection := _pop(idle)) is not None:
        connection.http.close()


def _pop(idle: collections.deque[Connection]) -> Connection | None:
    # A deque needs no lock, which a fork could leave held.
    try:
        return idle.pop()
    except IndexError:
        return None


class Pool:
    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            self._port = parts.port
        except ValueError as error:
            raise InvalidDataError(f"the server's URL is malformed: {error}") from None
        if parts.username or parts.query:
            raise InvalidDataError("the server's URL has no user or query; pass the token separately")
        if parts.scheme not in ("http", "https") or not parts.hostname or not re.fullmatch("[!-~]+", url):
            raise InvalidDataError(
                f"the server's URL looks like http://HOST:7470 or https://HOST, not {url!r}"
            )
        if token is not None and not (token.isascii() and token.isprintable()):
            raise DeniedError("the token has characters that no token has")
        self.url = url.rstrip("/")
        self.path = parts.path.rstrip("/")
        self.has_connected = False
        self._host = parts.hostname
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._token = token
        self._found_token = False
        self._idle: collections.deque[Connection] = collections.deque()
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[type["Pool"], tuple[str, str | None]]:
        return Pool, (self.url, self._token)

    def take(self, timeout: float) -> Connection:
        while (connection := _pop(self._idle)) is not None:
            if self._is_usable(connection):
                connection.http.sock.settimeout(timeout)
                return connection
            connection.http.close()
        return self._connect(timeout)

    def give_back(self, connection: Connection) -> None:
        if connection.http.sock is not None:
            connection.idle_since, connection.pid = time.monotonic(), os.getpid()
            self._idle.append(connection)

    def close(self) -> None:
        _close_all(self._idle)

    @staticmethod
    def _is_usable(connection: Connection) -> bool:
        if connection.pid != os.getpid() or time.monotonic() - connection.idle_since > _MAX_IDLE_SECONDS:
            return False
        closed = select.poll()
        closed.register(connection.http.sock, select.POLLIN)
        return not closed.poll(0)

    def _connect(self, timeout: float) -> Connection:
        if self._tls:
            link: http.client.HTTPConnection = http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=timeout, context=self._tls
            )
        else:
            link = http.client.HTTPConnection(self._host, self._port or 80, timeout=timeout)
        try:
            link.connect()
            tune(link.sock)
            token = self._token or tokens.find(*link.sock.getpeername()[:2])
            if token is None and self._found_token:
                raise UnavailableError("the server whose token was found has stopped")
        except BaseException:
            link.close()
            raise
        self.has_connected = True
        self._found_token = token is not None
        return Connection(link, token)
