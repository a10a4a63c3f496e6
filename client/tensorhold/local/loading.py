"""Load from a file, a folder, an exported model's prefix or a buffer."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from tensorhold.formats.paddle_options import PaddleLoad
from tensorhold.local import files, folders
from tensorhold.local.errors import system_errors
from tensorhold.local.places import Place, reading
from tensorhold.model.keys import Selection
from tensorhold.model.source import Source
from tensorhold.transfer.loading import deliver
from tensorhold.transfer.restore import LoadOptions

_PARAMETERS = ".pdiparams"


class LoadedFile(msgspec.Struct, frozen=True):
    """What `load(path, into=...)` did."""

    skipped: dict[str, str]
    """With `strict=False`, each key that was left alone, and why."""


def load(
    place: Place,
    *,
    keys: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    framework: str | None = None,
    device: Any = None,
    dtype: Any = None,
    slice: Any = None,
    sequences: Any = None,
    into: Any = None,
    strict: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    **paddle_options: Any,
) -> Any:
    paddle = PaddleLoad.of(paddle_options, "a load from a file or buffer")
    framework = paddle.framework(framework)
    options = LoadOptions(Selection(keys, exclude), framework, dtype, allow_pickle, slice, sequences, device)
    with opened(place, files.Wishes(paddle, allow_pickle, framework)) as source:
        outcome = deliver(source, options, into, strict, progress=progress)
    return outcome if into is None else LoadedFile(outcome)


@contextlib.contextmanager
def opened(place: Place, wishes: files.Wishes) -> Iterator[Source]:
    """What is at a place, as a source that can be read until the block ends."""
    path = place if isinstance(place, str) else None
    with system_errors(path):
        spread = path and _spread(path, wishes)
    if spread:
        yield spread
        return
    with reading(place) as (file, data):
        yield files.read(file, data, wishes, path)


def _spread(path: str, wishes: files.Wishes) -> Source | None:
    """The source, if it takes more than the one file."""
    if os.path.isfile(path):
        if path.endswith(folders.INDEX_SUFFIX):
            return folders.sharded(Path(path), wishes)
        program = path.endswith(_PARAMETERS) and folders.program_of(path.removesuffix(_PARAMETERS))
        return folders.model(Path(path), program) if program else None
    if os.path.isdir(path):
        return folders.read(Path(path), wishes)
    if not os.path.exists(path) and (program := folders.program_of(path)):
        return folders.model(Path(path + _PARAMETERS), program, Path(path + _PARAMETERS + ".info"))
    return None
