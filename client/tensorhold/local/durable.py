"""Folders and files that outlive a power cut. The server makes its own with these too."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and a drop box cannot be opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS, errno.EACCES):
            raise


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With its parents. The deepest that exists is synced too, since its maker may have failed to."""
    if not folder.is_dir():
        make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
    sync_folder(folder.parent)


@contextlib.contextmanager
def replacing(path: Path, old: os.stat_result | None = None, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file that takes the path's place if the block succeeds, with the `old` one's owner and mode."""
    temporary = path.with_name(f".tensorhold-{secrets.token_hex(8)}.tmp")
    descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if old else mode)
    try:
        with open(descriptor, "w+b") as file:
            if old:
                _inherit(descriptor, old)
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    sync_folder(path.parent)


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """As far as this account and this file system allow."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, old.st_mode & 0o777)
