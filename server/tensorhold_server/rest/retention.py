"""The routes for rules and holds."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tensorhold.model.versions import Keep
from tensorhold_server.handling import queries
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import answer
from tensorhold_server.store import Store


def retention_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def replace(store: Store, name: str, keep: Keep | None) -> object:
        store.set_rule(name, keep)
        return {"keep": keep}

    @router.get("/keep/{name:path}")
    async def rule(store: Admitted, name: str, _: Annotated[queries.Query, Query()]) -> Response:
        """Give a name's rule."""
        return answer(workers, lambda: {"keep": store.rule(name)})

    @router.put("/keep/{name:path}")
    async def set_rule(store: Admitted, name: str, query: Annotated[queries.KeepQuery, Query()]) -> Response:
        """Replace a name's rule. The versions with a step that it does not keep are deleted."""
        return answer(workers, lambda: replace(store, name, Keep(query.last, query.every, query.best)))

    @router.delete("/keep/{name:path}")
    async def clear_rule(store: Admitted, name: str, _: Annotated[queries.Query, Query()]) -> Response:
        """Clear a name's rule, so that its versions with a step all stay."""
        return answer(workers, lambda: replace(store, name, None))

    @router.post("/holds/{name:path}", status_code=201)
    async def hold(store: Admitted, name: str, query: Annotated[queries.HoldQuery, Query()]) -> Response:
        """Keep a version from retention for a time."""
        return answer(workers, lambda: store.hold(query.ref(name), query.seconds), 201)

    @router.delete("/holds/{name:path}")
    async def release(store: Admitted, name: str, query: Annotated[queries.IdQuery, Query()]) -> Response:
        """End a hold early."""

        def end() -> object:
            store.release(name, query.id)
            return {"released": query.id}

        return answer(workers, end)

    return router
