"""Who is served by what, and what a client is told of a failure."""

import secrets

from tensorhold.model.errors import DeniedError, Error
from tensorhold_server.catalog import events
from tensorhold_server.store import Store
from tensorhold_server.store.parts import log


class Access:
    """The ports have no other way to the store."""

    def __init__(self, store: Store, token: str) -> None:
        self._store = store
        self._token = token.encode()

    def store_for(self, authorization: str) -> Store:
        """The store that serves a request with this header or metadata. It runs on the event loop."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise DeniedError(
                "a token is needed: set TENSORHOLD_TOKEN, or send 'Authorization: Bearer TOKEN'. "
                "The server says at start where its token is"
            )
        if not secrets.compare_digest(token.strip().encode(errors="replace"), self._token):
            raise DeniedError("the token is wrong")
        return self._store

    def obstacle(self) -> str | None:
        """Why the store takes no saves, if so. Anyone may ask, so it names no address or user."""
        parts, part = self._store.parts, "the catalog"
        try:
            with parts.catalog.reading() as db:
                events.last_id(db)
            part = "storage"
            parts.blobs.probe()
        except Error as error:
            log.warning("not ready", error=str(error))
            return f"{part} cannot be used just now; the server's log says why"
        return "the catalog needs `tensorhold fsck --rebuild`" if parts.disagreement else None


def reported(failure: Exception, path: str, *, in_mid_answer: bool = False) -> Error:
    """What the client is told. The server's own faults are logged, and their details stay there."""
    error = failure if isinstance(failure, Error) else Error("the server failed; its log has the details")
    if in_mid_answer or error.status >= 500:
        log.error(
            "a request failed", path=path, error=str(error), exc_info=None if error is failure else failure
        )
    return error
