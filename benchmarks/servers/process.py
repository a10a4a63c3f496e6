"""A server as a child process."""

import http.client
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
START_TIMEOUT = 60
STOP_TIMEOUT = 30


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(
    command: Sequence[str | Path], folder: Path, port: int, probe: str | None, settings: Mapping[str, str]
) -> Iterator[Server]:
    """Run `command` with `settings` as environment variables, and enter once a GET of `probe` gives 200.

    Without a `probe` it is enough that the port is open.
    """
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.log"
    # The user's own settings could point a server at real storage.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TENSORHOLD_", "MINIO_", "AWS_"))}
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env={**inherited, **settings})
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not _answers(port, probe):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.005)
        yield Server(process.pid, port)
    finally:
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _answers(port: int, path: str | None) -> bool:
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            if path is None:
                connection.connect()
                return True
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
