"""How a server hands the token that it made to the clients on its own account.

The server keeps the token in a private file named after its address, and holds a lock on that file while
it listens. A client looks up the address that it has really connected to, and ignores an unlocked file,
so the token never goes to whatever takes the port after the server has died.
"""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from tensorhold.model.errors import InvalidDataError


def read(path: Path) -> str:
    """The token in a file that any editor may have saved, or "" if it is blank."""
    token = path.read_text("utf-8-sig", "replace").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidDataError(f"{path} must have a token of printable ASCII on one line, saved as UTF-8")
    return token


def _file_for(address: str, port: int) -> Path:
    # Hosts may share a home folder.
    return platformdirs.user_state_path("tensorhold") / "servers" / f"{socket.gethostname()}_{address}_{port}"


@contextlib.contextmanager
def published(address: str, port: int, token: str) -> Iterator[None]:
    path = _file_for({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(token)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        os.replace(file.name, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find(address: str, port: int) -> str | None:
    with contextlib.suppress(OSError), _file_for(address, port).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read() if os.fstat(file.fileno()).st_uid == os.geteuid() else None
    return None
