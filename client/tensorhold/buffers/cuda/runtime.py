"""The little of CUDA that copying needs. Addresses, streams and events are plain integers."""

from contextlib import AbstractContextManager
from typing import Protocol

from tensorhold.model.errors import Error

# The driver and the runtime library agree on these.
NON_BLOCKING = 1
"""A stream that does not wait for the default one."""
SLEEPING_EVENT = 1 | 2
"""An event that is waited for without spinning, and keeps no time."""
PORTABLE = 1
"""Memory that is pinned for every GPU."""


class CudaError(Error):
    pass


class Runtime(Protocol):
    """One GPU. Every call is made within `current`, and a failure is one of our errors."""

    def current(self) -> AbstractContextManager[None]: ...

    def pin(self, address: int, size: int) -> None: ...

    def unpin(self, address: int) -> None: ...

    def new_stream(self) -> int: ...

    def new_event(self) -> int: ...

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Start a copy. The addresses themselves say which side is on a GPU."""

    def record(self, event: int, stream: int) -> None: ...

    def wait(self, event: int) -> None:
        """Block until all that came before the event's last record is done."""
