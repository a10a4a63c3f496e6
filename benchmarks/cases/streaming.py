"""Files that are far larger than the memory or the reading that they may cost."""

import json
import os
import struct
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from benchmarks import machine, report
from benchmarks.bench import Bench
from benchmarks.cases.curl import CURL
from benchmarks.cases.memory import SERVER_BOUND
from benchmarks.contenders import Tensorhold
from benchmarks.targets import at_most

TITLE = "Streaming by curl"
MIB = 2**20
UPLOAD_TENSORS, TENSOR_MIB = 150, 64
ROWS = 4096  # of 1 MiB each
UPLOAD = "Server's peak memory, 10 GB safetensors upload"
SLICE = "Read by the server, 1 MiB slice of a 4 GiB tensor"


def row(number: int) -> bytes:
    return np.full(MIB // 8, number, np.int64).tobytes()


def safetensors_file() -> Iterator[bytes]:
    size = TENSOR_MIB * MIB
    entries = {
        f"w{at}": {"dtype": "F32", "shape": [size // 4], "data_offsets": [at * size, (at + 1) * size]}
        for at in range(UPLOAD_TENSORS)
    }
    header = json.dumps(entries).encode()
    yield struct.pack("<Q", len(header)) + header
    yield from map(row, range(UPLOAD_TENSORS * TENSOR_MIB))


def arguments(contender: Tensorhold, query: str) -> list[str]:
    *options, url = contender.curl_arguments()
    return [*CURL, *options, f"{url}?{query}"]


def pipe(contender: Tensorhold, query: str, parts: Iterable[bytes]) -> None:
    with subprocess.Popen(
        [*arguments(contender, query), "-T", "-", "-o", os.devnull], stdin=subprocess.PIPE
    ) as curl:
        curl.stdin.writelines(parts)
    if curl.returncode:
        raise RuntimeError("the upload failed")


def run(bench: Bench) -> report.Outcome:
    if Tensorhold not in bench.kinds:
        return report.skipped(TITLE, "this case measures Tensorhold alone.")
    with ExitStack() as stack:
        contender = Tensorhold(bench.folder / "store", stack)
        pid = contender.server.pid
        pipe(contender, "", safetensors_file())
        peak = machine.memory_use("VmHWM", pid)
        pipe(contender, f"dtype=uint8&shape={2 * ROWS},{MIB // 2}", map(row, range(ROWS)))
        before = machine.bytes_read(pid)
        # Half of one checksummed block and half of the next, which is the worst case.
        taken = subprocess.check_output(arguments(contender, "format=raw&slice=5001:5003"))
        read = machine.bytes_read(pid) - before
    if taken != row(2500)[MIB // 2 :] + row(2501)[: MIB // 2]:
        raise RuntimeError("the slice is not what was uploaded")
    outcome = report.Outcome(
        report.figure_table(TITLE, {Tensorhold.label: {UPLOAD: peak, SLICE: read}}, report.megabytes)
    )
    outcome.targets.append(at_most(UPLOAD, peak, SERVER_BOUND, report.megabytes))
    outcome.targets.append(at_most(SLICE, read, 3 * MIB, lambda size: f"{size / MIB:.2f} MiB"))
    return outcome
