"""PostgreSQL on loopback, with its default durability."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.needs import Need
from benchmarks.servers.process import HOST, START_TIMEOUT, STOP_TIMEOUT, free_port

# Debian keeps the server's programs off PATH.
_INITDB = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
NEED = Need(_INITDB is not None, "PostgreSQL 15 or later is not installed: `apt-get install postgresql`.")
USER = "tensorhold"
PASSWORD = secrets.token_hex(16)
_ACCOUNT = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root


class Postgres:
    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self._folder = folder
        (folder / "password").write_text(PASSWORD)
        for path in (folder, folder / "password") if _ACCOUNT else ():
            shutil.chown(path, _ACCOUNT)
        # As in most databases, text sorts by a language's rules.
        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        access = ["--username", USER, "--pwfile=password", "--auth=scram-sha-256"]
        if self._run("initdb", "--no-sync", *locale, *access).wait():
            raise RuntimeError(f"initdb failed:\n{(folder / 'log').read_text()}")

    def _run(self, program: str, *arguments: str) -> subprocess.Popen:
        command = [Path(_INITDB).resolve().with_name(program), "-D", "data", *arguments]
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self._folder, user=_ACCOUNT, stdout=log, stderr=log)

    def url(self, database: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://{USER}:{PASSWORD}@{HOST}:{port or self.port}/{database}"

    def sql(self, statement: str, database: str = "postgres") -> list[Any]:
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def start(self) -> None:
        import psycopg

        self._process = self._run("postgres", "-h", HOST, "-p", str(self.port), "-k", "")
        deadline = time.monotonic() + START_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.sql("SELECT 1")
                return
            except psycopg.OperationalError:
                time.sleep(0.02)
        self.crash()
        raise RuntimeError(f"PostgreSQL did not start:\n{(self._folder / 'log').read_text()}")

    def crash(self) -> None:
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(STOP_TIMEOUT)


@contextmanager
def serve(scratch: Path | None = None) -> Iterator[Postgres]:
    """`scratch` must be a folder that any account can enter."""
    with tempfile.TemporaryDirectory(prefix="tensorhold-postgres-", dir=scratch) as folder:
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            server.crash()
