"""Wake-ups for those who wait without a thread. They only save time: the catalog has the truth."""

import threading
import weakref
from concurrent.futures import Future


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: weakref.WeakKeyDictionary[Future[None], str] = weakref.WeakKeyDictionary()

    def next_on(self, topic: str) -> Future[None]:
        """Take it before looking at the catalog, so that no change falls in between."""
        signal: Future[None] = Future()
        with self._lock:
            self._waiting[signal] = topic
        return signal

    def notify(self, topic: str) -> None:
        with self._lock:
            woken = [signal for signal, awaited in self._waiting.items() if awaited == topic]
            for signal in woken:
                del self._waiting[signal]
        for signal in woken:
            if signal.set_running_or_notify_cancel():
                signal.set_result(None)
