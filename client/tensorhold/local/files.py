"""One file or buffer as a source. Its content tells the format."""

import io
import os
import pickle
from dataclasses import dataclass
from typing import IO

from tensorhold import frameworks
from tensorhold.buffers.source import BufferSource
from tensorhold.formats import dense, npy, npz, safetensors
from tensorhold.formats.inputs import Input
from tensorhold.formats.paddle_options import PaddleLoad
from tensorhold.formats.pickles import reader
from tensorhold.formats.sniff import sniff
from tensorhold.frameworks.objects import encode_object
from tensorhold.local import torch_files
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Readable, Source
from tensorhold.model.tensors import TensorSpec


@dataclass(frozen=True)
class Wishes:
    """The options of a load that bear on how a file is parsed."""

    paddle: PaddleLoad
    allow_pickle: bool = False
    framework: str | None = None


def as_paddle(source: Source) -> Source:
    """Have the tensors of a format that names no framework come back as Paddle's."""
    changed = {spec: spec.replace(framework="paddle") for spec in set(source.tensors)}
    source.tensors = [changed[spec] for spec in source.tensors]
    return source


def read(file: IO[bytes], data: Input, wishes: Wishes, path: str | None) -> Source:
    """`data` is over `file`. Without a `path` it is a buffer, of which only the next object is read."""
    kind = sniff(data)
    if kind == "dense":
        return as_paddle(dense.read(data) if path else _lone(*dense.read_record(data)))
    if kind == "npy":
        return npy.read(data) if path else _lone(*npy.read_array(data))
    if kind == "safetensors":
        source = safetensors.read(data)
        return as_paddle(source) if wishes.paddle.safetensors else source
    if kind == "zip" or (kind == "pickle" and torch_files.is_legacy(data)):
        return _read_rest(file, data, wishes, path, zipped=kind == "zip")
    if kind != "pickle":
        is_program = path is not None and path.endswith((".json", ".pdmodel"))
        raise InvalidDataError(
            "it is no Paddle pickle or dense tensor, and no safetensors, .npy, .npz or torch file"
            + "; a model's tensors are in its .pdiparams" * is_program
        )
    source = _read_pickle(file, data, wishes)
    if path and not data.at_end():
        raise InvalidDataError("more follows its pickle; load several objects in turn from an io.BytesIO")
    return source


def _lone(spec: TensorSpec, buffer: Readable) -> Source:
    return BufferSource(0, [spec], [buffer])


def _read_rest(file: IO[bytes], data: Input, wishes: Wishes, path: str | None, *, zipped: bool) -> Source:
    """The formats that take all that is left, and are parsed by other libraries."""
    size = (data.size or 0) - data.position
    if isinstance(file, io.BytesIO):
        file = io.BytesIO(file.getvalue()[data.position :])
    data.position += size
    if zipped and not torch_files.is_archive(archive := npz.open_archive(file)):
        return npz.read(archive, size)
    file.seek(0)
    return torch_files.read(
        file, path if zipped and path and os.path.isfile(path) else None, wishes.allow_pickle
    )


def _read_pickle(file: IO[bytes], data: Input, wishes: Wishes) -> Source:
    start, keep_name_table = data.position, wishes.paddle.keep_name_table
    promote = wishes.framework in (None, "paddle") and frameworks.installed("paddle")
    try:
        return reader.read(data, keep_name_table, promote)
    except UnsupportedError:
        if not wishes.allow_pickle:
            raise
    file.seek(start)
    try:
        root = pickle.load(file, encoding="latin1")
    except Exception as error:  # the objects' own code may raise anything
        raise InvalidDataError(f"the pickle cannot be loaded: {error!r}") from error
    data.position = file.tell()
    return reader.source_of(
        root, lambda value: encode_object(value, allow_pickle=True), keep_name_table, promote
    )
