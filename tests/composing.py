"""The compose set-ups, as Compose itself reads them."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.servers import require

ROOT = Path(__file__).parents[1]
SINGLE = ("docker-compose.yml",)
GPU = (*SINGLE, "docker/gpu.yml")
CLUSTER = ("docker/cluster/docker-compose.yml",)


def with_tls(files):
    return (*files, "docker/cluster/tls.yml" if files == CLUSTER else "docker/tls.yml")


@functools.cache
def _command():
    """The first Compose that can write JSON, which version 1 cannot."""
    programs = (shutil.which("docker-compose", path=folder) for folder in os.get_exec_path())
    for program in filter(None, programs):
        version = subprocess.run([program, "version", "--short"], capture_output=True, text=True).stdout
        if not version.startswith("1."):
            return program
    return require(False, "docker-compose 2 or later is not installed")


def read(files, **variables):
    command = [_command(), *(f"--file={file}" for file in files), "config", "--format=json"]
    environment = {f"TENSORHOLD_{key.upper()}": str(value) for key, value in variables.items()}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return json.loads(done.stdout)
