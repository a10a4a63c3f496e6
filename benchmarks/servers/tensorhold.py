"""`tensorhold serve`, with its defaults."""

import secrets
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.needs import Need
from benchmarks.servers.process import Server, free_port, running

PROGRAM = Path(sys.executable).with_name("tensorhold")
NEED = Need(PROGRAM.exists(), "There is no `tensorhold` beside this Python: `pip install -e '.[server]'`.")
TOKEN = secrets.token_hex(16)


def serve(folder: Path) -> AbstractContextManager[Server]:
    port = free_port()
    command = [PROGRAM, "serve", "--data", folder / "data", "--http-port", str(port)]
    # A short grace frees replaced versions during the run, which bounds the scratch space.
    settings = {"TENSORHOLD_ADMIN_TOKEN": TOKEN, "TENSORHOLD_READ_GRACE": "5"}
    return running(command, folder, port, "/healthz", settings)
