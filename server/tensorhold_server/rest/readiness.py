"""Whether this server should be sent requests. Anyone may ask, so the answer names no address or user."""

import asyncio

from fastapi import APIRouter, Response

from tensorhold.model.errors import UnavailableError
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import problem
from tensorhold_server.rest.listings import as_json

_ANSWER_SECONDS = 3


def readiness_routes(access: Access, workers: Workers) -> APIRouter:
    router = APIRouter()
    check: asyncio.Future[str | None] | None = None

    @router.get("/readyz")
    async def readyz() -> Response:
        """Whether the store takes saves: catalog and storage answer and agree, and it is not stopping."""
        nonlocal check
        if check is None or check.done():  # callers share one, so a check that hangs takes one thread
            check = asyncio.get_running_loop().run_in_executor(workers.quick, access.obstacle)
        done, _ = await asyncio.wait([check], timeout=_ANSWER_SECONDS)
        why = (
            done.pop().result() if done else f"the catalog or storage has not answered in {_ANSWER_SECONDS} s"
        )
        if workers.patience.stopping:
            why = "the server is stopping"
        return problem(503, UnavailableError.code, why) if why else as_json({"status": "ok"})

    return router
