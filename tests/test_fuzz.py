"""The fuzzer's quick form, which gives each parser the same inputs every time."""

import os
import subprocess
import sys
from pathlib import Path


def test_only_our_errors_escape_the_parsers(tmp_path):
    command = [sys.executable, "-m", "tests.fuzzing", "--runs=400", "--seed=1", f"--findings={tmp_path}"]
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "pickle: 400 inputs" in done.stdout
