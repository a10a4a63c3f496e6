"""The routes that take a file in and give a file out."""

import functools
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tensorhold_server.handling.queries import DeleteQuery, DownloadQuery, UploadQuery
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest import downloads, uploads
from tensorhold_server.rest.description import GIVES_FILE, TAKES_FILE
from tensorhold_server.rest.exchange import Threaded
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import as_json


def data_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1/data")

    @router.put("/{name:path}", status_code=201, openapi_extra=TAKES_FILE)
    @router.post("/{name:path}", status_code=201, openapi_extra=TAKES_FILE)
    async def put(
        store: Admitted, name: str, request: Request, query: Annotated[UploadQuery, Query()]
    ) -> Response:
        """Store the body, a tensor file, as the next version of a name."""
        uploads.refuse_unsupported(request.headers)
        await workers.ask(store.vet, draft := query.draft(name))
        receive = functools.partial(uploads.receive, store, draft, query, request.headers)
        return Threaded(workers, lambda exchange: as_json(receive(exchange), 201))

    @router.head("/{name:path}", responses=GIVES_FILE)
    @router.get("/{name:path}", responses=GIVES_FILE)
    async def get(
        store: Admitted, name: str, request: Request, query: Annotated[DownloadQuery, Query()]
    ) -> Response:
        """Give a version, or a part of one, as a file."""
        send = functools.partial(
            downloads.send, store, name, query, request.headers, request.method == "HEAD"
        )
        return Threaded(workers, send, streams=True)

    @router.delete("/{name:path}")
    async def delete(store: Admitted, name: str, query: Annotated[DeleteQuery, Query()]) -> Response:
        """Delete one version, those with a step, or all of a name."""
        return Threaded(workers, lambda _: as_json({"deleted": store.delete(query.ref(name), query.all)}))

    return router
