"""Run a server until it is told to stop."""

import contextlib
import logging
import os
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import structlog
import uvicorn

from tensorhold.model.errors import ConflictError, InvalidDataError
from tensorhold.transports import tokens
from tensorhold_server.rest.app import create_app
from tensorhold_server.rest.exchange import Workers
from tensorhold_server.rest.protocol import LendingProtocol
from tensorhold_server.settings import Settings
from tensorhold_server.store import open_store
from tensorhold_server.store.parts import log

_DRAIN_SECONDS = 8
"""How long requests under way may take to end. A container gets ten seconds before it is killed."""
_KEEP_ALIVE_SECONDS = 60
_BACKLOG = 4096
_WANTED_DESCRIPTORS = 65536


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_stopping: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_stopping = on_stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stopping()
        await super().shutdown(sockets)


def _own_token(path: Path) -> str:
    """The token in this file, which is made if it is missing and only its owner can read."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        if not (token := file.read().strip()):
            print(token := secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
    return token


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        raise ConflictError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _prepare_process() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"]),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # A transfer takes three descriptors, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


def serve(settings: Settings) -> None:
    given = settings.admin_token
    if given is not None and not (given.isascii() and given.isprintable()):
        raise InvalidDataError("TENSORHOLD_ADMIN_TOKEN must be printable ASCII, to fit in a header")
    if settings.is_cluster and not given:
        raise InvalidDataError("the servers of a cluster need TENSORHOLD_ADMIN_TOKEN, the same on each")
    _prepare_process()
    with open_store(settings) as store, contextlib.ExitStack() as announced:
        token_file = settings.data / "token"
        token = given or _own_token(token_file)
        workers = Workers(settings.idle_timeout)
        config = uvicorn.Config(
            create_app(store, workers, token),
            http=LendingProtocol,
            ws="none",
            log_level=logging.WARNING,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )

        def on_stopping() -> None:
            log.info("stopping")
            announced.close()
            workers.patience.stopping = True

        server = _Server(config, on_stopping)
        # uvicorn raises the signal again when it has drained. The store must close, and the exit be clean.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener = _bind(settings.host, settings.http_port)
        address, port = listener.getsockname()[:2]
        if not given:
            try:
                announced.enter_context(tokens.published(address, port, token))
            except OSError as error:
                log.warning("clients on this account will need TENSORHOLD_TOKEN", error=str(error))
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        where = "TENSORHOLD_ADMIN_TOKEN" if given else str(token_file)
        log.info("serving", url=url, data=settings.storage or str(settings.data), token_in=where)
        server.run([listener])
