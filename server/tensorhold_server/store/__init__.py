"""The store: `Service` on a catalog and blobs."""

import contextlib
from collections.abc import Iterator

from tensorhold_server.settings import Settings
from tensorhold_server.store.collection import collecting
from tensorhold_server.store.folder import locked, open_parts
from tensorhold_server.store.listings import Listings
from tensorhold_server.store.meetings import RankMeetings
from tensorhold_server.store.recovery import recover


class Store(RankMeetings, Listings):
    """Any number of threads may call it."""


@contextlib.contextmanager
def open_store(settings: Settings) -> Iterator[Store]:
    """Lock the data folder, recover from a crash if there was one, and collect garbage while open."""
    with locked(settings.data), open_parts(settings) as parts:
        recover(parts)
        with collecting(parts):
            yield Store(parts)
