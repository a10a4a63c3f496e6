"""A file out: a version, or a part of one, in any format."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from tensorhold.buffers.derived import narrowed
from tensorhold.formats.exporters import EXPORTERS
from tensorhold.formats.exports import Export
from tensorhold.model import dtypes
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.service import Opened
from tensorhold.model.source import Source
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.tree.walk import subtree
from tensorhold.model.versions import Info, Ref
from tensorhold.transfer.download import StoredSource
from tensorhold_server.handling.queries import DownloadQuery
from tensorhold_server.store import Store

_BINARY = "application/octet-stream"
_MEDIA_TYPES = {"text": "text/plain; charset=utf-8", "json": "application/json"}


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


class Download(NamedTuple):
    opened: Opened
    file: Export
    format: str
    media_type: str
    lone: TensorSpec | None
    """The tensor, if the file is of one and not of a tree."""


@contextlib.contextmanager
def exported(store: Store, ref: Ref, query: DownloadQuery) -> Iterator[Download]:
    opened = store.open(ref, True)
    with (
        contextlib.closing(StoredSource(store, opened)) as stored,
        store.parts.activity.on(opened.version.id),
    ):
        source = _chosen(stored, query)
        lone = source.tensors[source.tree] if type(source.tree) is int else None
        format_name = query.format or ("dense" if lone else "safetensors")
        file = EXPORTERS[format_name](source, query.lossy)
        yield Download(opened, file, format_name, _MEDIA_TYPES.get(format_name, _BINARY), lone)


def describe(store: Store, ref: Ref) -> Info:
    opened = store.open(ref, False)
    return Info.of(opened.version, opened.manifest())
