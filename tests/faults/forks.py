"""Processes that start in milliseconds, as forks of one that has done the imports."""

import multiprocessing
import os
import sys
from unittest import mock

from tensorhold import cli
from tests.faults.states import small_packs

PACK_BYTES = 400_000
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "alembic.runtime.migration",
        "pydantic.v1",
        "pytest",
        "sqlalchemy.dialects.postgresql.psycopg",
        "sqlalchemy.dialects.sqlite",
        "tensorhold.public",
        "tensorhold_server.serving",
        "tensorhold_server.store.cluster",
        "tests.faults.actors",
        __name__,
    ]
)


def _main(environment, log, job, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), sys.stderr.fileno())
    with small_packs(PACK_BYTES):
        job(*arguments)


class Fork:
    """As much of `Popen` as `Server` uses."""

    def __init__(self, environment, log, job, *arguments):
        self._process = _context.Process(target=_main, args=(environment, log, job, arguments), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds):
        self._process.join(seconds)
        assert self.poll() is not None
        return self.poll()


def _serve(arguments):
    # The scan would give way to traffic that never pauses, and no rule would delete anything meanwhile.
    with mock.patch("tensorhold_server.store.scanning._QUIET_SECONDS", 0):
        cli.main(arguments)


def forked_server(command, env, stderr):
    return Fork(env, stderr.name, _serve, list(map(str, command[1:])))
