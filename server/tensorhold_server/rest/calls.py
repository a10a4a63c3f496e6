"""The route of the Python client's calls."""

import functools

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensorhold.transports import wire
from tensorhold_server.handling import calls
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.exchange import Delayed, Exchange, Threaded
from tensorhold_server.rest.gate import admitted_store
from tensorhold_server.store import Store
from tensorhold_server.store.packs import BlobRanges


def _handle(store: Store, call: str, exchange: Exchange) -> Response | None:
    def send(reader: BlobRanges) -> None:
        size = sum(stop - start for start, stop in reader.ranges)
        exchange.respond(size, {"content-type": wire.MEDIA_TYPE}).write_ranges(reader)

    if (answer := calls.make_call(store, call, exchange.body, send)) is None:
        return None
    response = Response(answer.encoded, media_type=wire.MEDIA_TYPE)
    return Delayed(response, answer.signal, wire.WAIT_SECONDS) if answer.signal else response


def call_route(workers: Workers) -> Route:
    async def endpoint(request: Request) -> Response:
        calls.check_call(call := request.path_params["call"])
        handle = functools.partial(_handle, await admitted_store(request), call)
        return Threaded(workers, handle, streams=calls.streams(call))

    return Route(f"{wire.ROUTE}/{{call}}", endpoint, methods=["POST"], include_in_schema=False)
