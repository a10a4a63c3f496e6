"""Elements that can only be had all at once, such as those of a compressed or column-major array."""

import threading
from collections.abc import Callable

from tensorhold.model.source import Readable


class DeferredBuffer:
    """Loads at the first read, and lets go once as many bytes were read as there are."""

    view = None

    def __init__(self, load: Callable[[], Readable], size: int) -> None:
        self._load, self._size = load, size
        self._lock = threading.Lock()
        self._loaded: Readable | None = None
        self._unread = 0

    def copy_out(self, offset: int, into: memoryview) -> None:
        with self._lock:
            if self._loaded is None:
                self._loaded, self._unread = self._load(), self._size
            loaded = self._loaded
            self._unread -= len(into)
            if self._unread <= 0:
                self._loaded = None
        loaded.copy_out(offset, into)
