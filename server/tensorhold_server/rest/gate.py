"""What every request passes through: its id, the token check, and the turning of errors into documents."""

import contextlib
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated

import msgspec
from fastapi import Depends, Request
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorhold.model.errors import (
    DeniedError,
    Error,
    ForbiddenError,
    InvalidDataError,
    NotFoundError,
    UnavailableError,
)
from tensorhold.transports.wire import CALLS, PROBLEM_MEDIA_TYPE, Problem
from tensorhold_server.handling.access import Access
from tensorhold_server.handling.visits import ID_KEY, Visit
from tensorhold_server.rest import page
from tensorhold_server.rest.protocol import Link
from tensorhold_server.store import Store

PUBLIC_PATHS = ("/healthz", "/readyz", "/openapi.json", *page.PATHS)
_MAX_DETAIL_CHARACTERS = 6000
_STORE = "tensorhold.store"
_OUTCOMES: dict[int, type[Error]] = {kind.status: kind for kind in (NotFoundError, UnavailableError)}
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


def problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    if len(detail) > _MAX_DETAIL_CHARACTERS:  # it quotes the input, and ends with the cause or the way out
        detail = f"{detail[: _MAX_DETAIL_CHARACTERS // 2]} ... {detail[-_MAX_DETAIL_CHARACTERS // 2 :]}"
    document = msgspec.json.encode(Problem(HTTPStatus(status).phrase, status, detail, code))
    return Response(document + b"\n", status, headers, PROBLEM_MEDIA_TYPE)


def _operation(scope: Scope) -> str:
    if (call := scope.get("path_params", {}).get("call")) in CALLS:
        return str(call)
    route = scope.get("route")
    if route and scope["method"] in (getattr(route, "methods", None) or ()):
        return f"{scope['method']} {route.path_format}"
    return "other"


def _refuse_other_sites(headers: Headers) -> None:
    """Any page in a browser on this host can reach loopback, and without a token nothing else stops it."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _LOOPBACK.fullmatch(host) or (origin is not None and origin.partition("://")[2] != host):
        raise ForbiddenError(
            "a server without a token answers only to localhost, and not to other sites' pages"
        )


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        link, headers, started = Link.of(scope), Headers(scope=scope), False
        visit = Visit("http", scope["path"], headers.get(ID_KEY, ""))

        with contextlib.ExitStack() as closing:
            closing.callback(lambda: visit.end(_operation(scope)))

            async def watched_send(message: Message) -> None:
                nonlocal started
                if not started:
                    message["headers"] = [*message["headers"], (ID_KEY.encode(), visit.id.encode())]
                    if message["status"] >= 400:
                        if visit.outcome == "ok":
                            visit.outcome = _OUTCOMES.get(message["status"], InvalidDataError).code
                        if link.body_pending:
                            closing.enter_context(link.closing_gently())
                started = True
                await send(message)

            try:
                await self._admit(scope, headers)
                await self._app(scope, receive, watched_send)
            except Exception as failure:
                error = visit.reported(failure, in_mid_answer=started)
                if started:
                    link.cut()
                else:
                    challenge = {"www-authenticate": "Bearer"} if error.status == DeniedError.status else None
                    await problem(error.status, error.code, str(error), challenge)(
                        scope, receive, watched_send
                    )

    async def _admit(self, scope: Scope, headers: Headers) -> None:
        if self._access.is_open:
            _refuse_other_sites(headers)
        if scope["path"] not in PUBLIC_PATHS:
            scope[_STORE] = await self._access.store_for(headers.get("authorization", ""))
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
