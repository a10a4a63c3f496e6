"""The routes that look into versions: statistics, diffs, histories and heat maps."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tensorhold.formats.json_arrays import spelled
from tensorhold.model.errors import UnavailableError
from tensorhold.model.inspection import HistoryPage, Pending
from tensorhold.model.versions import Ref
from tensorhold_server.handling import queries
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import as_json

T = TypeVar("T")

_PENDING: dict[int | str, dict[str, Any]] = {
    202: {"description": "`wait` ran out. The work is kept: ask again, for the `versions` that are given."}
}


class _Work:
    """One request's calls. Each is short, so the work ends soon after its client has left."""

    def __init__(self, workers: Workers, request: Request, query: queries.WorkQuery) -> None:
        self._workers, self._request = workers, request
        self._until = time.monotonic() + (math.inf if query.wait is None else query.wait)

    async def run(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers.transfers, call, *arguments)

    async def goes_on(self) -> bool:
        if self._workers.patience.stopping:
            raise UnavailableError("the server is stopping")
        return time.monotonic() < self._until and not await self._request.is_disconnected()

    async def respond(self, document: object, status: int = 200) -> Response:
        return await self.run(lambda: as_json(spelled(document), status))

    async def finish(self, call: Callable[..., object], refs: list[Ref], ask: object) -> Response:
        while isinstance(answer := await self.run(call, *refs, ask), Pending):
            if not await self.goes_on():
                return await self.respond(answer._asdict(), 202)
            refs = answer.refs
        return await self.respond(answer)


def inspection_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/stats/{name:path}", responses=_PENDING)
    async def stats(
        request: Request, store: Admitted, name: str, query: Annotated[queries.StatsQuery, Query()]
    ) -> Response:
        """Give the statistics of a version's tensors, in the tree's order."""
        return await _Work(workers, request, query).finish(store.stats, [query.ref(name)], query.ask())

    @router.get("/diff/{name:path}", responses=_PENDING)
    async def diff(
        request: Request, store: Admitted, name: str, query: Annotated[queries.DiffQuery, Query()]
    ) -> Response:
        """Compare a version with an older one, or with one of another name."""
        return await _Work(workers, request, query).finish(store.diff, query.refs(name), query.ask())

    @router.get("/heat-map/{name:path}", responses=_PENDING)
    async def heat_map(
        request: Request, store: Admitted, name: str, query: Annotated[queries.HeatMapQuery, Query()]
    ) -> Response:
        """Give a tensor as a matrix, pooled into cells."""
        return await _Work(workers, request, query).finish(store.heat_map, [query.ref(name)], query.ask())

    @router.get("/history/{name:path}")
    async def history(
        request: Request, store: Admitted, name: str, query: Annotated[queries.HistoryQuery, Query()]
    ) -> Response:
        """Give one tensor's statistics in each version, oldest first. `wait` may cut a page short."""
        work, ref, ask = _Work(workers, request, query), Ref(name), query.ask()
        page = await work.run(store.history, ref, ask)
        while page.next is not None and (left := ask.limit - len(page.points)) and await work.goes_on():
            more = await work.run(
                store.history, ref, msgspec.structs.replace(ask, after=page.next, limit=left)
            )
            page = HistoryPage(page.points + more.points, more.next)
        return await work.respond(page)

    return router
