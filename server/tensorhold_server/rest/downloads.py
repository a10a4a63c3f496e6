"""A file out: a version, or a part of one, in any format."""

import contextlib
import itertools
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response

from tensorhold.buffers.derived import narrowed
from tensorhold.formats import dense, json_arrays, npy, raw, safetensors, tree_text
from tensorhold.formats.exports import Export
from tensorhold.model import dtypes
from tensorhold.model.checksums import digest
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.limits import SMALL_BYTES
from tensorhold.model.source import Source
from tensorhold.model.streams import Chunk
from tensorhold.model.tree.walk import subtree
from tensorhold.transfer.download import StoredSource
from tensorhold_server.rest import conditions
from tensorhold_server.rest.exchange import Exchange
from tensorhold_server.rest.queries import DownloadQuery
from tensorhold_server.store import Store

_BINARY = "application/octet-stream"
_FORMATS: dict[str, tuple[Callable[[Source, bool], Export], str]] = {
    "dense": (dense.export, _BINARY),
    "npy": (npy.export, _BINARY),
    "safetensors": (safetensors.export, _BINARY),
    "raw": (raw.export, _BINARY),
    "text": (tree_text.export, "text/plain; charset=utf-8"),
    "json": (json_arrays.export, "application/json"),
}


def _chosen(stored: StoredSource, query: DownloadQuery) -> Source:
    tree = stored.tree if query.key is None else subtree(stored.tree, query.key)
    dtype = query.dtype
    if dtype is not None and not (dtype in dtypes.FLOATS and type(tree) is not int):
        found = stored.tensors[tree].dtype if type(tree) is int else "a tree"
        if dtype == found:
            dtype = None
        elif not {dtype, found} <= dtypes.FLOATS:
            raise InvalidDataError(f"dtype= casts floats to other floats, not {found} to {dtype}")
    return narrowed(stored, tree, dtype, query.slice, query.sequences)


def send(
    store: Store, name: str, query: DownloadQuery, request: Headers, head_only: bool, exchange: Exchange
) -> Response | None:
    ref = query.ref(name)
    opened = store.open(ref, True)
    version = opened.version
    with contextlib.closing(StoredSource(store, opened)) as stored, store.parts.activity.on(version.id):
        source = _chosen(stored, query)
        lone = source.tensors[source.tree] if type(source.tree) is int else None
        format_name = query.format or ("dense" if lone else "safetensors")
        write, media_type = _FORMATS[format_name]
        file = write(source, query.lossy)
        form = (format_name, file.size, query.key, query.slice, query.sequences, query.dtype, query.lossy)
        etag = f'"{version.id}-{digest(ascii(form).encode())[:8].hex()}"'
        wanted = conditions.evaluate(request, etag, file.size, version.version, lambda: store.is_pinned(ref))
        if isinstance(wanted, Response):
            return wanted
        headers = {
            "content-type": media_type,
            "x-content-type-options": "nosniff",
            "etag": etag,
            "accept-ranges": "bytes",
            "tensorhold-version": str(version.version),
        }
        if opened.skipped:
            headers["tensorhold-skipped"] = ",".join(str(skipped.version) for skipped in opened.skipped)
        if lone:
            headers |= {"tensorhold-dtype": lone.dtype, "tensorhold-shape": ",".join(map(str, lone.shape))}
        if wanted:
            headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{file.size}"
        status, wanted = (HTTPStatus.PARTIAL_CONTENT, wanted) if wanted else (HTTPStatus.OK, range(file.size))
        with contextlib.closing(
            file.chunks(wanted.start, wanted.start if head_only else wanted.stop)
        ) as chunks:
            # A small file is checked in full before the answer starts, so that damage gets a proper error.
            ready: list[Chunk] = [b"".join(map(bytes, chunks))] if len(wanted) <= SMALL_BYTES else []
            channel = exchange.respond(len(wanted), headers, status)
            for chunk in itertools.chain(ready, chunks):
                channel.write(chunk)
    return None
