"""The pages of events as one stream. The cursor is here, so a server may restart between any two calls."""

import time
from collections.abc import Iterator

from tensorhold.model.service import Service
from tensorhold.model.watching import Event, Watch


def follow(service: Service, watch: Watch, timeout: float | None) -> Iterator[Event]:
    """The watch begins with this call, not with the first `next`."""
    watch.after = service.start_watch(watch)
    return _events(service, watch, timeout)


def _events(service: Service, watch: Watch, timeout: float | None) -> Iterator[Event]:
    quiet_since = time.monotonic()
    while True:
        # An empty page may have been held back, so only one asked for after the time is up ends the stream.
        is_last = timeout is not None and time.monotonic() - quiet_since >= timeout
        page = service.events(watch, not is_last)
        watch.after = page.next
        yield from page.events
        if page.events:
            quiet_since = time.monotonic()
        elif is_last:
            return
