"""A file in: from a request's body to a version."""

import contextlib
import threading
from collections.abc import Callable

from tensorhold.formats import dense, json_arrays, npy, raw, safetensors
from tensorhold.formats.inputs import Input, MemoryInput, StreamInput
from tensorhold.formats.sniff import sniff
from tensorhold.frameworks.live import live_source
from tensorhold.model.errors import InvalidDataError, UnsupportedError
from tensorhold.model.limits import SMALL_BYTES
from tensorhold.model.source import Source
from tensorhold.model.streams import Reader
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.versions import Draft, Version
from tensorhold.transfer.upload import upload
from tensorhold_server.handling.queries import UploadQuery
from tensorhold_server.store import Store

_READERS = {"dense": dense.read, "npy": npy.read, "safetensors": safetensors.read}
_ONE_LARGE_JSON = threading.Lock()
"""As objects it takes many times its size, and two threads would parse no faster than one."""
_THROUGH_PYTHON = "use Python: tensorhold.save(tensorhold.load(FILE), 'th://NAME')"
_REFUSED_KINDS = {
    "pickle": f"the body is a pickle, such as a .pdparams, which the server never opens; {_THROUGH_PYTHON}",
    "zip": f"the body is a zip archive (.npz, or torch's pickle in .pt); {_THROUGH_PYTHON}",
}


def store_file(
    store: Store,
    draft: Draft,
    query: UploadQuery,
    reader: Reader,
    size: int | None,
    hint: Callable[[bool], str | None] = lambda is_json: None,
) -> Version:
    """Nothing commits before `reader` has ended. `hint` may add advice to the error of a malformed file."""
    is_json = False
    try:
        data: Input = StreamInput(reader, size, store.parts.blobs.spool)
        if size is not None and size <= SMALL_BYTES:
            data = MemoryInput(data.peek(size + 1))  # which makes the save a small one
        is_json = sniff(data) == "json"
        if size and not is_json:  # a combined file tells of each tensor only when it comes to it
            draft = draft.sized(size, 0)
        return upload(_parse(data, query), store, draft, workers=2)
    except InvalidDataError as error:
        if isinstance(error, UnsupportedError) or not (advice := hint(is_json)):
            raise
        raise InvalidDataError(f"{error}. {advice}") from None


def _parse(data: Input, query: UploadQuery) -> Source:
    dtype, shape = query.dtype, query.shape
    described = None if dtype is None or shape is None else TensorSpec(dtype, shape)
    if data.at_end() and not (described and query.format in (None, "raw") and not described.nbytes):
        raise InvalidDataError("the body is empty")
    kind = query.format or _kind(data, described)
    if kind == "json":
        # The whole body comes first, so that a slow client keeps nobody waiting.
        is_large = len(data.peek(json_arrays.MAX_BYTES + 1)) > SMALL_BYTES
        with _ONE_LARGE_JSON if is_large else contextlib.nullcontext():
            return live_source(json_arrays.read_state(data, dtype, shape))
    if kind == "raw":
        if described is None:
            raise InvalidDataError("raw bytes need both dtype= and shape=")
        return raw.read(data, described)
    if kind in ("pickle", "zip"):
        raise UnsupportedError(_REFUSED_KINDS[kind])
    try:
        if kind is None:
            raise InvalidDataError("the body is not a Paddle dense tensor, .npy, safetensors or JSON")
        source = _READERS[kind](data)
    except InvalidDataError as error:
        if kind in (None, "dense") and query.format is None:
            raise InvalidDataError(f"{error}; raw bytes need both dtype= and shape=") from None
        raise
    if dtype is not None or shape is not None:
        lone = source.tensors[0] if type(source.tree) is int else None
        if lone is None or dtype not in (None, lone.dtype) or shape not in (None, lone.shape):
            raise InvalidDataError(
                f"the body is {lone or 'a tree'} in the format {kind}, which dtype= or shape= contradicts; "
                "leave them out, or for raw bytes give both and format=raw"
            )
    return source


def _kind(data: Input, described: TensorSpec | None) -> str | None:
    """With a dtype and a shape the body is raw, unless it plainly is something else."""
    kind = sniff(data)
    if described is None:
        return kind
    if kind == "json" and data.size in (None, described.nbytes) and json_arrays.is_json(data):
        raise InvalidDataError("the body may be JSON or raw bytes; say which with format=json or format=raw")
    if data.size == described.nbytes or (kind == "json" and data.size is None):
        return "raw"
    # Raw bytes often start with zeros, as a dense tensor does.
    if kind == "dense" and dense.can_hold(described.dtype, described.shape):
        header = dense.header_of(described)
        return kind if data.peek(len(header)) == header else "raw"
    return kind if kind in ("json", "npy", "safetensors") else "raw"
