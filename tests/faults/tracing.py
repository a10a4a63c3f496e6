"""One thread whose system calls strace records, and makes fail."""

import contextlib
import ctypes
import re
import shutil
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.servers import require

SYNCS = ("fsync", "fdatasync")
WRITES = ("write", "pwrite64")
_NEED_SPACE = (*WRITES, "rename", "renameat", "renameat2", "mkdir", "mkdirat")
_TRACED = (*SYNCS, *_NEED_SPACE, "openat", "lseek", "ftruncate", "unlink", "unlinkat")
_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, -1


class Call(NamedTuple):
    name: str
    strings: list[bytes]
    """Its paths and data. A descriptor counts as its path."""
    rest: str
    """Its last arguments, as text."""
    result: int
    injected: bool

    def __repr__(self):
        return f"{self.name}({'/'.join(self.strings[0].decode().split('/')[-2:])}{self.rest})"


def _parse(line):
    call, _, result = line.rpartition(" = ")
    name, _, arguments = call.rstrip()[:-1].partition("(")
    parts = re.split(r'["<>]', re.sub(r"^AT_FDCWD<[^>]*>|, AT_FDCWD<[^>]*>", "", arguments))
    strings = [bytes.fromhex(part.replace("\\x", "")) for part in parts[1::2]]
    return Call(name, strings, parts[-1], int(re.match(r"-?\d+", result)[0]), "(INJECTED)" in result)


def injection(calls, at, lasting=False):
    """strace's options to fail that call in another run and, if `lasting`, all that need space after it."""
    before, name = Counter(call.name for call in calls[:at]), calls[at].name
    if lasting:
        return [f"--inject=?{each}:error=ENOSPC:when={before[each] + 1}+" for each in _NEED_SPACE]
    return [f"--inject={name}:error={'EIO' if name in SYNCS else 'ENOSPC'}:when={before[name] + 1}"]


def points_of_failure(calls):
    """Positions, with whether the failure lasts. Of a run of writes to a file, the first and the last."""
    kinds = [None, *((call.name, call.strings[0]) for call in calls), None]
    for at, call in enumerate(calls):
        starts, ends = kinds[at] != kinds[at + 1], kinds[at + 1] != kinds[at + 2]
        if call.name in _NEED_SPACE and starts:
            yield at, True
        if call.name in SYNCS or (call.name in _NEED_SPACE and ends):
            yield at, False


class TracedThread:
    """strace counts calls by thread, so on one thread "the third fsync" is the same in every run."""

    def __init__(self, log):
        require(shutil.which("strace"), "strace is not installed")
        self._log = log
        self._executor = ThreadPoolExecutor(1)
        self._id = self.run(threading.get_native_id)
        # Under Yama a child may trace its parent only with this consent.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_PR_SET_PTRACER_ANY), 0, 0, 0)

    def run(self, job, *arguments, **options):
        return self._executor.submit(job, *arguments, **options).result()

    @contextlib.contextmanager
    def recording(self, options=()):
        """Yields a list, which has the calls once the block has ended."""
        command = ["strace", "-p", str(self._id), "-y", "-xx", "-s", "1000000", "-o", self._log, *options]
        command.append("--trace=" + ",".join(f"?{name}" for name in _TRACED))
        calls = []
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            try:
                require("attached" in (said := tracer.stderr.readline()), said)
                yield calls
            finally:
                tracer.send_signal(signal.SIGINT)
        calls += [_parse(line) for line in self._log.read_text().splitlines() if line[:1].isalpha()]

    def close(self):
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, 0, 0, 0, 0)
        self._executor.shutdown()
