"""The gRPC server, with health and reflection. It shares the HTTP port's event loop and threads."""

import asyncio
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
from tensorhold.transports.grpc_wire import ERROR_KEY, SERVICE
from tensorhold_server.grpc.methods import METHODS, Method
from tensorhold_server.grpc.streams import Stream
from tensorhold_server.handling.access import Access, reported
from tensorhold_server.handling.workers import Workers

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
_MAX_DETAIL_BYTES = 6 * KIB
"""A message travels percent-encoded in the trailers, which clients may refuse from 8 KiB on."""


def _detail(error: errors.Error) -> str:
    text = str(error).encode(errors="backslashreplace").decode()
    encoded = re.sub("[^ -$&-~]+", lambda found: urllib.parse.quote(found[0]), text)
    if len(encoded) <= _MAX_DETAIL_BYTES:
        return text
    return urllib.parse.unquote(encoded[:_MAX_DETAIL_BYTES], errors="ignore") + "..."


def _handler(name: str, method: Method, access: Access, workers: Workers) -> Any:
    async def handle(_: object, context: Any) -> None:
        stream = Stream(context, workers)
        try:
            await method(access.store_for(stream.metadata.get("authorization", "")), stream)
            return
        except Exception as failure:
            error = reported(failure, f"/{SERVICE}/{name}")
        finally:
            stream.is_over = True
        context.set_code(next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES))
        context.set_details(_detail(error))
        context.set_trailing_metadata([(ERROR_KEY, error.code)])

    # A lone message is a stream of one on the wire. This way the token is checked before any is read.
    return grpc.stream_stream_rpc_method_handler(handle)


class GrpcPort:
    """Make it on the event loop. It listens at once, and answers after `start`."""

    def __init__(self, access: Access, workers: Workers, address: str, port: int) -> None:
        self._access = access
        self._server = server = grpc.aio.server(options=_OPTIONS)
        handlers = {name: _handler(name, method, access, workers) for name, method in METHODS.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for module in (health_pb2, reflection_pb2):
            protos.POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        services = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server, protos.POOL)
        try:
            self.port = server.add_insecure_port(target_of(address, port))
        except RuntimeError:
            raise errors.ConflictError(f"cannot listen on {address} port {port}") from None

    async def start(self) -> None:
        """The empty service's health is that of the process, and the store's is whether it takes saves."""
        states = health_pb2.HealthCheckResponse
        obstacle = await asyncio.to_thread(self._access.obstacle)
        await self._health.set(SERVICE, states.NOT_SERVING if obstacle else states.SERVING)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
