"""A last check as the process ends, which can still turn its status into a failure."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_STATUS = 1


class ExitCheck:
    """Runs `check` after the user's exit handlers. If that returns false, the status is 1."""

    def __init__(self, check: Callable[[], bool]) -> None:
        self._check = check
        self._armed_in = 0

    def arm(self) -> None:
        """It may be called at any time, even from an exit handler, and is needed again after a fork."""
        if self._armed_in == os.getpid():
            return
        self._armed_in = os.getpid()
        # atexit lets go of the arguments once every handler has run, in whatever order they were registered.
        atexit.register(id, _WhenDropped(self._after_handlers))
        if _is_multiprocessing_child():
            from multiprocessing.util import Finalize

            Finalize(None, self._after_target, exitpriority=-sys.maxsize)

    def _after_target(self) -> None:
        # Older Pythons run no exit handlers in a forked child. They come here while the main thread is
        # alive and an exception still decides the status.
        if threading.main_thread().is_alive() and not self._check():
            sys.exit(_STATUS)

    def _after_handlers(self) -> None:
        if self._check():
            return
        if not _is_multiprocessing_child():
            # An exception would be ignored by now. C's exit handlers come after Python has closed its files.
            libc: Any = ctypes.CDLL(None)
            if libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_STATUS), None) == 0:
                return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(_STATUS)


class _WhenDropped:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
