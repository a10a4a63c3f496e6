"""A thread for work that goes on beside the requests."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tensorhold.model.errors import Error
from tensorhold_server.store.parts import log


@contextlib.contextmanager
def chore(
    name: str, work: Callable[[], bool], waiting: threading.Event, pause: float, stopping: threading.Event
) -> Iterator[None]:
    """Call `work` while it says that there is more, then again after `pause` or once `waiting` is set."""

    def run() -> None:
        while not stopping.is_set():
            try:
                while not stopping.is_set() and work():
                    pass
            except Exception as error:
                if not stopping.is_set():
                    trace = not isinstance(error, Error)
                    log.error(f"the {name} failed, and will try again", error=str(error), exc_info=trace)
                stopping.wait(pause)
            if not stopping.is_set():
                waiting.wait(pause)
                waiting.clear()

    thread = threading.Thread(target=run, name=name)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        waiting.set()
        thread.join()
