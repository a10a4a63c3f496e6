"""The fuzzer's quick form, which gives each parser the same inputs every time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.datastructures import Headers

from tensorhold import InvalidDataError
from tensorhold.formats import paddle_models
from tensorhold.model.checksums import decoded
from tensorhold_server.rest import bodies
from tests.fuzzing import seeds


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="atheris has no wheels for this Python")
def test_only_our_errors_escape_the_parsers(tmp_path):
    command = [sys.executable, "-m", "tests.fuzzing", "--runs=400", "--seed=1", f"--findings={tmp_path}"]
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "pickle: 400 inputs" in done.stdout


def test_what_a_library_raises_becomes_our_error():
    with pytest.raises(InvalidDataError, match="no valid boundary"):
        bodies.file_in(None, 0, Headers({"content-type": 'multipart/form-data; boundary="a\rb"'}))
    with pytest.raises(InvalidDataError, match="not a Paddle program"):
        paddle_models.parameters(seeds.PROGRAMS[1].replace(b"[2, 3]", b"[1e999]"))
    with pytest.raises(InvalidDataError, match="the text is malformed"):
        decoded(b"\xa1\xff", str, "the text")
