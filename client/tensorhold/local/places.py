"""Where a local save goes and a local load comes from: a path or a `BytesIO`."""

import contextlib
import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tensorhold.formats.inputs import FileInput, Input, MemoryInput
from tensorhold.local.durable import make_folder, replacing
from tensorhold.local.errors import ExhaustedError, UnfitError, naming, system_errors
from tensorhold.model.errors import InvalidDataError

Place = str | io.BytesIO


def place_of(path: object) -> Place:
    if isinstance(path, io.BytesIO):
        if path.closed:
            raise InvalidDataError("the buffer is closed")
        return path
    if not isinstance(path, str | os.PathLike):
        raise UnfitError(f"give th://NAME, a path or an io.BytesIO, not a {type(path).__name__}")
    text = os.fsdecode(path)
    if text.startswith("th://"):
        raise InvalidDataError(f"this function is for files and buffers; use save or load for {text!r}")
    if text.lower().startswith("th:"):
        raise InvalidDataError(
            f"{text!r} is not th://NAME; pass a str, since pathlib drops one of the slashes"
        )
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise InvalidDataError(f"{text!r} is not th://NAME; the server's address goes in TENSORHOLD_URL")
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise InvalidDataError(f"{text!r} is not a path")
    return text


@contextlib.contextmanager
def reading(place: Place, offset: int | None = None) -> Iterator[tuple[IO[bytes], Input]]:
    """A seekable file, and an input over it. Unless the block fails, a buffer moves on as the input did."""
    if not isinstance(place, str):
        # Unlike getbuffer(), this does not lock the buffer's size for as long as a traceback lives.
        content = place.getvalue()
        yield io.BytesIO(content), (data := _at(MemoryInput(content, place.tell()), offset))
        place.seek(data.position)
        return
    with naming(place), open(place, "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            yield file, _at(FileInput(file), offset)
        else:  # a pipe
            yield io.BytesIO(content := file.read()), _at(MemoryInput(content), offset)


def _at(data: Input, offset: int | None) -> Input:
    if offset is not None:
        data.position = offset
    if data.position >= (data.size or 0):
        raise ExhaustedError("there is nothing more to load" if data.position else "it is empty")
    return data


@contextlib.contextmanager
def writing(place: Place) -> Iterator[IO[bytes]]:
    """A file that takes the path's place, durably, if the block succeeds. Otherwise nothing changes."""
    if not isinstance(place, str):
        start, end = place.tell(), place.seek(0, os.SEEK_END)
        place.seek(start)
        try:
            yield place
        except BaseException:
            place.truncate(end)
            place.seek(start)
            raise
        return
    if os.path.basename(place) in ("", ".", ".."):
        raise InvalidDataError(f"{place!r} has no file name")
    with system_errors(place):
        try:
            old = os.stat(place)
        except FileNotFoundError:
            old = None
        if old is None or stat.S_ISREG(old.st_mode):
            path = Path(os.path.realpath(place))  # a link stays a link, and what it points to is replaced
            if old and not os.access(path, os.W_OK, effective_ids=True):  # a rename would not ask
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            make_folder(path.parent)
            with replacing(path, old) as file:
                yield file
        else:  # a pipe or a device must not be renamed over, and a folder fails here
            with open(place, "wb") as file:
                yield file
