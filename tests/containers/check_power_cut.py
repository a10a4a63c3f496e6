"""What the cluster has acknowledged is on the disk, though SeaweedFS does not sync."""

import contextlib
import signal
import subprocess

import pytest

from tests.checks import assert_same, noise
from tests.composing import CLUSTER
from tests.containers import using
from tests.containers.check_cluster import ready
from tests.containers.engine import run


@contextlib.contextmanager
def mounted(folder, *arguments):
    folder.mkdir(exist_ok=True)
    run("mount", *arguments, folder)
    try:
        yield
    finally:
        run("umount", "--lazy", folder)


def assert_is_synchronous(folder):
    paths = [folder, *folder.rglob("*")]
    assert {".dat", ".idx", ".log"} <= {path.suffix for path in paths}  # objects, their index, their names
    for line in subprocess.check_output(["lsattr", "-d", *paths], text=True).splitlines():
        assert "S" in line.split()[0], line


def test_saves_survive_a_power_cut(up, tmp_path):
    disk, after_cut, volumes = tmp_path / "disk", tmp_path / "after-cut", tmp_path / "volumes"
    run("mkfs.ext4", "-q", disk, "8G")
    saved = {"large": noise(80, 1), "small": noise(1, 2)}
    with mounted(volumes, "-o", "loop,commit=600", disk), up(CLUSTER) as project:
        balancer, token = ready(project)
        with using.client(balancer, token) as client:
            for name, tensor in saved.items():
                client.save(tensor, name)
        for name in ("seaweedfs", "postgres"):
            project[name].stop(signal.SIGKILL)
        # The copy has what reached the device, and nothing that the mounted file system still has in memory.
        run("cp", "--sparse=always", disk, after_cut)
        assert_is_synchronous(volumes / "objects")

    with mounted(volumes, "-o", "loop", after_cut):
        run("chattr", "-R", "-S", volumes / "objects")  # as in a volume that was restored from a backup
        with up(CLUSTER) as project:
            balancer, _ = ready(project)
            with using.client(balancer, token) as client:
                for name, tensor in saved.items():
                    assert_same(client.load(name), tensor)
                client.save(noise(1), "later")
            assert_is_synchronous(volumes / "objects")


def test_a_volume_that_cannot_be_synchronous_needs_consent(up, tmp_path):
    in_memory = tmp_path / "volumes", "-t", "tmpfs", "tmpfs"
    refused = pytest.raises(AssertionError, match=r"ext4 or XFS.*TENSORHOLD_ALLOW_UNSYNCED=1")
    with mounted(*in_memory), refused, up(CLUSTER):
        pass
    # New volumes, because the runner may have killed PostgreSQL while it made its database.
    with mounted(*in_memory), up(CLUSTER, allow_unsynced=1) as project:
        assert "a power cut could lose saves" in project["synchronous"].log
