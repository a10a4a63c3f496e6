"""Errors that are also of the type that Paddle raises in their place, so that handlers still work."""

import contextlib
import errno
from collections.abc import Iterator

from tensorhold.model.errors import (
    DeniedError,
    Error,
    InvalidDataError,
    NoSpaceError,
    NotFoundError,
    UnsupportedError,
)


class UnfitError(UnsupportedError, NotImplementedError):
    """A value that this format or function has no place for."""


class ExhaustedError(InvalidDataError, EOFError):
    """The file is empty, or the buffer is at its end."""


class FileError(Error, OSError, RuntimeError):
    """The system refused to open, read or write a file."""


class MissingFileError(FileError, NotFoundError, InvalidDataError):
    pass


class FolderError(FileError, IsADirectoryError):
    pass


class NotAFolderError(FileError, NotADirectoryError):
    pass


class FileDeniedError(FileError, DeniedError):
    pass


class DiskFullError(FileError, NoSpaceError):
    pass


_BY_NUMBER: dict[int | None, type[FileError]] = {
    errno.ENOENT: MissingFileError,
    errno.EISDIR: FolderError,
    errno.ENOTDIR: NotAFolderError,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), FileDeniedError),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), DiskFullError),
}


@contextlib.contextmanager
def system_errors(path: str | None) -> Iterator[None]:
    """Turn the system's errors into ours. They name `path`, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise _BY_NUMBER.get(error.errno, FileError)(
            error.errno, error.strerror or str(error), path
        ) from None


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Say which file a fault is in."""
    try:
        with system_errors(path):
            yield
    except InvalidDataError as error:
        if not isinstance(error, OSError):
            error.args = (f"{path}: {error}",)
        raise
