"""What every call of the client goes through: its connections, and how long it waits."""

import os
from typing import Self

from tensorhold.model.errors import DeadlineError, InvalidDataError
from tensorhold.model.versions import whole_number
from tensorhold.transports.choice import transport_for
from tensorhold.transports.remote import RemoteService
from tensorhold.transports.retry import RetryingService

SCHEME = "th://"
DEFAULT_URL = "http://127.0.0.1:7470"
DEFAULT_TIMEOUT = 120.0
DEFAULT_RANK_TIMEOUT = 600.0
_FIRST_CONTACT_SECONDS = 2.0
"""A server that was never reached is more likely absent than restarting, so the default gives up early."""


def bare_name(name: str) -> str:
    return name.removeprefix(SCHEME) if isinstance(name, str) else name


def server_url(url: str | None) -> str:
    return (url or os.environ.get("TENSORHOLD_URL") or DEFAULT_URL).strip().rstrip("/")


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
        raise InvalidDataError(f"timeout is a number of seconds above 0 and up to a million, not {timeout!r}")
    return timeout


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        connections: int | None = None,
    ) -> None:
        url = server_url(url)
        if not isinstance(token, str | None):
            raise InvalidDataError(
                f"token is text, such as a new token's .secret, not {type(token).__name__}"
            )
        token = token or os.environ.get("TENSORHOLD_TOKEN", "")
        ca = ca or os.environ.get("TENSORHOLD_CA", "").strip()
        ca_file = os.path.abspath(os.path.expanduser(ca)) if ca else None
        self._pool, self._transport = transport_for(url, token.strip() or None, ca_file)
        self._timeout = checked_timeout(timeout)
        self._connections = whole_number("connections", connections, 1) or self._pool.connections

    def close(self) -> None:
        """Close the idle connections. The client can still be used."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._pool.url!r})"

    def _patience(self, timeout: float | None) -> float:
        return timeout or self._timeout or DEFAULT_RANK_TIMEOUT

    def _service(self, timeout: float | None = None) -> RemoteService:
        chosen = checked_timeout(timeout) or self._timeout
        total = chosen or DEFAULT_TIMEOUT
        # Half, so that a connection that died silently leaves time to try another.
        stall = total / 2

        def patience(failure: Exception) -> float:
            if chosen is None and not self._pool.has_connected:
                return _FIRST_CONTACT_SECONDS
            return total - stall if isinstance(failure, DeadlineError) else total

        return RetryingService(self._transport(stall), patience)
