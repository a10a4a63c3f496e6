"""The FastAPI application."""

import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tensorhold.model.errors import InvalidDataError, NotFoundError
from tensorhold_server.rest.calls import call_route
from tensorhold_server.rest.data import data_routes
from tensorhold_server.rest.events import event_routes
from tensorhold_server.rest.exchange import Workers
from tensorhold_server.rest.gate import Gate, problem
from tensorhold_server.rest.listings import as_json, listing_routes
from tensorhold_server.rest.placement import placement_routes
from tensorhold_server.rest.readiness import readiness_routes
from tensorhold_server.rest.retention import retention_routes
from tensorhold_server.store import Store


def create_app(store: Store, workers: Workers, token: str) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await workers.close()

    app = FastAPI(
        title="Tensorhold",
        version=version("tensorhold"),
        lifespan=lifespan,
        redirect_slashes=False,
        # These pages load scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    app.router.routes.insert(0, call_route(store, workers))
    app.include_router(data_routes(store, workers))
    app.include_router(listing_routes(store, workers))
    app.include_router(retention_routes(store, workers))
    app.include_router(placement_routes(store, workers))
    app.include_router(event_routes(store, workers))
    app.include_router(readiness_routes(store, workers))
    app.add_middleware(Gate, token=token)

    @app.get("/healthz")
    async def healthz() -> Response:
        """Whether the process answers."""
        return as_json({"status": "ok"})

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        faults = [
            f"{fault['loc'][-1]!r} is not a parameter of this route"
            if fault["type"] == "extra_forbidden"
            else f"the parameter {fault['loc'][-1]!r} is wrong: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        ]
        return problem(400, InvalidDataError.code, "; ".join(faults))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = NotFoundError.code if error.status_code == 404 else InvalidDataError.code
        detail = f"there is no route {request.method} {request.scope['path']}; see /openapi.json"
        return problem(error.status_code, code, detail, error.headers)

    return app
