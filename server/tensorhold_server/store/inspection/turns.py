"""Work that a user waits for: in short turns, one at a time, and giving way to transfers."""

import threading
import time

from tensorhold_server.store.activity import Activity

TURN_SECONDS = 0.4
_QUIET_SECONDS = 0.05
_REST_RATIO = 3
"""Beside a save or a load it takes a quarter of one core."""


class Turn:
    """One call's share of the work. A call that finds all it needs never takes it, and waits for nobody."""

    def __init__(self, lock: threading.Lock, activity: Activity) -> None:
        self._lock, self._activity = lock, activity
        self._is_taken = False
        self._began = self._working_since = time.monotonic()

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._began >= TURN_SECONDS

    def take(self) -> bool:
        """Whether to read on. Once the turn has come, the first answer is yes, so every turn gets further."""
        if self._is_taken:
            return not self.is_over
        self._is_taken = self._lock.acquire(timeout=TURN_SECONDS)
        if self._is_taken:
            self._began = self._working_since = time.monotonic()
        return self._is_taken

    def pace(self) -> None:
        if self._activity.quiet_seconds() < _QUIET_SECONDS:
            time.sleep(min(_REST_RATIO * (time.monotonic() - self._working_since), TURN_SECONDS))
        self._working_since = time.monotonic()

    def close(self) -> None:
        if self._is_taken:
            self._lock.release()
