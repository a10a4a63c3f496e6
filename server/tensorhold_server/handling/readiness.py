"""Whether this server should be sent requests. Anyone may ask, so the answer names no address or user."""

import asyncio

from tensorhold.model.errors import Error
from tensorhold_server.catalog import events
from tensorhold_server.handling.workers import Workers
from tensorhold_server.store.parts import Parts, log

_ANSWER_SECONDS = 3


class Readiness:
    def __init__(self, parts: Parts, workers: Workers) -> None:
        self._parts = parts
        self._workers = workers
        self._check: asyncio.Future[str | None] | None = None

    async def obstacle(self) -> str | None:
        """Why not, if so. A full disk is no obstacle, since loads and deletions must still arrive."""
        # Callers share one check, so one that hangs takes one thread.
        if self._check is None or self._check.done():
            self._check = self._workers.ask(self._probe)
        done, _ = await asyncio.wait([self._check], timeout=_ANSWER_SECONDS)
        if self._workers.patience.stopping:
            return "the server is stopping"
        return (
            done.pop().result() if done else f"the catalog or storage has not answered in {_ANSWER_SECONDS} s"
        )

    def _probe(self) -> str | None:
        parts, part = self._parts, "the catalog"
        try:
            with parts.catalog.reading() as db:
                events.last_id(db)
            part = "storage"
            parts.blobs.probe()
        except Error as error:
            log.warning("not ready", error=str(error))
            return f"{part} cannot be used just now; the server's log says why"
        return "the catalog needs `tensorhold fsck --rebuild`" if parts.disagreement else None
