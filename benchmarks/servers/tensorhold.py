"""`tensorhold serve`, with its defaults."""

import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.machine import cpu_seconds
from benchmarks.needs import Need
from benchmarks.rounds import BACKGROUND_WORK
from benchmarks.servers.process import Server, free_port, running

PROGRAM = Path(sys.executable).with_name("tensorhold")
NEED = Need(PROGRAM.exists(), "There is no `tensorhold` beside this Python: `pip install -e '.[server]'`.")
TOKEN = secrets.token_hex(16)


def await_idle(server: Server, seconds: float = 0.3) -> None:
    """Until it has used no CPU for so long. The default outlasts the scan's pause after a transfer."""
    used = None
    while used != (used := cpu_seconds(server.pid)):
        time.sleep(seconds)


def _await_scan(server: Server, ca: Path | None) -> None:
    """The server scans each new version for NaN once the transfers have stopped.

    The statistics of a large one come after its verdict, and only the server's CPU time tells of them.
    """
    import tensorhold

    with tensorhold.Client(server.url.replace(":", "s:" if ca else ":", 1), token=TOKEN, ca=ca) as client:
        for name in client.names():
            while client.versions(name)[-1].health == "unscanned":
                time.sleep(0.02)
    await_idle(server, 0.05)


@contextmanager
def serve(folder: Path, grpc_port: int = 0, ca: Path | None = None, **more_settings: str) -> Iterator[Server]:
    port = free_port()
    command = [PROGRAM, "serve", "--data", folder / "data", "--http-port", str(port)]
    command += ["--grpc-port", str(grpc_port)]
    # A short grace frees replaced versions during the run, which bounds the scratch space.
    settings = {"TENSORHOLD_ADMIN_TOKEN": TOKEN, "TENSORHOLD_READ_GRACE": "5", **more_settings}
    with running(command, folder, port, None if ca else "/healthz", settings) as server:
        BACKGROUND_WORK.append(wait := partial(_await_scan, server, ca))
        try:
            yield server
        finally:
            BACKGROUND_WORK.remove(wait)
