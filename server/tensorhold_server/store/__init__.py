"""The store: `Service` on a catalog and blobs."""

import contextlib
from collections.abc import Iterator

from tensorhold_server.settings import Settings
from tensorhold_server.store.browsing import Browsing
from tensorhold_server.store.collection import collecting
from tensorhold_server.store.folder import locked, open_parts
from tensorhold_server.store.listings import Listings
from tensorhold_server.store.meetings import RankMeetings
from tensorhold_server.store.overview import Overview
from tensorhold_server.store.parts import Parts
from tensorhold_server.store.placer import keeping_places
from tensorhold_server.store.placing import Placing
from tensorhold_server.store.recovery import recover
from tensorhold_server.store.retention import Retention
from tensorhold_server.store.scanning import scanner
from tensorhold_server.store.tokens import Tokens
from tensorhold_server.store.watching import Watching


class Store(RankMeetings, Browsing, Listings, Overview, Placing, Retention, Tokens, Watching):
    """Any number of threads may call it."""


@contextlib.contextmanager
def open_store(settings: Settings) -> Iterator[Store]:
    """Recover from a crash if there was one, and scan, collect and place while open."""
    with recovered(settings) as parts, collecting(parts), scanner(parts), keeping_places(parts):
        yield Store(parts)


@contextlib.contextmanager
def recovered(settings: Settings) -> Iterator[Parts]:
    if settings.is_cluster:
        from tensorhold_server.store import cluster  # its libraries are an extra

        with cluster.open_parts(settings) as parts:
            yield parts
    else:
        with locked(settings.data), open_parts(settings) as parts:
            recover(parts)
            yield parts
