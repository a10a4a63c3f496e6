"""A pool of HTTP connections to one server, safe across threads and forks."""

import collections
import contextlib
import http.client
import os
import select
import socket
import time
import weakref
from dataclasses import dataclass

from tensorhold.transports import tokens
from tensorhold.transports.endpoints import MAX_IDLE_SECONDS, Endpoint
from tensorhold.transports.tls import ClientSocket
from tensorhold.transports.tuning import tune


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
                link.shutdown(socket.SHUT_RDWR)


def _close_all(idle: collections.deque[Connection]) -> None:
    while (connection := _pop(idle)) is not None:
        connection.http.close()


def _pop(idle: collections.deque[Connection]) -> Connection | None:
    # A deque needs no lock, which a fork could leave held.
    try:
        return idle.pop()
    except IndexError:
        return None


class Pool(Endpoint):
    def __init__(self, url: str, token: str | None, ca: str | None) -> None:
        super().__init__(url, token, ca)
        self._idle: collections.deque[Connection] = collections.deque()
        weakref.finalize(self, _close_all, self._idle)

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
        if connection.pid != os.getpid() or time.monotonic() - connection.idle_since > MAX_IDLE_SECONDS:
            return False
        closed = select.poll()
        closed.register(connection.http.sock, select.POLLIN)
        return not closed.poll(0)

    def _connect(self, timeout: float) -> Connection:
        link = http.client.HTTPConnection(self._host, self._port, timeout=timeout)
        try:
            link.connect()
            tune(link.sock)
            if self._tls:
                link.default_port = http.client.HTTPS_PORT  # which the Host header leaves out
                link.sock = ClientSocket(link.sock, self._tls, self._host)
                link.sock.shake_hands()
            token = self._kept(self._token or tokens.find(*link.sock.getpeername()[:2]))
        except BaseException:
            link.close()
            raise
        self.has_connected = True
        return Connection(link, token)
