"""What every request passes through: the token check, and the turning of errors into problem documents."""

import contextlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated

import msgspec
from fastapi import Depends, Request
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorhold.model.errors import DeniedError, InvalidDataError
from tensorhold.transports.wire import PROBLEM_MEDIA_TYPE, Problem
from tensorhold_server.handling.access import Access, reported
from tensorhold_server.rest import page
from tensorhold_server.rest.protocol import Link
from tensorhold_server.store import Store

_PUBLIC_PATHS = ("/healthz", "/readyz", "/openapi.json", *page.FILES)
_STORE = "tensorhold.store"


def problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    document = msgspec.json.encode(Problem(HTTPStatus(status).phrase, status, detail, code))
    return Response(document + b"\n", status, headers, PROBLEM_MEDIA_TYPE)


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        link, started = Link.of(scope), False

        with contextlib.ExitStack() as closing:

            async def watched_send(message: Message) -> None:
                nonlocal started
                if not started and link.body_pending and message["status"] >= 400:
                    closing.enter_context(link.closing_gently())
                started = True
                await send(message)

            try:
                self._admit(scope)
                await self._app(scope, receive, watched_send)
            except Exception as failure:
                error = reported(failure, scope["path"], in_mid_answer=started)
                if started:
                    link.cut()
                else:
                    challenge = {"www-authenticate": "Bearer"} if isinstance(error, DeniedError) else None
                    await problem(error.status, error.code, str(error), challenge)(
                        scope, receive, watched_send
                    )

    def _admit(self, scope: Scope) -> None:
        if scope["path"] not in _PUBLIC_PATHS:
            scope[_STORE] = self._access.store_for(Headers(scope=scope).get("authorization", ""))
        # The router would drop a trailing newline, and take the rest for another name.
        if not scope["path"].isprintable():
            raise InvalidDataError(f"the path {scope['path']!r} has a character that no name has")
        if scope["query_string"]:
            query = QueryParams(scope["query_string"])
            if len(query) != len(query.multi_items()):
                raise InvalidDataError("a parameter is given twice")


async def admitted_store(request: Request) -> Store:
    store: Store = request.scope[_STORE]
    return store


Admitted = Annotated[Store, Depends(admitted_store)]
"""As a route's parameter, the store that serves the request's token."""
