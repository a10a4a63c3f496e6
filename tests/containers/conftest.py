import itertools
import os
import subprocess

import pytest

from tests import composing
from tests.containers.engine import ADDRESSES, Project


@pytest.fixture
def up(tmp_path):
    """Makes a set-up to enter. Those of one test share their volumes."""
    numbers = itertools.count()
    return lambda files, **variables: Project(
        files, tmp_path / f"up{next(numbers)}", tmp_path / "volumes", **variables
    )


@pytest.fixture
def up_with_tls(up, tmp_path, monkeypatch):
    """With a certificate that is made as docs/access.md says, and that clients trust."""
    (folder := tmp_path / "tls").mkdir()
    names = ",".join(f"IP:{address}" for address in ADDRESSES)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
    command += f" -keyout server.key -out server.pem -subj /CN=tensorhold -addext subjectAltName={names}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    os.chown(folder / "server.key", 10001, -1)
    monkeypatch.setenv("TENSORHOLD_CA", str(folder / "server.pem"))
    return lambda files: up(composing.with_tls(files), address=ADDRESSES[0], tls_folder=folder)
