"""Run a server until it is told to stop."""

import asyncio
import contextlib
import logging
import os
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog
import uvicorn
import uvloop

from tensorhold.model.errors import ConflictError, InvalidDataError
from tensorhold.transports import tokens
from tensorhold.transports.endpoints import target_of
from tensorhold_server.grpc.port import GrpcPort
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.workers import Workers
from tensorhold_server.invitation import invite
from tensorhold_server.rest.app import create_app
from tensorhold_server.rest.protocol import LendingProtocol
from tensorhold_server.settings import Settings
from tensorhold_server.store import Store, open_store
from tensorhold_server.store.parts import log

_DRAIN_SECONDS = 8
"""How long requests under way may take to end. A container gets ten seconds before it is killed."""
_KEEP_ALIVE_SECONDS = 60
_BACKLOG = 4096
_WANTED_DESCRIPTORS = 65536


class _Server(uvicorn.Server):
    """`stop_beside` drains the other port."""

    def __init__(self, config: uvicorn.Config, stop_beside: Callable[[], Awaitable[None]]) -> None:
        super().__init__(config)
        self._stop_beside = stop_beside

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(self._stop_beside(), super().shutdown(sockets))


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
    with open_store(settings) as store:
        uvloop.run(_serve_ports(settings, store))


async def _serve_ports(settings: Settings, store: Store) -> None:
    given, token_file = settings.admin_token, settings.data / "token"
    token = given or _own_token(token_file)
    access, workers = Access(store, token), Workers(settings.idle_timeout)
    config = uvicorn.Config(
        create_app(access, workers),
        http=LendingProtocol,
        ws="none",
        lifespan="off",
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    listener = _bind(settings.host, settings.http_port)
    address, port = listener.getsockname()[:2]
    _bind(address, settings.grpc_port).close()  # gRPC would not say why it cannot listen
    grpc_port = GrpcPort(access, workers, address, settings.grpc_port)
    with contextlib.ExitStack() as announced:

        async def on_stopping() -> None:
            log.info("stopping")
            announced.close()
            workers.patience.stopping = True
            await grpc_port.stop(_DRAIN_SECONDS)

        server = _Server(config, on_stopping)
        # uvicorn raises the signal again when it has drained. The store must close, and the exit be clean.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        if not given:
            try:
                for each in (port, grpc_port.port):
                    announced.enter_context(tokens.published(address, each, token))
            except OSError as error:
                log.warning("clients on this account will need TENSORHOLD_TOKEN", error=str(error))
        await grpc_port.start()
        log.info(
            "serving",
            url=(url := f"http://{target_of(address, port)}"),
            grpc_url=f"grpc://{target_of(address, grpc_port.port)}",
            data=settings.storage or str(settings.data),
            token_in=(token_in := "TENSORHOLD_ADMIN_TOKEN" if given else str(token_file)),
        )
        invite(url, token, token_in)
        try:
            await server.serve([listener])
        finally:
            await workers.close()
