"""The routes that the web page needs beyond listings and statistics."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from tensorhold.formats.json_arrays import spelled
from tensorhold_server.handling import queries
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import answer
from tensorhold_server.store.browsing import TreeAsk


class SearchQuery(queries.NamesQuery):
    contains: str = Field("", description="Only the names that have this text. A to Z match either case.")


class UploadsQuery(queries.Query):
    prefix: str = Field("", description="Only those to names that start with this.")


class TreeQuery(queries.VersionQuery, queries.VersionsQuery):
    key: str | None = Field(None, description="The container to list. The default is the top.")
    contains: str = Field(
        "", description="List instead all leaves whose keys have this text, in either case."
    )
    stats: bool = Field(False, description="Add statistics. Ask again until `measuring` is null.")

    def ask(self) -> TreeAsk:
        return TreeAsk(self.key, self.contains, self.stats, self.after, self.limit)


def overview_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/search")
    async def search(store: Admitted, query: Annotated[SearchQuery, Query()]) -> Response:
        """List names, each with its totals and its latest version."""
        return answer(
            workers, lambda: store.summaries(query.prefix, query.contains, query.after, query.limit)
        )

    @router.get("/tree/{name:path}")
    async def tree(store: Admitted, name: str, query: Annotated[TreeQuery, Query()]) -> Response:
        """Describe one node of a version's tree, and list what it holds."""
        return answer(workers, lambda: spelled(store.tree(query.ref(name), query.ask())))

    @router.get("/uploads")
    async def uploads(store: Admitted, query: Annotated[UploadsQuery, Query()]) -> Response:
        """List the saves under way, with the ranks that each is waiting for."""
        return answer(workers, lambda: {"uploads": store.open_uploads(query.prefix)})

    @router.get("/storage")
    async def storage(store: Admitted, _: Annotated[queries.Query, Query()]) -> Response:
        """Give the size of all versions, and the use of the disk, in bytes."""
        return answer(workers, store.storage_use)

    return router
