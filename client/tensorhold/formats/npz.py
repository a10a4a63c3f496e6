"""NumPy's .npz files: a zip archive with a .npy for each key."""

import contextlib
import functools
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from tensorhold.buffers.source import BufferSource
from tensorhold.formats import npy
from tensorhold.formats.deferred import DeferredBuffer
from tensorhold.formats.exports import Export, exportable
from tensorhold.formats.inputs import InputSource, MemoryInput, StreamInput
from tensorhold.formats.safetensors import file_keys
from tensorhold.model.errors import Error, InvalidDataError, UnsupportedError
from tensorhold.model.source import Readable, Source
from tensorhold.model.tensors import TensorSpec

_SUFFIX = ".npy"
_MAX_KEY_BYTES = 65_000
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


@contextlib.contextmanager
def _sound() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise InvalidDataError(f"the zip archive is damaged or cut off: {error}") from None


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    with _sound():
        return zipfile.ZipFile(file)


def read(archive: zipfile.ZipFile, size: int) -> Source:
    """`size` is that of the archive, which must stay open while its tensors are read."""
    members = archive.infolist()
    names = [member.filename.removesuffix(_SUFFIX) for member in members]
    if len(set(names)) < len(names):
        raise InvalidDataError("the .npz has one key twice")
    if sum(member.compress_size for member in members) > size:
        raise InvalidDataError("the .npz claims more bytes than it has")
    specs: list[TensorSpec] = []
    buffers = []
    for member in members:
        if not member.filename.endswith(_SUFFIX) or member.compress_type not in _MOST_GROWTH:
            raise UnsupportedError(f"this zip archive is no .npz or torch file: it has {member.filename!r}")
        if (
            member.file_size > _MOST_GROWTH[member.compress_type] * member.compress_size
            or member.header_offset < 0
        ):
            raise InvalidDataError(f"the .npz claims more bytes for {member.filename!r} than it has")
        with _sound(), archive.open(member) as stream:
            header = StreamInput(stream, member.file_size, tempfile.TemporaryFile)  # type: ignore[arg-type]
            try:
                spec, _ = npy.read_header(header)
                specs += InputSource(header, 0, [spec], [header.elements(spec)]).tensors
            except InvalidDataError as error:
                raise type(error)(f"{member.filename!r}: {error}") from None
        buffers.append(DeferredBuffer(functools.partial(_load, archive, member), specs[-1].nbytes))
    return BufferSource(["dict", names, list(range(len(names))), None], specs, buffers)


def _load(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Readable:
    """All of a member, since only then is its CRC checked."""
    with _sound():
        return npy.read_array(MemoryInput(archive.read(member)))[1]


def write(source: Source, file: IO[bytes], lossy: bool = False) -> None:
    source, keyed = exportable(source, ".npz", npy.holds, lossy)
    names = file_keys(source.tree, keyed) if keyed else []
    if any("\0" in name or len(name.encode()) > _MAX_KEY_BYTES for name in names):
        raise UnsupportedError(
            f".npz cannot hold a key with a NUL character, or of over {_MAX_KEY_BYTES:,} bytes"
        )
    with zipfile.ZipFile(file, "w") as archive:
        for name, (_, tensor) in zip(names, keyed, strict=True):
            with archive.open(name + _SUFFIX, "w", force_zip64=True) as member:
                for chunk in Export(source, [npy.encode_header(source.tensors[tensor]), tensor]).chunks():
                    member.write(chunk)
