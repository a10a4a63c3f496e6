"""Save to a file or a buffer."""

import functools
import os
from contextlib import AbstractContextManager
from typing import IO, Any

from tensorhold import frameworks
from tensorhold.formats import npz
from tensorhold.formats.exporters import EXPORTERS
from tensorhold.formats.paddle_options import PaddleSave
from tensorhold.formats.pickles import writer
from tensorhold.frameworks.live import live_source
from tensorhold.frameworks.objects import revive_object
from tensorhold.local import torch_files
from tensorhold.local.errors import UnfitError
from tensorhold.local.places import Place, writing
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.source import Source
from tensorhold.transfer.progress import showing

FORMATS = ("pickle", "dense", "safetensors", "npy", "npz", "torch")
_SUFFIXES = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz", ".pt": "torch", ".pth": "torch"}


def save(
    state: Any,
    place: Place,
    *,
    format: str | None = None,
    lossy: bool = False,
    allow_pickle: bool = False,
    progress: bool = False,
    **paddle_options: Any,
) -> None:
    paddle = PaddleSave.of(paddle_options, "a save to a file or buffer")
    format = _asked_format(format, paddle)
    if paddle.safetensors and not isinstance(place, str):
        raise UnsupportedError("safetensors=True is for a path, since nothing could follow it in a buffer")
    try:
        source = live_source(state, allow_pickle=allow_pickle, objects=False)
        if paddle.use_binary_format and type(source.tree) is not int:
            raise UnsupportedError(f"use_binary_format=True is for one tensor, not a {type(state).__name__}")
        format = format or format_by_suffix(place, source) or "pickle"
        with showing(progress) as bar:
            write(
                bar.reading(source, "Writing"),
                writing(place),
                format,
                lossy=lossy,
                allow_pickle=allow_pickle,
                protocol=paddle.protocol,
                state=state,
            )
    except UnsupportedError as error:
        raise UnfitError(str(error)) from None


def write(
    source: Source,
    output: AbstractContextManager[IO[bytes]],
    format: str,
    *,
    lossy: bool,
    allow_pickle: bool,
    protocol: int = 4,
    state: object = None,
) -> None:
    """`state` is the live state that the source describes, if there is any."""
    if format == "torch":
        with output as file:
            torch_files.write(state, source, file, lossy=lossy, allow_pickle=allow_pickle)
    elif format == "npz":
        with output as file:
            npz.write(source, file, lossy)
    else:
        if format == "pickle":
            revive = functools.partial(revive_object, allow_pickle=allow_pickle)
            chunks = writer.write(source, revive, protocol, lossy=lossy, allow_pickle=allow_pickle)
        else:
            chunks = EXPORTERS[format](source, lossy).chunks()
        with output as file:
            file.writelines(chunks)


def _asked_format(format: str | None, paddle: PaddleSave) -> str | None:
    if format not in (None, *FORMATS):
        raise InvalidDataError(f"the formats are {', '.join(FORMATS)}; {format!r} is not one of them")
    flagged = "dense" if paddle.use_binary_format else "safetensors" if paddle.safetensors else None
    if not (format or flagged) and (paddle.protocol != 4 or paddle.pickle_protocol):
        return "pickle"
    if format and flagged and format != flagged:
        raise InvalidDataError(f"the options ask for both {format} and {flagged}")
    return format or flagged


def format_by_suffix(place: Place, source: Source) -> str | None:
    suffix = os.path.splitext(place)[1].lower() if isinstance(place, str) else ""
    if suffix == ".bin":  # which names no framework, and Paddle must read what its users save
        from_paddle = not source.tensors or any(spec.framework == "paddle" for spec in source.tensors)
        return "torch" if frameworks.installed("torch") and not from_paddle else "pickle"
    return _SUFFIXES.get(suffix)
