"""The routes that describe what is stored."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from tensorhold.model.versions import Info
from tensorhold_server.rest.exchange import Threaded, Workers
from tensorhold_server.rest.queries import NamesQuery, VersionQuery, VersionsQuery
from tensorhold_server.store import Store


def as_json(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document) + b"\n", status, media_type="application/json")


def listing_routes(store: Store, workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def answer(make: Callable[[], object]) -> Response:
        return Threaded(workers, lambda _: as_json(make()))

    @router.get("/info/{name:path}")
    async def info(name: str, query: Annotated[VersionQuery, Query()]) -> Response:
        """Describe a version and each of its tensors."""

        def describe() -> Info:
            opened = store.open(query.ref(name), False)
            return Info.of(opened.version, opened.manifest())

        return answer(describe)

    @router.get("/names")
    async def names(query: Annotated[NamesQuery, Query()]) -> Response:
        """List the names that have a version."""
        return answer(lambda: store.names(query.prefix, query.after, query.limit))

    @router.get("/versions/{name:path}")
    async def versions(name: str, query: Annotated[VersionsQuery, Query()]) -> Response:
        """List the versions of a name, oldest first."""
        return answer(lambda: store.versions(name, query.after, query.limit))

    return router
