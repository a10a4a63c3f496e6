"""Builds the real Dockerfile with no engine and no registry of images: on a stand-in for its base."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.composing import ROOT

FOLDER = ROOT / ".tools" / "images"
PROGRAMS = FOLDER / "programs"
"""SeaweedFS and PostgreSQL, which containers see at the same path."""
# vfs works anywhere. Where overlay does, it is quicker and takes less space.
_DRIVER = os.environ.get("STORAGE_DRIVER", "vfs")
BUILDAH = [
    "buildah",
    f"--storage-driver={_DRIVER}",
    f"--root={FOLDER / _DRIVER}",
    f"--runroot={FOLDER / 'run'}",
]
_AUTHORITIES = "usr/local/share/ca-certificates"
_DOCKERFILE = ROOT / "docker/Dockerfile"
PYTHON, _DEBIAN = re.findall(r"ARG BASE=python:(\d+\.\d+\.\d+)-slim-(\w+)", _DOCKERFILE.read_text())[0]
# Named by its versions, so that a new base in the Dockerfile gets a new stand-in.
_BASE = f"localhost/base:{PYTHON}-{_DEBIAN}"


def buildah(*arguments):
    done = subprocess.run([*BUILDAH, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


def configuration(image):
    return json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]


def _add_python(root, scratch):
    """As in the official image, it is in /usr/local, with pip and without bytecode."""
    command = ["micromamba", "create", "--quiet", "--yes", "--always-copy", "--no-pyc", "--prefix", scratch]
    command += ["--relocate-prefix=/usr/local", "--channel=conda-forge", f"python={PYTHON}", "pip"]
    subprocess.run(command, check=True)
    # conda's second name for the library, such as python3.1, would match the Dockerfile's patterns too.
    for path in scratch.glob("lib/python3.*"):
        if path.is_symlink():
            path.unlink()
    for folder in ("bin", "lib"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(
            scratch / folder, root / "usr/local" / folder, symlinks=True, ignore=ignore, dirs_exist_ok=True
        )
    # Otherwise Debian's programs would load conda's libraries.
    (root / "etc/ld.so.conf.d/libc.conf").unlink()


def _make_base():
    with tempfile.TemporaryDirectory(dir=FOLDER) as temporary:
        root = Path(temporary, "root")
        packages = "--include=ca-certificates,netbase,tzdata"
        subprocess.run(["debootstrap", "--variant=minbase", packages, _DEBIAN, root], check=True)
        # The build trusts the authorities that this host does.
        if Path("/", _AUTHORITIES).is_dir():
            shutil.copytree(Path("/", _AUTHORITIES), root / _AUTHORITIES, dirs_exist_ok=True)
            subprocess.run(["chroot", root, "update-ca-certificates"], check=True)
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
        _add_python(root, Path(temporary, "python"))
        shutil.rmtree(root / "var/cache/apt")
        container = buildah("from", "scratch")
        buildah("copy", container, root, "/")
        buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        buildah("commit", "--rm", container, _BASE)


def _build(tag, file, *options):
    command = [*BUILDAH, "bud", "--isolation=chroot", "--format=docker", "--layers", f"--file={file}"]
    command += [f"--build-arg=BASE={_BASE}", f"--tag=localhost/{tag}", *options, ROOT]
    subprocess.run(command, check=True)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    if _BASE not in buildah("images", "--format={{.Name}}:{{.Tag}}").split():
        _make_base()
    for target in ("cpu", "cuda"):
        _build(target, _DOCKERFILE, f"--target={target}")
    _build("stand-in", Path(__file__).with_name("stand-in.Dockerfile"), f"--build-arg=PROGRAMS={PROGRAMS}")


if __name__ == "__main__":
    main()
