"""Run a server until it is told to stop."""

import asyncio
import contextlib
import ipaddress
import resource
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
import uvloop

from tensorhold.local.durable import replacing
from tensorhold.model.errors import ConflictError, InvalidDataError
from tensorhold.transports import tokens
from tensorhold.transports.endpoints import target_of
from tensorhold_server import logs, tls
from tensorhold_server.grpc.port import GrpcPort
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.readiness import Readiness
from tensorhold_server.handling.workers import Workers
from tensorhold_server.invitation import invite
from tensorhold_server.rest.app import create_app
from tensorhold_server.rest.protocol import protocol_with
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
    if not (token := tokens.read(path) if path.exists() else ""):
        token = secrets.token_urlsafe(32)
        with replacing(path, mode=0o600) as file:
            file.write(f"{token}\n".encode())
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


def _allow_descriptors() -> None:
    # A transfer takes three descriptors, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


def _check_exposure(settings: Settings) -> None:
    try:
        address = socket.getaddrinfo(settings.host, 0, type=socket.SOCK_STREAM)[0][4][0]
    except (OSError, UnicodeError) as error:
        raise InvalidDataError(f"cannot listen on {settings.host!r}: {error}") from None
    if ipaddress.ip_address(address).is_loopback:
        return
    if settings.no_token:
        raise InvalidDataError(f"--no-token is for loopback only, and other hosts can reach {settings.host}")
    if not (settings.tls_cert or settings.insecure):
        raise InvalidDataError(
            f"other hosts can reach {settings.host}, so give --tls-cert and --tls-key; "
            "or --insecure, if you trust the network or a proxy in front ends TLS"
        )


def serve(settings: Settings) -> None:
    _check_exposure(settings)
    if settings.is_cluster and not (settings.admin_token or settings.no_token):
        raise InvalidDataError("the servers of a cluster need TENSORHOLD_ADMIN_TOKEN, the same on each")
    secured = (
        tls.load(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
    )
    logs.configure(settings.log_format, settings.log_level)
    _allow_descriptors()
    with open_store(settings) as store:
        uvloop.run(_serve_ports(settings, store, secured))


async def _serve_ports(settings: Settings, store: Store, secured: tls.Tls | None) -> None:
    token_file = settings.data / "token"
    own_token = None if settings.admin_token or settings.no_token else _own_token(token_file)
    workers = Workers(settings.idle_timeout)
    access, readiness = (
        Access(store, settings.admin_token or own_token, workers),
        Readiness(store.parts, workers),
    )
    config = uvicorn.Config(
        create_app(access, readiness, workers),
        http=protocol_with(secured.context if secured else None),
        ws="none",
        lifespan="off",
        log_config=None,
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
    grpc_port = GrpcPort(access, readiness, workers, address, settings.grpc_port, secured)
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
        if own_token:
            try:
                for each in (port, grpc_port.port):
                    announced.enter_context(tokens.published(address, each, own_token))
            except OSError as error:
                log.warning("clients on this account will need TENSORHOLD_TOKEN", error=str(error))
        await grpc_port.start()
        secure = "s" if secured else ""
        url = f"http{secure}://{target_of(address, port)}"
        token_in = str(token_file) if own_token else "none" if access.is_open else "TENSORHOLD_ADMIN_TOKEN"
        log.info(
            "serving",
            url=url,
            grpc_url=f"grpc{secure}://{target_of(address, grpc_port.port)}",
            data=settings.storage or str(settings.data),
            token_in=token_in,
        )
        invite(url, settings.admin_token or own_token, token_in)
        try:
            await server.serve([listener])
        finally:
            await workers.close()
