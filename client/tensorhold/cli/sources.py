"""Files and standard streams as the commands read and write them. Unlike the commands, it imports NumPy."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator

from tensorhold.buffers.derived import narrowed
from tensorhold.formats import json_arrays, raw
from tensorhold.formats.exports import refuse_losses
from tensorhold.formats.paddle_options import PaddleLoad
from tensorhold.formats.sniff import sniff
from tensorhold.frameworks.live import live_source
from tensorhold.local import loading, saving
from tensorhold.local.files import Wishes
from tensorhold.local.folders import INDEX_SUFFIX
from tensorhold.local.places import place_of, reading, writing
from tensorhold.model import dtypes, keys
from tensorhold.model.boxes import Shape
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.nodes import SKIPPED
from tensorhold.model.tree.walk import leaves, select, subtree
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.progress import showing
from tensorhold.transfer.restore import LoadOptions

STANDARD = "-"
_SUFFIXES = {
    **dict.fromkeys((".pdparams", ".pdopt", ".pdstates", ".pkl", ".pickle"), "pickle"),
    **dict.fromkeys((".pdtensor", ".pdiparams"), "dense"),
    ".json": "json",
    ".txt": "text",
    ".raw": "raw",
}


def checked_path(path: str) -> str:
    if path.startswith("th://"):
        raise InvalidDataError(f"{path!r} is a name, and a file goes there; see the order in --help")
    return str(place_of(path))


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[str]:
    """A pipe goes to a temporary file, since hashing, retries and most formats read twice."""
    if path != STANDARD and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
        yield path
        return
    if path == STANDARD and sys.stdin.isatty():
        raise InvalidDataError("- reads standard input, which is a terminal; pipe a file in")
    with tempfile.NamedTemporaryFile(prefix="tensorhold-") as spool:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD else open(path, "rb") as pipe:
            shutil.copyfileobj(pipe, spool)
        spool.flush()
        try:
            yield spool.name
        except InvalidDataError as error:
            shown = "standard input" if path == STANDARD else path
            raise InvalidDataError(str(error).replace(spool.name, shown)) from None


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"([0-9]{1,19}(,[0-9]{1,19})*)?", text):
        raise InvalidDataError(f"--shape is like 2,3, or empty for a scalar, not {text!r}")
    return tuple(int(length) for length in text.split(",") if length)


@contextlib.contextmanager
def opened(
    path: str, allow_pickle: bool, dtype: str | None = None, shape: str | None = None
) -> Iterator[Source]:
    """Whatever `tensorhold.load` reads, JSON, or with a dtype and a shape, raw bytes."""
    dtype = None if dtype is None else dtypes.parse(dtype)
    with _seekable(checked_path(path)) as path, contextlib.ExitStack() as stack:
        if shape is not None:
            if dtype is None:
                raise InvalidDataError("raw bytes need both --dtype and --shape")
            spec = TensorSpec(dtype, _shape(shape))
            yield raw.read(stack.enter_context(reading(path))[1], spec)
            return
        if os.path.isfile(path) and not path.endswith(INDEX_SUFFIX):
            with reading(path) as (_, data):
                state = [json_arrays.read_state(data, dtype)] if sniff(data) == "json" else []
            if state:
                yield live_source(state[0])
                return
        if dtype is not None:
            raise InvalidDataError("--dtype is for JSON, or with --shape for raw bytes")
        yield stack.enter_context(loading.opened(path, Wishes(PaddleLoad(), allow_pickle)))


def part_of(
    source: Source,
    key: str | None,
    index: str | None,
    only: list[str] | None = None,
    exclude: list[str] | None = None,
    dtype: str | None = None,
) -> Source:
    options = LoadOptions(keys.Selection(only or None, exclude or None), dtype=dtype, slice=index)
    tree = select(source.tree, options.selection)
    if (tree := tree if key is None else subtree(tree, key)) is SKIPPED:
        raise InvalidDataError("--only and --exclude leave nothing")
    return narrowed(source, tree, options.dtype, options.slice)


def refuse_dropping_ranks(stored: StoredSource, part: Source, key: str | None, lossy: bool) -> None:
    if differing := stored.manifest.rank_values:
        chosen = (path for path, leaf in leaves(part.tree, key) if leaf is not SKIPPED)
        taken = {keys.ROOT, *(above for path in chosen for above in keys.lineage(path))}
        refuse_losses("a file", {"the other ranks' values": [it for it in differing if it in taken]}, lossy)


def _format_for(path: str, source: Source) -> str:
    if path == STANDARD:
        return "dense" if type(source.tree) is int else "safetensors"
    if found := saving.format_by_suffix(path, source) or _SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return found
    raise InvalidDataError(
        f"the suffix of {path!r} names no format; use one such as .safetensors or .pdparams, or give --format"
    )


def write(source: Source, path: str, format: str | None, lossy: bool, allow_pickle: bool, quiet: bool) -> str:
    """Returns the format. A file is replaced only once all of the new one is durable."""
    if os.path.isdir(checked_path(path)):
        raise InvalidDataError(f"{path!r} is a folder; name a file in it, such as model.safetensors")
    format = format or _format_for(path, source)
    to_terminal = path == STANDARD and sys.stdout.isatty()
    if to_terminal and format not in ("text", "json"):
        raise InvalidDataError(f"{format} is not for a terminal; redirect it, or use `tensorhold show`")
    output = contextlib.nullcontext(sys.stdout.buffer) if path == STANDARD else writing(path)
    with showing(not quiet and not to_terminal) as bar:
        counted = bar.reading(source, "Writing")
        saving.write(counted, output, format, lossy=lossy, allow_pickle=allow_pickle)
    return format
