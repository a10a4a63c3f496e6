"""Builds the real Dockerfile with no engine and no registry of images: on a Debian from debootstrap."""

import json
import os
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


def buildah(*arguments):
    done = subprocess.run([*BUILDAH, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


def configuration(image):
    return json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]


def _make_base():
    with tempfile.TemporaryDirectory(dir=FOLDER) as temporary:
        root = Path(temporary, "root")
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
        # The build trusts the authorities that this host does.
        if Path("/", _AUTHORITIES).is_dir():
            shutil.copytree(Path("/", _AUTHORITIES), root / _AUTHORITIES, dirs_exist_ok=True)
            (root / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
        shutil.rmtree(root / "var/cache/apt")
        container = buildah("from", "scratch")
        buildah("copy", container, root, "/")
        buildah("commit", "--rm", container, "localhost/base")


def _build(tag, file, *options):
    command = [*BUILDAH, "bud", "--isolation=chroot", "--format=docker", "--layers", f"--file={file}"]
    command += ["--build-arg=BASE=localhost/base", f"--tag=localhost/{tag}", *options, ROOT]
    subprocess.run(command, check=True)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    if "localhost/base" not in buildah("images"):
        _make_base()
    for target in ("cpu", "cuda"):
        _build(target, ROOT / "docker/Dockerfile", f"--target={target}")
    _build("stand-in", Path(__file__).with_name("stand-in.Dockerfile"), f"--build-arg=PROGRAMS={PROGRAMS}")


if __name__ == "__main__":
    main()
