"""Commits as server-sent events. A stream has a thread only while it asks the catalog."""

import time
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Response
from fastapi.sse import EventSourceResponse, format_sse_event

from tensorhold.model.errors import Error
from tensorhold.model.watching import Watch
from tensorhold.transports.wire import WAIT_SECONDS
from tensorhold_server.handling.queries import EventsQuery
from tensorhold_server.handling.workers import Workers, await_signal
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.store import Store

_PING_SECONDS = 15
"""Proxies drop a connection that is silent for long."""
_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def _frame(kind: str, document: object, cursor: int | None = None) -> bytes:
    data = msgspec.json.encode(document).decode()
    return format_sse_event(data_str=data, event=kind, id=None if cursor is None else str(cursor))


def event_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def stream(store: Store, watch: Watch, timeout: float | None) -> AsyncIterator[bytes]:
        # With this id even a watcher that has been told nothing yet misses nothing when it reconnects.
        yield _frame("cursor", watch.after, watch.after)
        last_commit = last_frame = time.monotonic()
        while not workers.patience.stopping:
            signal = store.next_commit(watch)
            try:
                page = await workers.ask(store.events, watch, False)
            except Error as error:
                yield _frame("error", {"code": error.code, "detail": str(error)})
                return
            watch.after = page.next
            if page.events:
                yield b"".join(_frame("commit", event, event.cursor) for event in page.events)
                last_commit = last_frame = time.monotonic()
                continue
            if time.monotonic() - last_frame > _PING_SECONDS:
                yield _frame("cursor", watch.after, watch.after)
                last_frame = time.monotonic()
            left = WAIT_SECONDS if timeout is None else last_commit + timeout - time.monotonic()
            if left <= 0:
                return
            await await_signal(signal, min(left, WAIT_SECONDS))

    @router.get("/events", responses={200: {"content": {EventSourceResponse.media_type: {}}}})
    async def events(
        store: Admitted,
        query: Annotated[EventsQuery, Query()],
        last_event_id: Annotated[int | None, Header()] = None,
    ) -> Response:
        """Tell each commit to a name, or to the names with a prefix."""
        after = query.after if last_event_id is None else last_event_id
        watch = Watch(query.name, query.prefix, after, query.hold)
        watch.after = await workers.ask(store.start_watch, watch)
        return EventSourceResponse(stream(store, watch, query.timeout), headers=_HEADERS)

    return router
