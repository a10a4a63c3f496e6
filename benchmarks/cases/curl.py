"""One 1 GiB tensor, up and down with curl."""

import hashlib
import os
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from benchmarks import limits, needs, report
from benchmarks.bench import Bench
from benchmarks.contenders import FileEndpoint, SafetensorsBytes, Tensorhold
from benchmarks.rounds import Samples, Turn, interleave, settle, timed
from benchmarks.targets import Judge

TITLE = "curl: one 1 GiB tensor"
SIZE = 2**30
UPLOAD, DOWNLOAD = "durable upload", "warm download"
CURL = ["curl", "--disable", "-fsS", "--noproxy", "*"]  # --disable: no ~/.curlrc


def write_tensor_file(path: Path) -> None:
    from tensorhold.formats.dense import encode_header

    with path.open("wb") as file:
        file.write(encode_header("float32", (SIZE // 4,)))
        np.random.default_rng(0).random(SIZE // 4, np.float32).tofile(file)


def change_every_value(path: Path) -> None:
    start = path.stat().st_size - SIZE
    values = np.fromfile(path, np.int32, offset=start)
    values += 1
    with path.open("r+b") as file:
        file.seek(start)
        values.tofile(file)


def upload(endpoint: FileEndpoint, path: Path) -> None:
    subprocess.run([*CURL, "-T", path, "-o", os.devnull, *endpoint.curl_arguments()], check=True)
    endpoint.flush()


def download(endpoint: FileEndpoint) -> None:
    """To nowhere: a file or a pipe would be slower than the servers, and hide their difference."""
    subprocess.run([*CURL, "-o", os.devnull, *endpoint.curl_arguments()], check=True)


def check_download(endpoint: FileEndpoint, path: Path) -> None:
    with subprocess.Popen([*CURL, *endpoint.curl_arguments()], stdout=subprocess.PIPE) as curl:
        received = hashlib.file_digest(curl.stdout, xxhash.xxh3_128).digest()
    with path.open("rb") as file:
        if curl.returncode or received != hashlib.file_digest(file, xxhash.xxh3_128).digest():
            raise RuntimeError(f"{endpoint.server_label} sent something other than what was uploaded")


def turn(endpoint: FileEndpoint, path: Path) -> Samples:
    change_every_value(path)
    endpoint.make_room()
    settle(SIZE)
    yield UPLOAD, timed(upload, endpoint, path)[0]
    settle()
    check_download(endpoint, path)  # which also warms the server's cache
    yield DOWNLOAD, timed(download, endpoint)[0]


def run(bench: Bench) -> report.Outcome:
    for need in (needs.program("curl", "`apt-get install curl`"), *Tensorhold.needs):
        if not need.met:
            return report.skipped(TITLE, need.advice)
    path = bench.folder / "tensor.pdtensor"
    write_tensor_file(path)
    with bench.contenders(FileEndpoint) as endpoints:
        turns: dict[str, Turn] = {each.server_label: partial(turn, each, path) for each in endpoints}
        turns[limits.DISK] = limits.disk_turn(bench.folder, SIZE, UPLOAD)
        turns[limits.SOCKET] = partial(limits.socket_turn, SIZE, DOWNLOAD)
        medians = interleave(turns, bench.rounds)
    outcome = report.Outcome(report.figure_table(TITLE, medians, report.rate(SIZE)))
    if Tensorhold.label in medians:
        judge = Judge("curl", medians)
        nginx = SafetensorsBytes.server_label
        target = judge.against(UPLOAD, 0.85, limits.DISK, "the disk")
        # On a fast disk curl itself is the limit, which the ratio to nginx shows.
        beside = judge.against(UPLOAD, 1, nginx, nginx)
        outcome.targets.append(replace(target, result=f"{target.result}; {beside.result}"))
        outcome.targets.append(judge.against(DOWNLOAD, 0.7, nginx, nginx))
    return outcome
