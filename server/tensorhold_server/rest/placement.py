"""The routes for places."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tensorhold.model.places import parse_place
from tensorhold.model.service import place_version
from tensorhold_server.handling import queries
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import answer


def placement_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.put("/place/{name:path}")
    async def place(store: Admitted, name: str, query: Annotated[queries.PlaceQuery, Query()]) -> Response:
        """Move a version to a place, and answer once it is there."""
        ref, wanted = query.ref(name), parse_place(query.place)
        return answer(workers, lambda: place_version(store, ref, wanted))

    @router.get("/devices")
    async def devices(store: Admitted, _: Annotated[queries.Query, Query()]) -> Response:
        """List the places in memory, each with its budget and its use in bytes."""
        return answer(workers, store.devices)

    return router
