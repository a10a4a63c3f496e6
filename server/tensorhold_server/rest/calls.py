"""The calls of `Service`, as the Python client makes them."""

import functools

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.model.meetings import Stage
from tensorhold.model.streams import scratch
from tensorhold.model.watching import Watch
from tensorhold.transports import wire
from tensorhold_server.rest.exchange import Delayed, Exchange, Threaded, Workers
from tensorhold_server.store import Store


def _answer(result: object) -> Response:
    return Response(msgspec.msgpack.encode(result), media_type=wire.MEDIA_TYPE)


def call_route(store: Store, workers: Workers) -> Route:
    def wait(nonce: str, stage: Stage) -> Response:
        signal = store.parts.signals.next_on(store.meeting_of(nonce))
        standing = store.wait(nonce, stage)
        return (
            _answer(standing)
            if standing.stage != stage
            else Delayed(_answer(standing), signal, wire.WAIT_SECONDS)
        )

    def events(watch: Watch, may_wait: bool) -> Response:
        signal = store.next_commit(watch)
        page = store.events(watch, may_wait)
        return (
            Delayed(_answer(page), signal, wire.WAIT_SECONDS)
            if may_wait and not page.events
            else _answer(page)
        )

    def handle(call: str, exchange: Exchange) -> Response | None:
        arguments = wire.read_arguments(call, exchange.body)
        if call == "put_pack":
            arguments += (exchange.body,)
        elif exchange.body.readinto(scratch(1)):
            raise InvalidDataError(f"the body is longer than the arguments of {call}")
        if call == "wait":
            return wait(*arguments)
        if call == "events":
            return events(*arguments)
        if call != "read":
            return _answer(getattr(store, call)(*arguments))
        with store.read(*arguments) as reader:
            channel = exchange.respond(
                sum(stop - start for start, stop in reader.ranges), {"content-type": wire.MEDIA_TYPE}
            )
            channel.write_ranges(reader)
        return None

    async def endpoint(request: Request) -> Response:
        call = request.path_params["call"]
        if call not in wire.CALLS:
            raise Error(f"this server has no call {call!r}; it is older than the client")
        return Threaded(workers, functools.partial(handle, call), streams=call == "read")

    return Route(f"{wire.ROUTE}/{{call}}", endpoint, methods=["POST"], include_in_schema=False)
