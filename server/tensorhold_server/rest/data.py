"""The routes that take a file in and give a file out."""

import contextlib
import itertools
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tensorhold.formats import dense
from tensorhold.model import keys
from tensorhold.model.errors import InvalidDataError, NotFoundError, some
from tensorhold.model.tree.walk import tensor_keys
from tensorhold.model.versions import Draft
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.upload import upload
from tensorhold_server.rest.exchange import Exchange, Threaded, Workers
from tensorhold_server.rest.listings import as_json
from tensorhold_server.rest.queries import DeleteQuery, DownloadQuery, UploadQuery
from tensorhold_server.store import Store


def _chosen_tensor(source: StoredSource, key: str | None) -> int:
    if key is None and type(source.tree) is int:
        return source.tree
    tensors = dict(tensor_keys(source.tree))
    if key is None:
        raise InvalidDataError(
            f"{source.version.label} is a tree; choose a tensor with key=, such as {some(list(tensors), 3)}"
            if tensors
            else f"{source.version.label} has no tensors"
        )
    if key not in tensors:
        raise NotFoundError(
            f"{source.version.label} has no tensor {key!r}{keys.suggestion(key, list(tensors))}"
        )
    return tensors[key]


def data_routes(store: Store, workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1/data")

    @router.put("/{name:path}", status_code=201)
    @router.post("/{name:path}", status_code=201)
    async def put(name: str, request: Request, query: Annotated[UploadQuery, Query()]) -> Response:
        """Store the body, a Paddle dense tensor, as the next version of a name."""
        draft = Draft(name, query.step)
        if "content-range" in request.headers:
            raise InvalidDataError("an upload cannot be resumed (Content-Range); send the whole file")

        def receive(exchange: Exchange) -> Response:
            source = dense.DenseStream(exchange.body, exchange.length)
            return as_json(upload(source, store, draft, workers=2), 201)

        return Threaded(workers, receive)

    @router.head("/{name:path}")
    @router.get("/{name:path}")
    async def get(name: str, request: Request, query: Annotated[DownloadQuery, Query()]) -> Response:
        """Give a tensor as a Paddle dense tensor."""

        def send(exchange: Exchange) -> None:
            source = StoredSource(store, store.open(query.ref(name), False))
            tensor = _chosen_tensor(source, query.key)
            length, chunks = dense.write(source, tensor)
            headers = {
                "etag": f'"{source.version.id}-{tensor}"',
                "tensorhold-version": str(source.version.version),
            }
            if request.method == "HEAD":
                exchange.respond(length, headers)
                return
            with store.parts.activity.on(source.version.id), contextlib.closing(chunks):
                # With the first block checked, damage to a small tensor still gets a proper error.
                first = list(itertools.islice(chunks, 2))
                channel = exchange.respond(length, headers)
                for chunk in itertools.chain(first, chunks):
                    channel.write(chunk)

        return Threaded(workers, send, streams=True)

    @router.delete("/{name:path}")
    async def delete(name: str, query: Annotated[DeleteQuery, Query()]) -> Response:
        """Delete one version, those with a step, or all of a name."""
        return Threaded(workers, lambda _: as_json({"deleted": store.delete(query.ref(name), query.all)}))

    return router
