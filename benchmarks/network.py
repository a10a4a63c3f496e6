"""A level field on loopback.

Tensorhold picks Reno for its loopback connections, which is twice as fast there as BBR. The peers have no
such setting, so the benchmark moves into a network namespace where Reno is everyone's default.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")
_SET_UP = f'ip link set lo up && echo reno > {shlex.quote(str(CONGESTION_CONTROL))} && exec "$@"'


def isolate(prepare: Callable[[], object] | None) -> None:
    """Run this program again in the namespace, if one can be made. `prepare` still has the network."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    enter = ["unshare", "--net", *as_user, "sh", "-c", _SET_UP, "sh"]
    if not shutil.which("unshare") or subprocess.run([*enter, "true"], check=False).returncode:
        print("No network namespace can be made, so the peers keep the machine's settings.", file=sys.stderr)
        return
    if prepare:
        prepare()
    os.execvp("unshare", [*enter, *sys.orig_argv, "--host-network"])
