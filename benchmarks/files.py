"""Flushing files, measuring them, and dropping them from the page cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def fsync(path: Path) -> None:
    with opened(path) as descriptor:
        os.fsync(descriptor)


def _each_file(folder: Path) -> Iterator[tuple[Path, int]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            # The server is running, and may delete a file at any time.
            with suppress(FileNotFoundError), opened(Path(parent, name)) as descriptor:
                yield Path(parent, name), descriptor


def evict(folder: Path) -> None:
    os.sync()  # dirty pages cannot be dropped
    for _, descriptor in _each_file(folder):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def disk_use(folder: Path) -> dict[Path, int]:
    return {path: os.fstat(descriptor).st_blocks * 512 for path, descriptor in _each_file(folder)}
