"""The routes for tokens."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from tensorhold.model.access import NewToken, Rights, new_secret
from tensorhold.model.errors import InvalidDataError
from tensorhold_server.handling import queries
from tensorhold_server.handling.workers import Workers
from tensorhold_server.rest.gate import Admitted
from tensorhold_server.rest.listings import as_json


class TokenQuery(queries.Query):
    rights: Rights = Field(description="Each includes those before it.")
    prefix: str = Field("", description="It covers this name and those below it.")
    all: bool = Field(False, description="It covers every name.")
    expires: str | None = Field(None, description="How long it lasts, such as 12h or 30d.")
    note: str = ""


def token_routes(workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1/tokens")

    @router.post("", status_code=201)
    async def create_token(store: Admitted, query: Annotated[TokenQuery, Query()]) -> Response:
        """Make a token. Its secret cannot be shown again."""
        if bool(query.prefix) == query.all:
            raise InvalidDataError("say which names the token covers: either prefix=, or all=true")
        secret, ask = new_secret(query.rights, query.prefix, query.expires, query.note)
        answer = as_json(NewToken.of(await workers.ask(store.create_token, ask), secret), 201)
        answer.headers["cache-control"] = "no-store"
        return answer

    @router.get("")
    async def tokens(store: Admitted, _: Annotated[queries.Query, Query()]) -> Response:
        """List the tokens within the asker's prefix, without their secrets."""
        return as_json({"tokens": await workers.ask(store.tokens)})

    @router.delete("")
    async def revoke_token(store: Admitted, query: Annotated[queries.IdQuery, Query()]) -> Response:
        """End a token, and those that it has made."""
        return as_json({"revoked": await workers.ask(store.revoke_token, query.id)})

    return router
