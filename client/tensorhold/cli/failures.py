"""How a command ends when it fails: a line that says what to do, and an exit code that tells the kind."""

import contextlib
import functools
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tensorhold.cli.output import note
from tensorhold.model import errors

_EXIT_CODES: dict[type[Exception], int] = {
    errors.NotFoundError: 3,
    errors.DeniedError: 4,
    errors.UnavailableError: 5,
    errors.DeadlineError: 5,
    errors.CorruptError: 6,
    errors.UnhealthyError: 6,
    errors.NoSpaceError: 7,
    errors.InvalidDataError: 2,
}
"""The first that fits. Any other failure is 1."""
_WORDING = {
    r"^\[Errno \d+\] ": "",
    r"^the token is wrong$": "the token is wrong; set TENSORHOLD_TOKEN to the server's, "
    "which `tensorhold token show` prints on its account",
    r", or send 'Authorization: Bearer TOKEN'": "",
    r"or set TENSORHOLD_URL$": "or name another with --url or TENSORHOLD_URL",
    r"set lossy to": "pass --lossy to",
    r"choose one by its key": "choose one with --key",
    r"allow_pickle=True( to both save and load)?": "--allow-pickle",
    r"use_binary_format=True": "--format dense",
    r"format='pickle'": "--format pickle",
    r"(?<![\w'])(exclude|dtype|shape|place|step)=(?=[ ,;)]|$)": r"--\1",
}
"""The library's advice is for Python."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (errors.Error, OSError) as error:
        message = str(error)
        for pattern, replacement in _WORDING.items():
            message = re.sub(pattern, replacement, message)
        note(f"tensorhold: {message}")
        sys.exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1))


def tidy_on_signals(command: Callable[..., None]) -> Callable[..., None]:
    """Have SIGTERM and SIGHUP unwind as Ctrl-C does, so that no temporary file or upload is left."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stands
                    signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
            command(**arguments)
            sys.stdout.flush()  # a closed pipe must show while Typer can still end quietly

    return run
