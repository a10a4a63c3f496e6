"""The command line in this process, and programs on a real terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
from typing import NamedTuple

import pytest

from tensorhold.cli import main


class Ran(NamedTuple):
    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.data)


@pytest.fixture
def cli(server, capfdbinary, monkeypatch, tmp_path):
    """Runs a command against the shared server, in an empty folder, and checks its exit code."""
    monkeypatch.setenv("TENSORHOLD_URL", server.url)
    monkeypatch.setenv("TENSORHOLD_TOKEN", server.token)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def run(*arguments, code=0):
        capfdbinary.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capfdbinary.readouterr()
        assert ended.value.code == code, err
        return Ran(code, out, err.decode())

    return run


def on_terminal(command, environment, typed=""):
    """The exit code, and all that was shown, without colours and cursor moves."""
    ours, theirs = pty.openpty()
    environment = {**environment, "TERM": "xterm", "COLUMNS": "110"}
    process = subprocess.Popen(command, env=environment, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "r+b", buffering=0) as terminal, contextlib.suppress(OSError):  # EIO is its end
        terminal.write(typed.encode())
        while select.select([terminal], [], [], 60)[0]:
            shown += terminal.read(1 << 16)
        process.kill()
    return process.wait(60), re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
