"""Between the messages of protos/tensorhold/v1 and the store's own types."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError

from tensorhold.formats import protos
from tensorhold.model.errors import InvalidDataError
from tensorhold.model.inspection import Change, Leaf, TensorStats
from tensorhold.model.versions import TensorInfo, Version
from tensorhold.transports.grpc_wire import MESSAGE_BYTES, PACKAGE
from tensorhold_server.handling.queries import Query, explain_faults

Q = TypeVar("Q", bound=Query)


def _make(kind: str, **fields: object) -> Any:
    return protos.message(f"{PACKAGE}.{kind}")(**fields)


def encode(kind: str, **fields: object) -> bytes:
    return bytes(_make(kind, **fields).SerializeToString())


def decode(kind: str, message: bytes | None) -> Any:
    if message is None:
        raise InvalidDataError(f"the request has no {kind}")
    return protos.parse(f"{PACKAGE}.{kind}", message)


def query_of(kind: type[Q], request: Any) -> Q:
    """The fields that are set, checked as HTTP's parameters of the same names are."""
    given = {field.name: value for field, value in request.ListFields() if field.name in kind.model_fields}
    if "shape" in given:
        given["shape"] = str(list(given["shape"].dims))
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InvalidDataError(explain_faults(error.errors())) from None


def of_version(version: Version) -> Any:
    fields = msgspec.structs.asdict(version)
    message = _make(
        "Version", **{name: fields[name] for name in Version.__struct_fields__ if name != "created"}
    )
    message.created.FromDatetime(version.created)
    return message


def of_tensor(tensor: TensorInfo) -> Any:
    return _make(
        "Tensor",
        key=tensor.key,
        dtype=tensor.dtype,
        shape={"dims": tensor.shape},
        nbytes=tensor.nbytes,
        sequence_counts=[len(level) - 1 for level in tensor.lod],
        height=tensor.height,
    )


def of_stats(stats: TensorStats) -> Any:
    histogram = stats.histogram and msgspec.structs.asdict(stats.histogram)
    fields = msgspec.structs.asdict(stats) | {"shape": {"dims": stats.shape}, "histogram": histogram}
    return _make("TensorStats", **fields)


def of_change(change: Change) -> Any:
    def of_leaf(leaf: Leaf | None) -> object:
        if leaf is None:
            return None
        return {"dtype": leaf.dtype, "shape": {"dims": leaf.shape}} if leaf.dtype else {"value": leaf.value}

    fields = msgspec.structs.asdict(change) | {"old": of_leaf(change.old), "new": of_leaf(change.new)}
    return _make("Change", **fields)


def batches(kind: str, field: str, entries: Iterable[Any]) -> Iterator[bytes]:
    """Messages with these entries in a repeated field, each far below a client's limit."""
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += entry.ByteSize()
        if size >= MESSAGE_BYTES:
            yield encode(kind, **{field: batch})
            batch, size = [], 0
    if batch:
        yield encode(kind, **{field: batch})
