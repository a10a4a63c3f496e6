"""What every request passes through: the token check, and the turning of errors into problem documents."""

import contextlib
import secrets
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorhold.model.errors import DeniedError, Error, InvalidDataError
from tensorhold.transports.wire import PROBLEM_MEDIA_TYPE, Problem
from tensorhold_server.rest.protocol import Link
from tensorhold_server.store.parts import log

_PUBLIC_PATHS = ("/healthz", "/readyz", "/openapi.json")


def problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    document = msgspec.json.encode(Problem(HTTPStatus(status).phrase, status, detail, code))
    return Response(document + b"\n", status, headers, PROBLEM_MEDIA_TYPE)


class Gate:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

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
                error = _as_error(failure)
                if started or error.status >= 500:
                    trace = None if error is failure else failure
                    log.error("a request failed", path=scope["path"], error=str(error), exc_info=trace)
                if started:
                    link.cut()
                else:
                    challenge = {"www-authenticate": "Bearer"} if isinstance(error, DeniedError) else None
                    await problem(error.status, error.code, str(error), challenge)(
                        scope, receive, watched_send
                    )

    def _admit(self, scope: Scope) -> None:
        if scope["path"] not in _PUBLIC_PATHS:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not token.strip():
                raise DeniedError(
                    "a token is needed: set TENSORHOLD_TOKEN, or send 'Authorization: Bearer TOKEN'. "
                    "The server says at start where its token is"
                )
            if not secrets.compare_digest(token.strip().encode("latin-1"), self._token):
                raise DeniedError("the token is wrong")
        # The router would drop a trailing newline, and take the rest for another name.
        if not scope["path"].isprintable():
            raise InvalidDataError(f"the path {scope['path']!r} has a character that no name has")
        if scope["query_string"]:
            query = QueryParams(scope["query_string"])
            if len(query) != len(query.multi_items()):
                raise InvalidDataError("a parameter is given twice")


def _as_error(failure: Exception) -> Error:
    return failure if isinstance(failure, Error) else Error("the server failed; its log has the details")
