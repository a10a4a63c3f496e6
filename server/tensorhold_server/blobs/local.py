"""Blobs as files in a local folder."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO

from tensorhold.local.durable import sync_folder
from tensorhold.model.errors import (
    CorruptError,
    Error,
    InvalidDataError,
    NoSpaceError,
    NotFoundError,
    UnavailableError,
)
from tensorhold.model.limits import MIB, SMALL_BYTES
from tensorhold.model.streams import Reader, fill, scratch
from tensorhold.model.versions import fresh_id
from tensorhold_server.blobs import FOLDERS, MANIFESTS, PACKS, Blob, Blobs, Disk, ids_among
from tensorhold_server.blobs.aligned import ALIGNMENT, BufferPool, aligned

_UNFINISHED = "unfinished"
_BUFFERS = 24
_RESERVE_BYTES = 64 * MIB
"""Space that is left to the catalog and the marks, or a twentieth of a smaller disk."""
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NoSpaceError(f"the server's disk is full: {error.strerror}") from error
        raise UnavailableError(f"the server's disk failed: {error.strerror}") from error


@contextlib.contextmanager
def _read_errors(key: str) -> Iterator[None]:
    with disk_errors():
        try:
            yield
        except FileNotFoundError:
            raise NotFoundError(f"{key} is missing from storage") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            raise CorruptError(f"{key} cannot be read: {error.strerror}") from None


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def take(data: Reader, into: memoryview) -> memoryview:
    if fill(data, into) < len(into):
        raise InvalidDataError("the data is shorter than its declared size")
    return into


class _File:
    def __init__(self, key: str, descriptor: int) -> None:
        status = os.fstat(descriptor)
        self.descriptor: int | None = descriptor
        self.size, self.modified = status.st_size, status.st_mtime
        self._key, self._descriptor = key, descriptor

    def read_at(self, offset: int, into: memoryview) -> int:
        with _read_errors(self._key):
            done, wanted = 0, min(len(into), self.size - offset)  # direct I/O cannot go on from an odd end
            while done < wanted and (count := os.preadv(self._descriptor, [into[done:]], offset + done)):
                done += count
            return done

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        staging = scratch(min(stop - start, MIB))
        for offset in range(start, stop, MIB):
            yield staging[: self.read_at(offset, staging[: stop - offset])]


class LocalBlobs(Blobs):
    """The caller must have the folder to itself: unfinished files in it are removed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        for folder in (*FOLDERS, _UNFINISHED):
            (root / folder).mkdir(0o700, exist_ok=True)
            sync_folder(root / folder)  # a killed process may have left a change that it had yet to sync
        sync_folder(root)
        for leftover in (root / _UNFINISHED).iterdir():
            leftover.unlink()
        self._folders = {folder: os.open(root / folder, os.O_RDONLY | os.O_DIRECTORY) for folder in FOLDERS}
        self._direct_flag = self._probe_direct_io()
        self._buffers = BufferPool(_BUFFERS)
        self._writers = ThreadPoolExecutor(_BUFFERS, thread_name_prefix="disk")

    def _probe_direct_io(self) -> int:
        path, flag = self._root / _UNFINISHED / fresh_id(), getattr(os, "O_DIRECT", 0)
        try:
            with open(os.open(path, _CREATE | flag, 0o600), "wb", buffering=0) as file:
                file.write(aligned(ALIGNMENT))
        except OSError:
            return 0
        finally:
            path.unlink(missing_ok=True)
        return flag

    def write(self, key: str, size: int, data: Reader, *, essential: bool = False) -> None:
        temporary, large = f"{self._root}/{_UNFINISHED}/{fresh_id()}", size > 2 * SMALL_BYTES
        with disk_errors():
            if not essential:
                self._require_space(size)
            try:
                descriptor = os.open(temporary, _CREATE | (self._direct_flag if large else 0), 0o600)
                try:
                    if large:
                        self._write_large(descriptor, size, data)
                    else:
                        _write_all(descriptor, take(data, scratch(size)))
                    # A failed sync is never repeated: the second would succeed without the data.
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                os.rename(temporary, f"{self._root}/{key}")
            except BaseException:
                Path(temporary).unlink(missing_ok=True)
                raise
            os.fsync(self._folders[key.partition("/")[0]])

    def _write_large(self, descriptor: int, size: int, data: Reader) -> None:
        """Fill one buffer while the other is on its way to the disk."""
        with self._buffers.borrow() as first, self._buffers.borrow() as second:
            buffers, remaining = itertools.cycle((first, second)), size
            writing: Future[None] | None = None
            try:
                while remaining:
                    buffer = next(buffers)
                    count = len(take(data, buffer[:remaining]))
                    remaining -= count
                    # Direct I/O writes whole pages, and the rest of this one is from another upload.
                    padded = count + -count % ALIGNMENT
                    buffer[count:padded] = bytes(padded - count)
                    if writing:
                        writing.result()
                    self._require_space(padded)
                    writing = self._writers.submit(_write_all, descriptor, buffer[:padded])
            finally:
                wait([writing] if writing else [])
            if writing:
                writing.result()
        if size % ALIGNMENT:
            os.ftruncate(descriptor, size)

    def _require_space(self, size: int) -> None:
        disk = os.fstatvfs(self._folders[FOLDERS[0]])
        reserve = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 20)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < size + reserve:
            raise NoSpaceError("the server's disk is full; delete some versions or give it more space")

    @contextlib.contextmanager
    def open(self, key: str, *, cached: bool = True) -> Iterator[Blob]:
        with _read_errors(key):
            descriptor = os.open(f"{self._root}/{key}", os.O_RDONLY | (0 if cached else self._direct_flag))
        try:
            yield _File(key, descriptor)
        finally:
            os.close(descriptor)

    def delete(self, keys: Iterable[str]) -> None:
        with disk_errors():
            folders = set()
            for key in keys:
                (self._root / key).unlink(missing_ok=True)
                folders.add(key.partition("/")[0])
            for folder in folders:
                os.fsync(self._folders[folder])

    def ids(self, folder: str) -> set[str]:
        with disk_errors():
            return ids_among(os.listdir(self._root / folder))

    def disk(self) -> Disk:
        stored = 0
        with disk_errors():
            for folder in (PACKS, MANIFESTS):
                with os.scandir(self._root / folder) as files:
                    for file in files:
                        with contextlib.suppress(FileNotFoundError):  # it has just been collected
                            stored += file.stat().st_size
            usage = shutil.disk_usage(self._root)
        return Disk(stored, usage.free, usage.total)

    def probe(self) -> None:
        with disk_errors():
            os.stat(self._root / FOLDERS[0])

    @contextlib.contextmanager
    def spool(self) -> Iterator[IO[bytes]]:
        with disk_errors(), tempfile.TemporaryFile(dir=self._root / _UNFINISHED) as file:
            yield file

    def close(self) -> None:
        self._writers.shutdown()
        for descriptor in self._folders.values():
            os.close(descriptor)
