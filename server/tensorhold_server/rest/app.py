"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tensorhold.model.errors import InvalidDataError, NotFoundError
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.queries import explain_faults
from tensorhold_server.handling.readiness import Readiness
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.calls import call_route
from tensorhold_server.rest.data import data_routes
from tensorhold_server.rest.description import completed
from tensorhold_server.rest.events import event_routes
from tensorhold_server.rest.gate import Gate, problem
from tensorhold_server.rest.inspection import inspection_routes
from tensorhold_server.rest.listings import listing_routes
from tensorhold_server.rest.monitoring import monitoring_routes
from tensorhold_server.rest.overview import overview_routes
from tensorhold_server.rest.page import add_page
from tensorhold_server.rest.placement import placement_routes
from tensorhold_server.rest.retention import retention_routes
from tensorhold_server.rest.tokens import token_routes


def create_app(access: Access, readiness: Readiness, workers: Workers) -> FastAPI:
    app = FastAPI(
        title="Tensorhold",
        version=version("tensorhold"),
        redirect_slashes=False,
        # FastAPI's own pages load scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    app.router.routes.insert(0, call_route(workers))
    app.include_router(data_routes(workers))
    app.include_router(listing_routes(workers))
    app.include_router(inspection_routes(workers))
    app.include_router(retention_routes(workers))
    app.include_router(placement_routes(workers))
    app.include_router(event_routes(workers))
    app.include_router(token_routes(workers))
    app.include_router(monitoring_routes(readiness, workers))
    app.include_router(overview_routes(workers))
    add_page(app, is_open=access.is_open)
    app.add_middleware(Gate, access=access)
    app.openapi = completed(app.openapi)  # type: ignore[method-assign]

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        return problem(400, InvalidDataError.code, explain_faults(error.errors()))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = NotFoundError.code if error.status_code == 404 else InvalidDataError.code
        detail = f"there is no route {request.method} {request.scope['path']}; see /openapi.json"
        return problem(error.status_code, code, detail, error.headers)

    return app
