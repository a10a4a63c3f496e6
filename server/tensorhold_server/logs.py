"""The log: one line for each event, on standard error."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor

from tensorhold_server.settings import LogFormat, LogLevel


def _as_plain_text(_: object, __: str, event: EventDict) -> EventDict:
    """Paths and errors hold clients' text, and logfmt would pass a terminal's escapes on."""
    return {
        key: repr(value)[1:-1] if isinstance(value, str) and not value.isprintable() else value
        for key, value in event.items()
    }


def configure(form: LogFormat, level: LogLevel) -> None:
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.format_exc_info,
    ]
    if form == "json":
        processors.append(structlog.processors.JSONRenderer(default=str))
    else:
        processors += [
            _as_plain_text,
            structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"]),
        ]
    structlog.configure(
        processors,
        structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # gRPC's core writes past all this, in a form of its own, and would tell of each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    of_libraries = logging.StreamHandler()
    formatter = structlog.stdlib.ProcessorFormatter
    of_libraries.setFormatter(formatter(processors=[formatter.remove_processors_meta, *processors]))
    logging.basicConfig(handlers=[of_libraries], level=logging.WARNING)
