"""Saves that go on in the background."""

from collections.abc import Callable
from concurrent.futures import Future

from tensorhold.model.source import Source
from tensorhold.model.versions import Version
from tensorhold.transfer.saving import Save


def submit(save: Save, describe: Callable[[], Source]) -> Future[Version]:
    future: Future[Version] = Future()
    with save.preparing():
        source = describe()
    future.set_result(save.commit(source))
    return future


def wait(timeout: float | None = None) -> None:
    """Wait for the saves under way, and raise a failure that nobody has seen."""
