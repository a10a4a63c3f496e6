"""A pool of gRPC channels to one server. Each has a connection of its own, and one call at a time."""

import collections
import contextlib
import ctypes
import os
import socket
import ssl
import time
import weakref
from typing import ClassVar

import grpc

from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.transports import tokens
from tensorhold.transports.endpoints import MAX_IDLE_SECONDS, Endpoint, pem_in, target_of
from tensorhold.transports.grpc_wire import SERVICE, keep_freed_messages

_METHOD = f"/{SERVICE}/Call"
_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # `RetryingService` knows which calls may be repeated
    # A cancelled call still waits for its bytes to leave, which on a dead link takes TCP 15 minutes.
    # These set TCP_USER_TIMEOUT. The pings are as rare as servers and proxies demand.
    ("grpc.keepalive_time_ms", 600_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("SingleThreadedUnaryStream", 1),  # the caller's thread receives, which saves a hand-over a message
)


class Line:
    """A channel. `ask` takes one message and `send` an iterator of them, which is the same on the wire."""

    first_pid = 0
    living: ClassVar["weakref.WeakSet[Line]"] = weakref.WeakSet()

    def __init__(self, target: str, tls_name: str | None, ca: str | None) -> None:
        Line.first_pid = os.getpid()
        if tls_name is None:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        else:
            # The roots that https:// trusts, rather than those that come with grpcio.
            roots = ca or ssl.get_default_verify_paths().cafile
            credentials = grpc.ssl_channel_credentials(pem_in(roots) if roots else None)
            options = (*_OPTIONS, ("grpc.ssl_target_name_override", tls_name))
            self._channel = grpc.secure_channel(target, credentials, options)
        self.target = target
        self.ask: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(_METHOD)
        self.send: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(_METHOD)
        self.idle_since = 0.0
        Line.living.add(self)

    def close(self) -> None:
        if not _is_forked():
            self._channel.close()


def _is_forked() -> bool:
    return Line.first_pid not in (0, os.getpid())


def _leak_in_child() -> None:
    """To free a channel closes it, which in a child can hang, or break the parent's connection."""
    for line in Line.living:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(line))


os.register_at_fork(after_in_child=_leak_in_child)


def _close_all(idle: collections.deque[Line]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


class Channels(Endpoint):
    connections = Endpoint.connections // 2  # each keeps a thread of grpcio busy as well

    def __init__(self, url: str, token: str | None, ca: str | None) -> None:
        super().__init__(url, token, ca)
        if self.path:
            raise InvalidDataError(f"a gRPC URL has no path, and {url!r} has")
        keep_freed_messages()
        self._idle: collections.deque[Line] = collections.deque()
        # Not at exit, when a background save may still be using them.
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def take(self) -> tuple[Line, str | None]:
        """A channel, and the token for one call on it."""
        if _is_forked():
            raise Error(
                "gRPC does not work in a process that was forked after its parent had used it; start the "
                "process with multiprocessing's 'spawn' method, or give it the server's http:// URL"
            )
        host, token = (self._host, self._token) if self._token else self._find_token()
        target = f"dns:///{target_of(host, self._port)}"
        with contextlib.suppress(IndexError):
            while True:
                line = self._idle.pop()
                if line.target == target and time.monotonic() - line.idle_since < MAX_IDLE_SECONDS:
                    return line, token
                line.close()
        return Line(target, self._host if self._tls else None, self._ca), token

    def give_back(self, line: Line) -> None:
        line.idle_since = time.monotonic()
        self._idle.append(line)

    def close(self) -> None:
        _close_all(self._idle)

    def _find_token(self) -> tuple[str, str | None]:
        """A channel reconnects unseen and never says where to. So the token is looked up for every call,
        and goes to the very address that has published it, not to a name.
        """
        try:
            addresses = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise self.unreachable(error) from None
        for *_, (address, *_) in addresses:
            if token := tokens.find(str(address), self._port):
                return str(address), self._kept(token)
        return self._host, self._kept(None)
