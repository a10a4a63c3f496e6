"""Saves and loads between two network namespaces, 20 ms apart, on connections that are cut."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.links import ONE_WAY_SECONDS
from tests.servers import Server

ISOLATED = ["unshare", "--net", "--map-root-user"]


def test_a_save_commits_once_and_a_load_is_exact_across_a_bad_link(tmp_path, is_long):
    options = {
        "env": {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin"},
        "cwd": Path(__file__).parents[1],
    }
    probe = subprocess.run([*ISOLATED, "ip", "tuntap", "add", "probe", "mode", "tun"], **options)
    if probe.returncode:  # CI can install a program, but not a kernel
        pytest.skip("it needs network namespaces and /dev/net/tun")
    for transport in ("http", "grpc") if is_long else (Server.transport,):
        command = [
            *ISOLATED,
            sys.executable,
            "-m",
            "tests.links",
            tmp_path,
            transport,
            "256" if is_long else "4",
        ]
        figures = json.loads(subprocess.check_output(command, timeout=600 if is_long else 200, **options))
        print(f"{transport}, in seconds: {figures}")
        assert figures["small load"] >= 2 * ONE_WAY_SECONDS
