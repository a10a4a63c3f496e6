"""What is kept of each request, on either port: its id in the log, and its outcome in the metrics."""

import os
import re
import time

import structlog

from tensorhold.model.errors import DeniedError, Error
from tensorhold_server import metrics
from tensorhold_server.store.parts import log

ID_KEY = "x-request-id"
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:=-]{1,128}")


class Visit:
    """Make it in the request's own task, and call `end` there. A proxy may have given it an id."""

    def __init__(self, transport: str, path: str, given_id: str) -> None:
        self.id = given_id if _PLAIN_ID.fullmatch(given_id) else os.urandom(8).hex()
        self.outcome = "ok"
        self._transport = transport
        self._path = path
        self._start = time.perf_counter()
        structlog.contextvars.clear_contextvars()  # a connection's next task inherits them
        structlog.contextvars.bind_contextvars(request_id=self.id)
        metrics.UNDER_WAY.inc()

    def reported(self, failure: Exception, *, in_mid_answer: bool = False) -> Error:
        """What the client is told. The server's own faults are logged, and their details stay there."""
        error = failure
        if not isinstance(error, Error):
            error = Error(f"the server failed; its log has the details under request_id {self.id}")
        self.outcome = error.code
        if in_mid_answer or error.status >= 500:
            trace = None if error is failure else failure
            log.error("a request failed", path=self._path, error=str(error), exc_info=trace)
        elif isinstance(error, DeniedError):
            log.warning("a request was denied", path=self._path, error=str(error))
        return error

    def end(self, operation: str) -> None:
        """`operation` is one of a fixed few, never the client's own text."""
        seconds = time.perf_counter() - self._start
        metrics.UNDER_WAY.dec()
        metrics.count_request(self._transport, operation, self.outcome, seconds)
        log.debug(
            "answered", operation=operation, path=self._path, outcome=self.outcome, seconds=round(seconds, 6)
        )
