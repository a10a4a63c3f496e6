"""The error family. Each member also extends the built-in that fits, and knows its wire form."""

from collections.abc import Sequence
from typing import ClassVar


class Error(Exception):
    """The base of every error that Tensorhold raises."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500


class NotFoundError(Error, FileNotFoundError, LookupError):
    """No such name, version, step or key."""

    code = "not-found"
    status = 404


class NoVersionError(NotFoundError):
    """The name has no version at all."""

    code = "no-version"


class InvalidDataError(Error, ValueError):
    """The input is malformed, contradicts itself or is past a limit."""

    code = "invalid-data"
    status = 400


class UnsupportedError(InvalidDataError, TypeError):
    """A value of a type that cannot be stored, or cannot be given back in the form asked for."""

    code = "unsupported"


class CorruptError(Error, OSError):
    """Stored bytes are missing, or differ from what their writer sent."""

    code = "corrupt"


class ConflictError(Error, RuntimeError):
    """The request clashes with something else that happened."""

    code = "conflict"
    status = 409


class UnhealthyError(Error, RuntimeError):
    """There are versions, but each has NaN or is damaged."""

    code = "unhealthy"
    status = 409


class MissedEventsError(Error, LookupError):
    """A watcher is further behind than the server remembers."""

    code = "missed-events"
    status = 410


class DeniedError(Error, PermissionError):
    """The token is missing, wrong, expired or revoked."""

    code = "denied"
    status = 401


class ForbiddenError(DeniedError):
    """The token is good, but not for this name or this call."""

    code = "forbidden"
    status = 403


class NoSpaceError(Error, OSError):
    """The server has no room."""

    code = "no-space"
    status = 507


class DeadlineError(Error, TimeoutError):
    """The other side made no progress in time."""

    code = "deadline"
    status = 408


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached or cannot serve just now."""

    code = "unavailable"
    status = 503


_KINDS: list[type[Error]] = [Error, ForbiddenError, NoVersionError, UnsupportedError, *Error.__subclasses__()]
BY_CODE = {kind.code: kind for kind in _KINDS}


def some(items: Sequence[str], most: int = 5) -> str:
    """The first few items, quoted for a message."""
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def some_tensors(keys: list[str]) -> str:
    """As `some`, where a lone tensor has the empty key."""
    return "the tensor" if keys == [""] else some(keys)
