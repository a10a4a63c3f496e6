"""The routes that describe what is stored."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from tensorhold_server.handling.downloads import describe
from tensorhold_server.handling.queries import NamesQuery, VersionQuery, VersionsQuery
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.exchange import Threaded
from tensorhold_server.rest.gate import Admitted


def as_json(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document) + b"\n", status, media_type="application/json")


def answer(workers: Workers, make: Callable[[], object], status: int = 200) -> Response:
    """Make a document, and encode it, off the event loop."""
    return Threaded(workers, lambda _: as_json(make(), status))


def listing_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/info/{name:path}")
    async def info(store: Admitted, name: str, query: Annotated[VersionQuery, Query()]) -> Response:
        """Describe a version and each of its tensors."""
        return answer(workers, lambda: describe(store, query.ref(name)))

    @router.get("/names")
    async def names(store: Admitted, query: Annotated[NamesQuery, Query()]) -> Response:
        """List the names that have a version."""
        return answer(workers, lambda: store.names(query.prefix, query.after, query.limit))

    @router.get("/versions/{name:path}")
    async def versions(store: Admitted, name: str, query: Annotated[VersionsQuery, Query()]) -> Response:
        """List the versions of a name, oldest first."""
        return answer(workers, lambda: store.versions(name, query.after, query.limit))

    return router
