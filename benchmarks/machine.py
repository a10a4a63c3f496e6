"""Facts about this machine and its processes."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from benchmarks.network import CONGESTION_CONTROL

PACKAGES = ("tensorhold", "torch", "numpy", "safetensors", "s3torchconnector")
PROGRAMS = {"nginx": "-v", "minio": "--version", "curl": "--version"}


def filesystem(folder: Path) -> str:
    mounts = (line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines())
    types = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
    folder = folder.resolve()
    return next((types[path] for path in (folder, *folder.parents) if path in types), "unknown")


def memory_use(field: str, pid: int | str = "self") -> int:
    """A process's `VmRSS` (resident now) or `VmHWM` (resident at its peak), in bytes."""
    return int(_proc_field(f"{pid}/status", field).split()[0]) * 1024


def bytes_read(pid: int) -> int:
    """All that a process has read from files so far, from the cache or the disk."""
    return int(_proc_field(f"{pid}/io", "rchar"))


def describe(scratch: Path) -> str:
    processor = _proc_field("cpuinfo", "model name") or platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    versions += [f"{name} {_version(name, flag)}" for name, flag in PROGRAMS.items() if shutil.which(name)]
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores ({processor}), {memory / 2**30:.0f} GiB, {filesystem(scratch)}, "
        f"Linux {platform.release()}, loopback TCP ({CONGESTION_CONTROL.read_text().strip()}). "
        f"{', '.join(versions)}."
    )


def _proc_field(file: str, field: str) -> str:
    match = re.search(rf"^{field}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
    return match[1] if match else ""


def _version(program: str, flag: str) -> str:
    done = subprocess.run([program, flag], capture_output=True, text=True, check=False)
    match = re.search(r"\d+[.-]\d+[.-]\d+", done.stdout + done.stderr)
    return match[0] if match else "unknown"


def cpu_seconds(pid: int) -> float:
    """In user space and in the kernel, over all threads."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
