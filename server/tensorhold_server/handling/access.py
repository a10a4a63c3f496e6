"""Who is served by what."""

import secrets
from typing import cast

import structlog

from tensorhold.model.access import SECRET_START, digest_of, id_of
from tensorhold.model.errors import DeniedError
from tensorhold_server.catalog.grants import ROOT, Grant
from tensorhold_server.handling.guard import Guard
from tensorhold_server.handling.workers import Workers
from tensorhold_server.store import Store


class Access:
    """The ports have no other way to the store. Without a `token` of its own, the server asks for none."""

    def __init__(self, store: Store, token: str | None, workers: Workers) -> None:
        self._store = store
        self._digest = token and digest_of(token)
        self._workers = workers
        self.is_open = token is None

    async def store_for(self, authorization: str) -> Store:
        """The store that serves a request with this header or metadata."""
        return cast(Store, Guard(self._store, await self._grant_for(authorization)))

    async def _grant_for(self, authorization: str) -> Grant:
        if not self._digest:
            return ROOT
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise DeniedError(
                "a token is needed: set TENSORHOLD_TOKEN, or send 'Authorization: Bearer TOKEN'. "
                "The server says at start where its token is"
            )
        if secrets.compare_digest(digest := digest_of(token), self._digest):
            return ROOT
        if not token.startswith(SECRET_START):
            raise DeniedError("the token is wrong")
        # First, so that the log says which token it was that had expired or been revoked.
        structlog.contextvars.bind_contextvars(token_id=id_of(digest))
        return await self._workers.ask(self._store.grant_of, digest)
