"""What the disk and the loopback socket can do with nothing else in the way."""

import mmap
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import files
from benchmarks.rounds import Samples, Turn, settle, timed

DISK = "Limit: the disk (O_DIRECT write and fsync)"
FSYNC = "Limit: one 4 KiB write and fsync"
SOCKET = "Limit: the loopback socket"

MIB = 2**20
BLOCK_SIZES = (1 * MIB, 4 * MIB, 16 * MIB)
THREAD_COUNTS = (1, 2, 4)
TRIAL_SIZE = 256 * MIB

SENDER = """
import os, socket, sys
port, left = map(int, sys.argv[1:])
block = memoryview(os.urandom(2**20))
with socket.create_connection(("127.0.0.1", port)) as connection:
    connection.recv(1)
    while left:
        left -= connection.send(block[:left])
"""


def disk_turn(folder: Path, size: int, metric: str) -> Turn:
    """Try a few block sizes and thread counts, and give a turn that writes `size` bytes with the best."""
    settings = product(BLOCK_SIZES, THREAD_COUNTS)
    block_size, threads = min(settings, key=lambda setting: _write_direct(folder, TRIAL_SIZE, *setting))

    def turn() -> Samples:
        yield metric, _write_direct(folder, size, block_size, threads)

    return turn


def fsync_turn(folder: Path, repeats: int, metric: str) -> Samples:
    """Appends, as a save's writes are: an overwrite would spare the file system its journal."""
    block = os.urandom(4096)
    with files.opened(folder / "fsync", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as descriptor:
        settle()
        for _ in range(repeats):
            yield metric, timed(os.write, descriptor, block)[0] + timed(os.fsync, descriptor)[0]


def socket_turn(size: int, metric: str) -> Samples:
    """One connection from another process, into one reused buffer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        with subprocess.Popen([sys.executable, "-c", SENDER, str(listener.getsockname()[1]), str(size)]):
            connection, _ = listener.accept()
            with connection:
                seconds, received = timed(sum, _receive(connection))
    if received != size:
        raise RuntimeError(f"the socket's sender stopped after {received} of {size} bytes")
    yield metric, seconds


def _receive(connection: socket.socket) -> Iterator[int]:
    connection.sendall(b"!")  # the sender waits for this, so that its start-up is not timed
    return iter(partial(connection.recv_into, bytearray(MIB)), 0)


def _write_direct(folder: Path, size: int, block_size: int, threads: int) -> float:
    """Seconds for `size` durable bytes. Each thread has a file of its own, so that none waits for a lock."""
    blocks = size // (block_size * threads)
    paths = [folder / f"direct-{index}" for index in range(threads)]
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        block = stack.enter_context(mmap.mmap(-1, block_size, mmap.MAP_PRIVATE))  # aligned, for O_DIRECT
        block.madvise(mmap.MADV_HUGEPAGE)
        block.write(os.urandom(block_size))  # a virtual disk may skip zeros

        def write(path: Path) -> int:
            with files.opened(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT) as descriptor:
                os.posix_fallocate(descriptor, 0, blocks * block_size)
                written = sum(os.write(descriptor, block) for _ in range(blocks))
                os.fsync(descriptor)
            return written

        settle()
        seconds, written = timed(lambda: sum(pool.map(write, paths)))
    for path in paths:
        path.unlink()
    return seconds * size / written
