"""Installs outside the checkout, as a user would. `make test-install` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import Server, require

ROOT = Path(__file__).parent.parent
SERVER_PACKAGES = {"alembic", "fastapi", "grpcio", "prometheus_client", "sqlalchemy", "starlette", "uvicorn"}
ROUND_TRIP = """
import numpy, tensorhold
tensorhold.save({"w": numpy.arange(10**6)}, "th://installed", place="cpu")
print(tensorhold.load("th://installed")["w"].sum())
"""


def run(*command, **options):
    environment = {key: value for key, value in options.pop("env", os.environ).items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd="/", env=environment, capture_output=True, text=True, **options)
    return done.stdout if done.returncode == 0 else f"failed: {done.stdout}{done.stderr}"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The source as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run(
        [*git, "--work-tree=.", "add", "client", "server", "README.md", "pyproject.toml"],
        cwd=ROOT,
        check=True,
    )
    subprocess.run([*git, "commit", "-qm", "Source"], cwd=folder, check=True)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("python", "origin"), [("python3.11", "git"), ("python3.13", "wheel"), ("python3.15", "wheel")]
)
def test_the_bare_client_is_light_and_the_server_extra_does_the_main_job(
    python, origin, wheel, repository, server, tmp_path
):
    require(run("sh", "-c", f"{python} -V").startswith("Python"), f"{python} is not on the PATH")
    assert run(python, "-m", "venv", tmp_path) == ""
    programs, url = (
        tmp_path / "bin",
        f"git+file://localhost{repository}" if origin == "git" else wheel.as_uri(),
    )
    install = (programs / "pip", "install", "-q", "--constraint", ROOT / "requirements/constraints.txt")

    assert not run(*install, f"tensorhold @ {url}").startswith("failed")
    installed = {it["name"].lower() for it in json.loads(run(programs / "pip", "list", "--format=json"))}
    assert installed.isdisjoint(SERVER_PACKAGES)
    assert run(programs / "python", "-c", ROUND_TRIP, env=server.environment) == "499999500000\n"
    assert "installed" in run(programs / "tensorhold", "ls", env=server.environment)
    assert "with its extra [server]" in run(programs / "tensorhold", "serve", "--data", tmp_path / "data")

    assert not run(*install, f"tensorhold[server] @ {url}").startswith("failed")
    shown = run(programs / "python", ROOT / "examples/demo.py")
    assert shown.count("identical, bit for bit") == 2, shown
    with Server(tmp_path / "server", prefix=[programs / "python"]) as installed_server:
        assert (
            run(programs / "python", "-c", ROUND_TRIP, env=installed_server.environment) == "499999500000\n"
        )
        assert b"<html" in installed_server.curl("/", "-f").stdout
