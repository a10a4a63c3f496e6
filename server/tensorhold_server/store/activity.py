"""What this process is working on, so that collection leaves it alone."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from tensorhold_server.catalog import clock


class Activity:
    """Uploads, versions and blobs by id. Noting one here is what spares a read a write to the catalog."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy: Counter[str] = Counter()
        self._claimed: set[str] = set()
        self._last_seen: dict[str, float] = {}
        self._last_busy = 0.0

    @contextlib.contextmanager
    def on(self, *ids: str) -> Iterator[None]:
        with self._lock:
            self._busy.update(ids)
        try:
            yield
        finally:
            with self._lock:
                self._last_busy = time.monotonic()
                for each in ids:
                    self._last_seen[each] = clock.now()
                    self._busy[each] -= 1
                    if not self._busy[each]:
                        del self._busy[each]

    @contextlib.contextmanager
    def alone_on(self, subject: str) -> Iterator[bool]:
        """Yields whether no other thread is in here with this subject."""
        with self._lock:
            alone = subject not in self._claimed
            self._claimed.add(subject)
        try:
            yield alone
        finally:
            if alone:
                self._claimed.remove(subject)

    def alone_among_servers(self, subject: str) -> contextlib.AbstractContextManager[bool]:
        """As `alone_on`, for work that other servers need not repeat, though it would do no harm."""
        return self.alone_on(subject)

    def known_until(self, now: float) -> float:
        """Up to which moment `last_seen` knows all."""
        return now

    def at_rest(self, doomed: dict[str, bool]) -> list[str]:
        """Those of these blobs that nobody is writing. Each comes with whether it is known to be written."""
        return [key for key in doomed if not self.is_busy(key)]

    def touch(self, subject: str) -> None:
        """Keep it from collection for work that, unlike a transfer, nothing should give way to."""
        with self._lock:
            self._last_seen[subject] = clock.now()

    def is_busy(self, subject: str) -> bool:
        return subject in self._busy

    def quiet_seconds(self) -> float:
        return 0 if self._busy else time.monotonic() - self._last_busy

    def last_seen(self, subject: str) -> float:
        with self._lock:
            return clock.now() if subject in self._busy else self._last_seen.get(subject, 0)

    def forget_before(self, moment: float) -> None:
        with self._lock:
            self._last_seen = {subject: seen for subject, seen in self._last_seen.items() if seen >= moment}
