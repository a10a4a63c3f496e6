"""The gRPC server, with health and reflection. It shares the HTTP port's event loop and threads."""

import asyncio
import logging
import re
import urllib.parse
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorhold.formats import protos
from tensorhold.model import errors
from tensorhold.model.limits import KIB, MIB
from tensorhold.transports.endpoints import target_of
from tensorhold.transports.grpc_wire import CALL_KEY, ERROR_KEY, SERVICE, keep_freed_messages
from tensorhold.transports.wire import CALLS
from tensorhold_server.grpc.methods import METHODS, Method
from tensorhold_server.grpc.streams import Stream
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.readiness import Readiness
from tensorhold_server.handling.visits import ID_KEY, Visit
from tensorhold_server.handling.workers import Workers
from tensorhold_server.tls import Tls

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the connections
    ("grpc.max_receive_message_length", 65 * MIB),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.max_connection_idle_ms", 300_000),
    # Past these, gRPC refuses calls that arrive at once, as those of a large job's ranks do.
    ("grpc.server.max_pending_requests", 65_536),
    ("grpc.server.max_pending_requests_hard_limit", 131_072),
)
_STATUSES = {
    errors.InvalidDataError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.DeniedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnhealthyError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.MissedEventsError: grpc.StatusCode.OUT_OF_RANGE,
    errors.CorruptError: grpc.StatusCode.DATA_LOSS,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.NoSpaceError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Error: grpc.StatusCode.INTERNAL,
}
_HEALTH_SECONDS = 2
_MAX_DETAIL_BYTES = 6 * KIB
"""A message travels percent-encoded in the trailers, which clients may refuse from 8 KiB on."""


def _is_news(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback when a client that had stalled hangs up before it gets its status."""
    return not (record.exc_info and "SendStatusFromServerOperation" in str(record.exc_info[1]))


def _detail(error: errors.Error) -> str:
    text = str(error).encode(errors="backslashreplace").decode()
    encoded = re.sub("[^ -$&-~]+", lambda found: urllib.parse.quote(found[0]), text)
    if len(encoded) <= _MAX_DETAIL_BYTES:
        return text
    return urllib.parse.unquote(encoded[:_MAX_DETAIL_BYTES], errors="ignore") + "..."


def _handler(name: str, method: Method, access: Access, workers: Workers) -> Any:
    async def handle(_: object, context: Any) -> None:
        stream = Stream(context, workers)
        visit = Visit("grpc", f"/{SERVICE}/{name}", stream.metadata.get(ID_KEY, ""))
        trailers = [(ID_KEY, visit.id)]
        try:
            await method(await access.store_for(stream.metadata.get("authorization", "")), stream)
        except Exception as failure:
            error = visit.reported(failure)
            context.set_code(next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES))
            context.set_details(_detail(error))
            trailers.append((ERROR_KEY, error.code))
        except asyncio.CancelledError:
            visit.outcome = "cancelled"
            raise
        finally:
            stream.is_over = True
            call = stream.metadata.get(CALL_KEY, "")
            visit.end(call if name == "Call" and call in CALLS else name)
        context.set_trailing_metadata(trailers)

    # A lone message is a stream of one on the wire. This way the token is checked before any is read.
    return grpc.stream_stream_rpc_method_handler(handle)


class _Health(health.aio.HealthServicer):  # type: ignore[misc]
    """The empty service's health is that of the process, and the store's is whether it takes saves."""

    def __init__(self, readiness: Readiness) -> None:
        super().__init__()
        self._readiness = readiness

    async def _refresh(self) -> None:
        states = health_pb2.HealthCheckResponse
        await self.set(SERVICE, states.NOT_SERVING if await self._readiness.obstacle() else states.SERVING)

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await self._refresh()

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service == SERVICE:
            await self._refresh()
        return await super().Check(request, context)

    async def Watch(self, request: Any, context: Any) -> None:
        await self._refresh()
        refreshing = asyncio.create_task(self._keep_fresh())
        try:
            await super().Watch(request, context)
        finally:
            refreshing.cancel()


class GrpcPort:
    """Make it on the event loop. It listens at once, and answers after `start`."""

    def __init__(
        self, access: Access, readiness: Readiness, workers: Workers, address: str, port: int, tls: Tls | None
    ) -> None:
        keep_freed_messages()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        self._server = server = grpc.aio.server(options=_OPTIONS)
        handlers = {name: _handler(name, method, access, workers) for name, method in METHODS.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self._health = _Health(readiness)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for module in (health_pb2, reflection_pb2):
            protos.POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server, protos.POOL)
        target = target_of(address, port)
        try:
            if tls:
                self.port = server.add_secure_port(
                    target, grpc.ssl_server_credentials([(tls.key, tls.chain)])
                )
            else:
                self.port = server.add_insecure_port(target)
        except RuntimeError:
            raise errors.ConflictError(f"cannot listen on {address} port {port}") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
